"""generation_config.json, against what transformers does with it."""

import json
import shutil

import pytest
import torch

from stepgraph import SamplingParams
from stepgraph.models.loading.generation_config import SAMPLING_FIELDS, UNSUPPORTED_FIELDS
from tests.checkpoints import EOS, VOCAB_SIZE, reference_logits, reference_model
from tests.engines import complete, greedy, metric, prompts_of, run, sampled, small_llm, tokens_of

(PROMPT,) = prompts_of(9)
SUPPRESSING = {
    "suppress_tokens": [*range(1, VOCAB_SIZE, 2), VOCAB_SIZE + 5],
    "begin_suppress_tokens": [token for token in range(VOCAB_SIZE) if token % 10],
}


@pytest.fixture
def stating(tiny, tmp_path):
    def copy(**fields):
        folder = shutil.copytree(tiny, tmp_path / "edited")
        (folder / "generation_config.json").write_text(json.dumps(fields))
        return folder

    return copy


def generated(folder, prompt=PROMPT, **options):
    ids = torch.tensor([prompt["prompt_token_ids"]])
    return reference_model(folder).generate(ids, **options)[0, ids.shape[1] :].tolist()


def test_presence_and_frequency_penalties_are_defaults(stating, llm):
    """transformers has neither, so they are applied to its logits here."""
    folder = stating(temperature=0, presence_penalty=1.5, frequency_penalty=-0.5, max_new_tokens=40)
    with small_llm(folder) as stated:
        ours = complete(stated, PROMPT, None).token_ids
        explicit = complete(stated, PROMPT, greedy(40)).token_ids
    logits = reference_logits(folder, PROMPT["prompt_token_ids"] + ours)[8:-1]
    for index, (token, row) in enumerate(zip(ours, logits, strict=True)):
        counts = torch.tensor(ours[:index], dtype=torch.long).bincount(minlength=VOCAB_SIZE)
        assert token == (row - 1.5 * (counts > 0) + 0.5 * counts).argmax()
    assert ours != explicit == complete(llm, PROMPT, greedy(40)).token_ids


def test_min_new_tokens_and_bad_words_ids_give_transformers_tokens(stating, llm):
    free = complete(llm, PROMPT, greedy(1)).token_ids
    (second,) = complete(llm, PROMPT, greedy(1, logit_bias={free[0]: -100})).token_ids
    folder = stating(
        top_k=1,
        do_sample=True,
        eos_token_id=[EOS, second],
        bad_words_ids=[free, [EOS]],
        min_new_tokens=4,
        max_new_tokens=10,
    )
    with small_llm(folder) as stated:
        ours = complete(stated, PROMPT, None).token_ids
    assert ours == generated(folder) and ours[0] not in (free[0], second)


def test_the_other_defaults_nulls_and_harmless_fields(stating):
    harmless = {"do_sample": True, "max_length": 4096, "num_beams": 1, "chat_format": "chatml"}
    folder = stating(stop_strings=["\n"], num_return_sequences=2, max_new_tokens=None, **harmless)
    with small_llm(folder) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(stop=["\n"], n=2)


def test_config_json_replaces_a_missing_file(stating):
    folder = stating()
    (folder / "generation_config.json").unlink()
    fields = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5} | SUPPRESSING
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    with small_llm(folder) as llm:
        assert complete(llm, PROMPT, None).token_ids == generated(folder, max_new_tokens=16)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}],
    ids=["plain", "drafts"],
)
def test_suppressed_tokens_hold_for_every_request(stating, arguments):
    folder = stating(**SUPPRESSING)
    prompts = prompts_of(3, 90, 20)
    with small_llm(folder, **arguments) as llm:
        ours = tokens_of(run(llm, prompts, greedy(12)))
    assert ours == [generated(folder, prompt, max_new_tokens=12) for prompt in prompts]


def test_drafts_of_suppressed_tokens_are_rejected(stating, tiny):
    """The drafter is the same model without the lists, so only they can reject a draft."""
    folder = stating(**SUPPRESSING)
    prompts = prompts_of(1, 65, 20)  # the first two end in a chunk of one token
    drafting = {"model": str(tiny), "num_speculative_tokens": 3, "back_off": False}
    with small_llm(folder, speculative_config=drafting) as llm:
        ours = tokens_of(run(llm, prompts, greedy(12)))
        accepted = metric(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < metric(llm, "spec_decode_num_draft_tokens")
    assert ours == [generated(folder, prompt, max_new_tokens=12) for prompt in prompts]


@pytest.mark.slow
def test_suppression_is_batch_invariant(stating):
    """Another request that wants logprobs moves the masking from the logits to their copy."""
    folder = stating(**SUPPRESSING)
    params = sampled(12, seed=3)
    with small_llm(folder, batch_invariant=True, compilation_config=3) as llm:
        alone = complete(llm, PROMPT, params).token_ids
        together = run(llm, [PROMPT, *prompts_of(70)], [params, greedy(12, logprobs=1)])
    assert together[0].outputs[0].token_ids == alone
    assert alone[0] % 10 == 0
    assert set(alone).isdisjoint(SUPPRESSING["suppress_tokens"])


def test_vllm_as_the_source_ignores_all_but_eos(stating, llm):
    folder = stating(num_beams=4, top_k=1, **SUPPRESSING)
    with small_llm(folder, generation_config="vllm") as plain:
        assert plain.get_default_sampling_params() == SamplingParams()
        assert tokens_of(run(plain, PROMPT, greedy())) == tokens_of(run(llm, PROMPT, greedy()))


@pytest.mark.parametrize(
    ("name", "value"), [("no_repeat_ngram_size", 3), ("bad_words_ids", [[4, 5]]), ("top_p", 7)]
)
def test_only_a_call_that_needs_an_unsupported_default_is_refused(stating, name, value):
    with small_llm(stating(**{name: value})) as llm:
        with pytest.raises(ValueError, match=rf"generation_config\.json.* {name}"):
            run(llm, PROMPT, None)
        assert len(complete(llm, PROMPT, greedy(3)).token_ids) == 3


def test_every_field_of_transformers_has_been_considered():
    from transformers import GenerationConfig

    applied = "eos_token_id suppress_tokens begin_suppress_tokens decoder_start_token_id"
    as_in_vllm = "do_sample max_length"
    for_beams = "early_stopping length_penalty diversity_penalty low_memory"
    for_speed = """
        use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
        continuous_batching_config prefill_chunk_size use_mtp is_assistant num_assistant_tokens
        num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
        max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
        assistant_ensemble_weight speculation_type
    """
    for_its_results = """
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        renormalize_logits remove_invalid_values pad_token_id bos_token_id transformers_version
    """
    others = " ".join([applied, as_in_vllm, for_beams, for_speed, for_its_results]).split()
    fields = {name for name in GenerationConfig().to_dict() if not name.startswith("_")}
    assert fields - {*SAMPLING_FIELDS, *UNSUPPORTED_FIELDS, *others} == set()
