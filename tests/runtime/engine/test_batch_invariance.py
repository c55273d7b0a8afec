"""With `batch_invariant`, nothing about a step changes a bit of a request's results."""

import pytest

from tests.checkpoints import VARIANTS, logprob_errors, save_checkpoint
from tests.engines import greedy, metric, prompts_of, run, sampled, small_llm

INVARIANT = {"batch_invariant": True, "compilation_config": 3}
ON_A_CARD = pytest.mark.gpu


def bits(output):
    completion = output.outputs[0]
    entries = [x.logprobs.tobytes() for x in (output.prompt_logprobs, completion.logprobs) if x]
    return completion.token_ids, entries


def assert_invariant(llm, prompts, tokens, loras=None):
    """Returns the outputs. The engine's cache must be too small for all the prompts at once."""
    settings = [
        greedy(tokens, logprobs=2, prompt_logprobs=1),
        sampled(tokens, seed=1, logprobs=40),
        sampled(tokens, seed=2, top_p=0.9, repetition_penalty=1.2, logprobs=0),
        sampled(tokens, seed=3),
    ]
    params = [settings[index % 4] for index in range(len(prompts))]
    loras = loras or [None] * len(prompts)
    together = run(llm, prompts, params, lora_request=loras)
    assert metric(llm, "num_preemptions")
    for prompt, own, lora, expected in list(zip(prompts, params, loras, together, strict=True))[:5]:
        llm.reset_prefix_cache()
        alone, again = (run(llm, prompt, own, lora_request=lora)[0] for _ in range(2))
        assert bits(alone) == bits(again) == bits(expected)
    assert metric(llm, "prefix_cache_hits")

    # What a trainer checks: scoring a rollout gives the logprobs that it was sampled with.
    (rollout,), start = together[0].outputs, len(together[0].prompt_token_ids)
    whole = {"prompt_token_ids": together[0].prompt_token_ids + rollout.token_ids}
    (scored,) = run(llm, whole, greedy(1, prompt_logprobs=2), lora_request=loras[0])
    assert (
        scored.prompt_logprobs.logprobs[start - 1 :].tobytes()
        == rollout.logprobs.logprobs.tobytes()
    )
    return together


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("mistral", {}, marks=pytest.mark.slow),
        pytest.param("qwen3", {"dtype": "bfloat16", "quantization": "fp8"}, marks=ON_A_CARD),
        pytest.param(
            "gemma2", {"dtype": "bfloat16", "num_gpu_blocks_override": 20}, marks=ON_A_CARD
        ),
        pytest.param("opt", {"dtype": "float16", "kv_cache_dtype": "fp8"}, marks=ON_A_CARD),
        pytest.param("olmo2", {"dtype": "bfloat16"}, marks=ON_A_CARD),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_batches_chunks_preemption_and_prefix_hits_change_no_bit(checkpoint, name, options):
    options = INVARIANT | {"num_gpu_blocks_override": 11, "max_logprobs": 40} | options
    with small_llm(checkpoint(name), **options) as llm:
        outputs = assert_invariant(llm, prompts_of(70, 37, 1, 20, 9), 24)
    errors = logprob_errors(checkpoint(name), outputs[0])
    assert errors.mean() < (0.3 if "dtype" in options else 1e-4)


def test_nor_do_they_in_a_model_of_one_layer_traced_as_one_piece(tmp_path):
    family, fields = VARIANTS["mistral"]
    folder = save_checkpoint((family, fields | {"num_hidden_layers": 1}), tmp_path)
    options = {"compilation_config": 2, "num_gpu_blocks_override": 6, "max_logprobs": 40}
    options |= {"max_model_len": 64, "max_num_batched_tokens": 32}
    with small_llm(folder, **INVARIANT | options) as llm:
        outputs = assert_invariant(llm, prompts_of(45, 29, 1, 14), 8)
    assert logprob_errors(folder, outputs[0]).mean() < 1e-4


@pytest.mark.gpu
def test_nor_do_adapters_of_neighbours_or_drafts(tiny, adapters):
    options = {"dtype": "bfloat16", "num_gpu_blocks_override": 11, "max_logprobs": 40}
    options |= {"enable_lora": True, "max_loras": 4, "max_lora_rank": 20}
    drafting = {"method": "ngram", "prompt_lookup_min": 1, "back_off": False}
    results = []
    for config in (None, drafting):
        with small_llm(tiny, speculative_config=config, **INVARIANT | options) as llm:
            loras = [*adapters.values(), None]
            results.append(assert_invariant(llm, prompts_of(70, 37, 1, 20, 9), 24, loras))
    assert list(map(bits, results[0])) == list(map(bits, results[1]))


def test_what_cannot_be_invariant_is_refused(tiny, checkpoint):
    for folder, options, message in [
        (checkpoint("mixtral"), {}, "for dense models"),
        (checkpoint("gpt2"), {"model_impl": "transformers"}, "cannot cover"),
        (tiny, {"compilation_config": 0}, "compilation mode 2 or 3"),
        (tiny, {"compilation_config": {"compile_sizes": [4]}}, "no compile_sizes"),
        (tiny, {"attention_backend": "flex"}, "paged"),
    ]:
        with pytest.raises(ValueError, match=f"batch_invariant.*{message}"):
            small_llm(folder, **INVARIANT | options)
