"""What the lm-eval model asks of the engine, against transformers and without the harness."""

import pytest
import torch

from stepgraph.evaluation.evaluator import Evaluator
from tests.checkpoints import BOS, reference_logits, reference_model
from tests.engines import prompts_of, small_llm

IDS = prompts_of(300)[0]["prompt_token_ids"]


def greedy_tokens(folder, context, count, **options):
    ids = torch.tensor([context])
    return reference_model(folder).generate(ids, max_new_tokens=count, **options)[0, len(context) :]


@pytest.mark.parametrize("max_length", [256, 40])
def test_scoring_reads_max_length_tokens_and_scores_one_more(llm, tiny, max_length):
    pairs = [(IDS[: total - 5], IDS[total - 5 : total]) for total in (9, max_length, 300)]
    pairs.append((IDS[:1], IDS[1 : 1 + max_length]))
    pairs.append((IDS[:9], greedy_tokens(tiny, IDS[:9], 3).tolist()))
    results = Evaluator(llm, max_length).score(pairs)
    for (context, continuation), (logprob, _) in zip(pairs, results, strict=True):
        inputs = (context + continuation)[:-1][-max_length:]
        logprobs = reference_logits(tiny, inputs).log_softmax(-1)[-len(continuation) :]
        wanted = logprobs[range(len(continuation)), continuation].sum()
        assert logprob == pytest.approx(float(wanted), abs=1e-2)
    assert [is_greedy for _, is_greedy in results] == [False] * 4 + [True]


def test_a_context_is_cut_unless_max_gen_toks_fills_max_length(llm, tiny):
    requests = [(IDS[:30], [], {"max_gen_toks": count}) for count in (15, 40, 99)]
    cut, whole, beyond = Evaluator(llm, 40).generate(requests)
    assert cut.token_ids == greedy_tokens(tiny, IDS[5:30], 15).tolist()
    assert whole.token_ids == beyond.token_ids == greedy_tokens(tiny, IDS[:30], 10).tolist()


def test_a_special_token_can_be_a_stop_string(llm):
    gen_kwargs = {"max_gen_toks": 9, "logit_bias": {BOS: 100}}
    (completion,) = Evaluator(llm).generate([(IDS[:5], ["<s>"], gen_kwargs)])
    assert completion.token_ids == [BOS]


def test_gen_kwargs_go_before_the_checkpoints_defaults(tiny, tmp_path):
    # transformers ignores presence_penalty.
    stated = '{"repetition_penalty": 9, "num_beams": 2, "presence_penalty": 2}'
    (tmp_path / "generation_config.json").write_text(stated)
    usual = {"max_gen_toks": 20, "num_beams": 1}
    requests = [(IDS[:90], [], usual), (IDS[:90], [], usual | {"repetition_penalty": 0.5})]
    with small_llm(tiny, generation_config=tmp_path) as llm:
        completions = Evaluator(llm).generate(requests)
        with pytest.raises(ValueError, match=r"generation_config\.json has num_beams=2"):
            Evaluator(llm).generate([(IDS[:9], [], {"max_gen_toks": 9})])
    for completion, penalty in zip(completions, (9.0, 0.5), strict=True):
        wanted = greedy_tokens(tiny, IDS[:90], 20, repetition_penalty=penalty)
        assert completion.token_ids == wanted.tolist()


def test_sampling_keeps_to_the_50_best_tokens_as_transformers_does(llm, tiny):
    gen_kwargs = {"max_gen_toks": 40, "do_sample": True, "temperature": 50.0, "ignore_eos": True}
    (completion,) = Evaluator(llm).generate([(IDS[:1], [], gen_kwargs)])
    logits = reference_logits(tiny, IDS[:1] + completion.token_ids[:-1])
    ranks = (logits >= logits[range(40), completion.token_ids][:, None]).sum(1)
    assert 25 < ranks.max() <= 50


@pytest.mark.parametrize(
    ("name", "value"), [("num_beams", 4), ("num_return_sequences", 2), ("logprobs", 1), ("topp", 1)]
)
def test_other_gen_kwargs_are_refused_by_name(llm, name, value):
    with pytest.raises(ValueError, match=name):
        Evaluator(llm).generate([(IDS[:5], [], {"max_gen_toks": 3, name: value})])


def test_what_cannot_be_scored_is_refused(llm, tiny):
    with pytest.raises(ValueError, match="max_length must be"):
        Evaluator(llm, 257)
    with pytest.raises(ValueError, match="1 to 40 tokens, not 41"):
        Evaluator(llm, 40).score([(IDS[:1], IDS[:41])])
    with (
        small_llm(tiny, logprobs_mode="raw_logits") as other,
        pytest.raises(ValueError, match="logprobs_mode"),
    ):
        Evaluator(other)
