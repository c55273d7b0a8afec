"""Sliding-window layers free the blocks that have left the window."""

import io
import math

import pytest
import torch

from stepgraph.models import Attention
from stepgraph.runtime.cache.groups import assign_groups
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.limits import Limits
from tests.checkpoints import logprob_errors
from tests.engines import (
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    small_llm,
    tokens_of,
)


def managers_for(layers, max_model_len):
    config = assign_groups(layers, Limits(max_model_len, 1, 64, 16, 9))
    return [manager.describe() for manager in config.managers]


@pytest.mark.parametrize(
    ("sliding", "full", "windows", "tensors"),
    [
        (0, 28, (0,), 28),
        (32, 0, (512,), 32),
        (13, 13, (0, 512), 13),
        (22, 4, (0, *[512] * 6), 4),
        (52, 10, (0, *[512] * 4), 13),
        (27, 1, (0, *[512] * 7), 4),
    ],
)
def test_published_mixes_waste_little_room(sliding, full, windows, tensors):
    layers = [Attention(1, 1, 8, window=x) for x in [512] * sliding + [None] * full]
    assert managers_for(layers, 4096) == [
        f"a window of {x}" if x else "all tokens" for x in windows
    ]
    assert len({x.cache_index for x in layers}) == tensors
    assert len({(x.group, x.cache_index) for x in layers}) == len(layers)
    assert all(windows[x.group] == x.window for x in layers)
    assert managers_for(layers, 512) == ["all tokens"]


@pytest.mark.parametrize(
    ("sliding", "full", "num_groups", "unused"),
    [
        pytest.param((12, 1, 256), (3, 1, 512), 3, 0, id="E2B"),
        pytest.param((20, 2, 256), (4, 2, 512), 7, 0, id="E4B"),
        pytest.param((40, 8, 256), (8, 1, 512), 21, 0, id="12B"),
        pytest.param((25, 8, 256), (5, 2, 512), 10, 1 / 12, id="26B"),
        pytest.param((50, 16, 256), (10, 4, 512), 11, 0, id="31B"),
        pytest.param((50, 2, 256), (10, 1, 512), 6, 0, id="31B on 8 ranks"),
    ],
)
def test_gemma4s_unequal_entries_waste_little_room_and_never_overlap(
    sliding, full, num_groups, unused
):
    """Each type of layer is given as (layers, KV heads, head_dim)."""
    layers = [
        Attention(num_kv_heads, num_kv_heads, head_dim, window=window)
        for (count, num_kv_heads, head_dim), window in ((sliding, 512), (full, None))
        for _ in range(count)
    ]
    config = assign_groups(layers, Limits(4096, 1, 64, 1, 9))
    cache = KVCache(config, len(layers), torch.int16, torch.device("cpu"))
    assert len(config.managers) == num_groups
    used_bytes = sum(2 * math.prod(layer.cache_spec.token_shape) for layer in layers)
    assert 1 - used_bytes / (num_groups * cache.block_bytes) == pytest.approx(unused)

    cache.allocate(num_groups)  # group n has block n
    strides = config.block_strides or [1] * num_groups
    blocks = [cache.views[x.cache_index][x.group * strides[x.group]] for x in layers]
    for index, block in enumerate(blocks):
        block.fill_(index)
    for index, (layer, block) in enumerate(zip(layers, blocks, strict=True)):
        assert block.shape == layer.cache_spec.block_shape(1)
        assert (block == index).all()


def test_entries_that_cannot_share_a_tensor_form_one_group():
    layers = [Attention(1, 1, 16, window=512), Attention(1, 1, 24)]
    config = assign_groups(layers, Limits(4096, 1, 64, 16, 9))
    assert "does not divide" in config.single_group_reason
    assert [view.tensor for view in config.views] == [0, 1]


def test_explain_names_the_groups_or_why_there_is_one(checkpoint):
    def explained(**arguments):
        with small_llm(checkpoint("gemma2"), **arguments) as llm:
            llm.explain(text := io.StringIO())
        return text.getvalue()

    assert "all tokens, a window of" in explained()
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 2**24},
    }
    assert "one, of all tokens (a KV connector" in explained(kv_transfer_config=connector)


@pytest.mark.parametrize("backend", ["paged", "flex"])
def test_a_sequence_runs_in_less_than_all_layers_would_need(checkpoint, backend):
    small = {"block_size": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 80}
    with small_llm(checkpoint("gemma3"), attention_backend=backend, **small) as llm:
        fill_kv_cache_with_nan(llm)
        (output,) = run(llm, prompts_of(200), greedy(30, logprobs=2, prompt_logprobs=1))
        assert metric(llm, "kv_cache_usage_perc") == 0
    assert len(output.outputs[0].token_ids) == 30  # three groups of 58 blocks would be 174
    assert logprob_errors(checkpoint("gemma3"), output).max() < 1e-3


@pytest.mark.parametrize("name", ["gemma3", "mistral", "deepseek-v3"])
def test_prefix_hits_and_preemptions_change_nothing(checkpoint, name):
    (shared,), tails = prompts_of(50), prompts_of(3, 30, 11, 20, seed=1)
    prompts = [{key: shared[key] + tail[key] for key in tail} for tail in tails]
    with small_llm(checkpoint(name), enable_prefix_caching=False) as llm:
        expected = tokens_of(run(llm, prompts, greedy(40)))
    blocks = {"gemma3": 70, "mistral": 22, "deepseek-v3": 40}[name]
    small = {"block_size": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": blocks}
    with small_llm(checkpoint(name), **small) as llm:
        assert tokens_of(run(llm, prompts, greedy(40))) == expected
        assert metric(llm, "num_preemptions") > 0 or name == "mistral"  # whose needs never grow
        assert metric(llm, "prefix_cache_hits") > 0


@pytest.mark.parametrize(("kept", "cached"), [(40, 128), (27, 116)])
def test_the_next_turn_of_a_long_conversation_is_a_hit(checkpoint, kept, cached):
    with small_llm(checkpoint("gemma2"), block_size=4) as llm:
        (first,) = run(llm, prompts_of(90), greedy(40))
        tokens = first.prompt_token_ids + first.outputs[0].token_ids[:kept] + [7, 8]
        (second,) = run(llm, {"prompt_token_ids": tokens}, greedy(5, logprobs=1))
    assert second.num_cached_tokens == cached
    assert logprob_errors(checkpoint("gemma2"), second).max() < 1e-3
