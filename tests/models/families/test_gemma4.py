"""What only Gemma 4 has: per-layer embeddings, shared KV caches, and heads that differ by layer."""

import pytest
import torch

from stepgraph import compilation_counter
from stepgraph.models.sharding.pipeline_parallel import keep_stage
from tests.checkpoints import SLOW_VARIANTS, logprob_errors, reference_model, save_checkpoint
from tests.compile.conftest import traced_pieces, without_inductor  # noqa: F401
from tests.engines import (
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    small_llm,
)
from tests.runtime.engine.test_shared_prefixes import SAVED, share_short_prefixes

pytestmark = pytest.mark.slow

SLIDING, FULL = "sliding_attention", "full_attention"


def edge_with(folder, **changes):
    family, fields = SLOW_VARIANTS["gemma4-edge"]
    return save_checkpoint((family, fields | changes), folder)


def largest_error(folder, **arguments):
    with small_llm(folder, **arguments) as llm:
        outputs = run(llm, prompts_of(70, 5), greedy(4, logprobs=2, prompt_logprobs=1))
    return max(logprob_errors(folder, output).max() for output in outputs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"model_impl": "transformers"},
        {"attention_backend": "flex"},
        pytest.param({"compilation_config": 1}, marks=pytest.mark.gpu),
        pytest.param({"compilation_config": 2}, marks=pytest.mark.gpu),
        pytest.param({"batch_invariant": True, "compilation_config": None}, marks=pytest.mark.gpu),
    ],
    ids=["transformers' code", "flex", "stock compile", "traced once", "batch invariant"],
)
def test_other_ways_to_run_it(checkpoint, arguments):
    assert largest_error(checkpoint("gemma4-edge"), **arguments) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_the_published_head_sizes(tmp_path, dtype):
    heads = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8}
    folder = edge_with(tmp_path, num_key_value_heads=1, **heads)
    # Scores are not scaled, so norm weights around 1 would make the softmax magnify every rounding.
    model = reference_model(folder)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data /= 16
    model.save_pretrained(folder)
    with small_llm(folder, dtype=dtype) as llm:
        (output,) = run(llm, prompts_of(70), greedy(8, logprobs=2, prompt_logprobs=1))
    assert logprob_errors(folder, output).mean() < (1e-4 if dtype == "float32" else 0.1)


@pytest.mark.usefixtures("without_inductor")
def test_more_layers_compile_no_more_pieces(tmp_path):
    counts = []
    for num_periods in (3, 4):
        layer_types = [SLIDING, SLIDING, FULL] * num_periods
        changes = {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}
        folder = edge_with(tmp_path / str(num_periods), **changes)
        before = compilation_counter.num_inductor_compiles
        small_llm(folder, compilation_config={"cache_dir": str(folder / "cache")}).close()
        counts.append(compilation_counter.num_inductor_compiles - before)
    assert counts[0] == counts[1] > 0


def test_prompt_embeds_have_the_per_layer_embeddings_of_padding(checkpoint):
    """As an image's tokens have in transformers."""
    folder = checkpoint("gemma4-edge")
    embeds = torch.randn(30, 64, generator=torch.Generator().manual_seed(0))
    with small_llm(folder, enable_prompt_embeds=True) as llm:
        (output,) = run(llm, {"prompt_embeds": embeds}, greedy(1, logprobs=5))
    model = reference_model(folder)
    with torch.no_grad():
        padding = model.model.get_per_layer_inputs(torch.zeros((1, 30), dtype=torch.long), None)
        logits = model(inputs_embeds=embeds[None], per_layer_inputs=padding).logits[0, -1]
    for token, entry in output.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(float(logits.log_softmax(-1)[token]), abs=1e-3)


def test_full_layers_read_a_shared_prefix_once(checkpoint, monkeypatch):
    """Two of them share each of the cache's tensors."""
    share_short_prefixes(monkeypatch)
    folder = checkpoint("gemma4-moe")
    (shared,), tails = prompts_of(64), prompts_of(3, 9, 5, seed=1)
    prompts = [{key: shared[key] + tail[key] for key in tail} for tail in tails]
    with small_llm(folder) as llm:
        fill_kv_cache_with_nan(llm)
        outputs = run(llm, prompts, greedy(6, logprobs=2))
        assert metric(llm, SAVED) > 0
    assert max(logprob_errors(folder, output).max() for output in outputs) < 1e-3


def test_it_wakes_from_sleep(checkpoint):
    folder = checkpoint("gemma4-edge")
    with small_llm(folder, enable_sleep_mode=True) as llm:
        llm.sleep(2), llm.wake_up(), llm.reload_weights()
        (output,) = run(llm, prompts_of(70), greedy(4, logprobs=2))
    assert logprob_errors(folder, output).max() < 1e-3


def test_a_pipeline_cannot_part_layers_that_share_a_cache(checkpoint):
    refusal = pytest.raises(ValueError, match="reads the KV cache of an earlier stage")
    with small_llm(checkpoint("gemma4-edge")) as llm, refusal:
        keep_stage(engine_of(llm).model, 0, 2, 517, torch.empty(8, 64))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_kv_shared_layers": 4}, "leaves no full_attention layer to share"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers must be an integer from 0 to 6"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"per_layer_config": {"2": {"skip": ["mlp"]}}}, "per_layer_config must map"),
        ({"per_layer_config": {"2": {"head_dim": 32}}}, "every full_attention layer the same"),
        (
            {"per_layer_config": {}, "global_head_dim": 64},
            "global_head_dim .* differs from per_layer_config",
        ),
        ({"vocab_size_per_layer_input": 99}, "less than vocab_size"),
        ({"enable_moe_block": True}, "has no 'top_k_experts'"),
    ],
)
def test_a_config_that_cannot_work_is_refused(checkpoint, overrides, message):
    with pytest.raises(ValueError, match=message):
        small_llm(checkpoint("gemma4-edge"), hf_overrides=overrides)
