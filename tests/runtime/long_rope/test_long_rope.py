"""LongRoPE's factors go by each sequence's own length, and dynamic RoPE stays unscaled."""

import numpy as np
import pytest
import torch

from tests.checkpoints import logprob_errors, reference_logits, reference_model, save_checkpoint
from tests.engines import greedy, metric, prompts_of, run, run_ahead, small_llm, tokens_of

SHORT_CONTEXT = 64
SMALL = {"intermediate_size": 96, "num_key_value_heads": 2, "pad_token_id": None}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": SHORT_CONTEXT,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}
PHI3 = SMALL | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": SHORT_CONTEXT}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
PROMPTS = prompts_of(30, 100, 58, 63, 64, 65)
SCORED = greedy(10, logprobs=1, prompt_logprobs=0)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return save_checkpoint(("phi3", PHI3), tmp_path_factory.mktemp("long-rope"))


def assert_as_transformers(folder, output):
    """Each token must come from a forward over just the tokens before it."""
    prompt = output.prompt_token_ids
    if output.prompt_logprobs is not None:
        expected = reference_logits(folder, prompt).log_softmax(-1)
        expected = expected[range(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose(output.prompt_logprobs.logprobs[:, 0], expected, atol=1e-3)
    for completion in output.outputs:
        tokens = prompt + completion.token_ids
        short = reference_logits(folder, tokens[:SHORT_CONTEXT])
        long = reference_logits(folder, tokens)[SHORT_CONTEXT:]
        expected = torch.cat([short, long]).log_softmax(-1)[len(prompt) - 1 : -1]
        assert completion.token_ids == expected.argmax(-1).tolist()
        np.testing.assert_allclose(completion.logprobs.logprobs[:, 0], expected.amax(-1), atol=1e-3)


def test_short_long_and_crossing_sequences_give_transformers_tokens_side_by_side(phi3, caplog):
    with small_llm(phi3, max_model_len=None) as llm:
        assert llm.max_model_len == 256
        outputs = run(llm, PROMPTS, SCORED)
        assert metric(llm, "num_preemptions") == metric(llm, "kv_cache_usage_perc") == 0
    assert "LongRoPE" not in caplog.text
    for output in outputs:
        assert_as_transformers(phi3, output)
    # With its cache, transformers 5.17 forgets all but the last token once a sequence crosses.
    for output in outputs[:3]:
        prompt = torch.tensor([output.prompt_token_ids])
        theirs = reference_model(phi3).generate(
            prompt, max_new_tokens=10, do_sample=False, eos_token_id=None, use_cache=False
        )
        assert output.outputs[0].token_ids == theirs[0, -10:].tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"block_size": 4, "num_gpu_blocks_override": 34, "max_num_batched_tokens": 24},
        {"speculative_config": {"method": "draft_model", "back_off": False}},
        pytest.param({"compilation_config": 3}, marks=pytest.mark.slow),
    ],
    ids=["chunks and preemption", "drafts", "compiled"],
)
def test_crossing_while_the_host_runs_ahead(phi3, arguments):
    if drafts := arguments.get("speculative_config"):
        arguments = {"speculative_config": drafts | {"model": phi3}}
    with small_llm(phi3, **arguments) as llm:
        run_ahead(llm)
        outputs = run(llm, PROMPTS[:4], greedy(10, logprobs=1, prompt_logprobs=0, n=2))
    for output in outputs:
        assert_as_transformers(phi3, output)


@pytest.mark.parametrize("source", ["prefix cache", "connector"])
def test_a_prefix_is_shared_only_under_the_same_factors(phi3, source):
    tokens = PROMPTS[1]["prompt_token_ids"]
    connector = {"kv_connector": "OffloadingConnector"} if source == "connector" else None
    with small_llm(phi3, kv_transfer_config=connector) as llm:
        for length, cached in [(40, 0), (100, 0), (60, 32), (90, 80)]:
            (output,) = run(llm, {"prompt_token_ids": tokens[:length]}, greedy(8, logprobs=0))
            assert output.num_cached_tokens == cached
            assert_as_transformers(phi3, output)
            if connector:
                llm.reset_prefix_cache()


def test_scoring_goes_by_the_tokens_that_the_model_reads(phi3):
    with small_llm(phi3) as llm:
        outputs = run(llm, prompts_of(65, 66), greedy(0, prompt_logprobs=0))
    for output in outputs:
        *inputs, last = output.prompt_token_ids
        expected = reference_logits(phi3, inputs)[-1].log_softmax(-1)[last]
        assert output.prompt_logprobs.logprobs[-1, 0] == pytest.approx(float(expected), abs=1e-3)


def test_each_layer_type_may_have_its_own_rope(tmp_path):
    rope = {"full_attention": LONG_ROPE, "sliding_attention": DYNAMIC}
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    fields = {"rope_parameters": rope, "layer_types": layers, "sliding_window": 20, "head_dim": 16}
    folder = save_checkpoint(("gemma3_text", SMALL | fields), tmp_path)
    with small_llm(folder, model_impl="transformers") as llm:
        outputs = run(llm, PROMPTS[:3], greedy(10, logprobs=0))
    for output in outputs:
        reference_model.cache_clear()  # with layer types, its second long forward fails
        assert_as_transformers(folder, output)


def test_dynamic_rope_on_transformers_code(tmp_path):
    folder = save_checkpoint(("olmo2", SMALL | {"rope_parameters": DYNAMIC}), tmp_path)
    with small_llm(folder) as llm:
        outputs = run(llm, prompts_of(30, 250), SCORED)
    assert [len(tokens) for tokens in tokens_of(outputs)] == [10, 6]
    for output in outputs:
        assert logprob_errors(folder, output).max() < 1e-3
