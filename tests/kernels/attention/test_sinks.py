"""Attention sinks on every path of `stepgraph::attention`, against transformers' gpt-oss."""

import types

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from stepgraph.kernels import platforms
from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.kernels.attention.paged_reference import apply_qk_norm_and_rope
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.platforms import Platform
from stepgraph.models.layers.attention import Attention
from tests.engines import DEVICE
from tests.kernels.attention.test_quantized import (
    DTYPE,
    FP8,
    HEAD_DIM,
    assert_output_is_gated,
    assert_output_is_quantized,
    make_call,
    more_platforms,  # noqa: F401  (a fixture)
    run,
    share_whatever_it_saves,  # noqa: F401  (a fixture)
)
from tests.kernels.steps import STEPS, TOLERANCE, floats, kernels, normal, prepared_step, references
from tests.marks import grid, slow

KINDS = ["decode", "verify", "mixed", "shared decode", "shared verify", "shared mixed"]
# From no weight, through that of hundreds of keys, to one whose exp overflows float32.
SINKS = [-torch.inf, 0.5, 4.0, 6.5, 2.0, 120.0]


def call_with_sinks(*arguments, window=0, **options):
    call = make_call(*arguments, **options)
    scoring = call.scoring._replace(window=window, cap=0.0)
    return call._replace(scoring=scoring, sinks=floats(SINKS).to(DTYPE))


def attend_as_transformers(call):
    """Over the cache as the call has left it."""
    layer = call.layer
    query, _ = apply_qk_norm_and_rope(call.query, call.key, call.rope, layer.positions)
    cache = layer.cache.float()
    if call.kv_scales is not None:
        cache = cache * call.kv_scales[:, None, None, None]
    module = types.SimpleNamespace(sinks=call.sinks.float(), num_key_value_groups=3, training=False)
    outputs = []
    for slot, first_token, query_len, seq_len in layer.rows.tolist():
        if not query_len:
            continue
        positions = torch.arange(seq_len, device=DEVICE)
        entries = cache[layer.block_table[slot, positions // 16], :, :, positions % 16]
        key, value = entries.permute(1, 2, 0, 3)[:, None]
        distance = positions[-query_len:, None] - positions
        visible = (distance >= 0) & (distance < (call.scoring.window or seq_len))
        queries = query[first_token : first_token + query_len].float().transpose(0, 1)[None]
        mask = torch.where(visible, 0.0, -torch.inf)
        output, _ = eager_attention_forward(module, queries, key, value, mask, call.scoring.scale)
        outputs.append(output[0])
    return torch.cat(outputs)


def assert_matches_transformers(call):
    output = run(call).float()
    expected = attend_as_transformers(call)
    torch.testing.assert_close(output, expected, rtol=0, atol=2 * TOLERANCE[DTYPE])
    # Averaging hundreds of values leaves outputs so small that a sink could hide in the above.
    errors = (output - expected)[:, :5].norm(dim=2) / expected[:, :5].norm(dim=2)
    assert errors.max() < TOLERANCE[DTYPE]


@pytest.mark.parametrize(
    ("kind", "platform", "window"),
    grid(KINDS, ["triton", "torch"], [0, 40], quick=[("mixed", "torch", 40)]),
)
def test_sinks(kind, platform, window):
    assert_matches_transformers(call_with_sinks(kind, platform, window=window))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["decode", "verify", "shared mixed"])
@pytest.mark.parametrize("platform", ["triton", "torch"])
def test_sinks_with_kv_scales(kind, platform):
    call = call_with_sinks(kind, platform, cache_dtype=FP8)
    assert_matches_transformers(call._replace(kv_scales=floats([0.37, 1.9])))


@pytest.mark.parametrize(
    ("platform", "backend"),
    [
        slow("triton, batch-invariant", "paged"),
        slow("torch, batch-invariant", "paged"),
        slow("torch", "flex"),
    ],
)
def test_sinks_on_other_platforms_and_back_ends(platform, backend):
    assert_matches_transformers(call_with_sinks("verify", platform, backend, window=40))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [32, 64, 256, 512])
@pytest.mark.parametrize("kind", ["decode", "shared mixed"])
def test_sinks_with_other_head_sizes(kind, head_dim):
    assert_matches_transformers(call_with_sinks(kind, head_dim=head_dim))


@pytest.mark.slow
@pytest.mark.parametrize("has_merge_kernel", [False, True])
def test_either_merge_counts_a_sink_once(monkeypatch, has_merge_kernel):
    monkeypatch.setattr(tiles, "needs_merge_kernel", lambda *_: has_merge_kernel)
    assert_matches_transformers(call_with_sinks("decode"))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["triton", "torch"])
def test_sinks_with_a_gate_and_a_quantized_output(platform):
    call = call_with_sinks("decode", platform)
    call = call._replace(sinks=call.sinks.clamp(max=5))
    assert_output_is_gated(call)
    assert_output_is_quantized(call, ActivationQuant("fp8", HEAD_DIM))


def test_a_soft_cap_leaves_the_sinks_alone():
    call = call_with_sinks("decode", "torch")
    output = run(call._replace(scoring=call.scoring._replace(cap=1.0)))
    assert output[:, 4].abs().min() > 0
    assert output[:, 5].abs().max() < 1e-30


def test_a_platform_that_knows_no_sinks_is_not_asked_for_them(monkeypatch):
    def fail(*_):
        raise AssertionError

    operations = dict.fromkeys(["attend", "store_and_attend", "store_and_attend_gated"], fail)
    users = Platform(write_cache=kernels().write_cache, **operations)
    monkeypatch.setitem(platforms._registered, "older", users)
    assert_matches_transformers(call_with_sinks("decode", "older"))


def test_a_back_end_that_knows_no_sinks_refuses_them():
    class Plain(AttentionBackend):
        name = "plain"

        def attend(self, platform, call):
            return call.query

    with pytest.raises(ValueError, match='"plain" has no attention sinks'):
        Plain().attend_with_sinks(references(), call_with_sinks("decode"))


def test_the_layer_refuses_sinks_of_another_shape():
    batch = prepared_step(references(), STEPS["decode"]).batch
    heads = normal(7, 8, 16).split([4, 2, 2], 1)
    with pytest.raises(ValueError, match=r"has 4 heads, and sinks of shape \[8\]"):
        Attention(4, 2, 16)(*heads, batch, sinks=normal(8))
