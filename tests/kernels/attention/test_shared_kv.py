"""`stepgraph::attention` without a key and a value, over the cache that an earlier call wrote."""

import pytest
import torch

from stepgraph.kernels import platforms
from stepgraph.kernels.attention import paged_reference
from stepgraph.kernels.attention.paged_reference import NO_ROPE, norm_and_rotate
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.platforms import Platform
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
from tests.kernels.steps import TOLERANCE, floats, kernels, normal
from tests.marks import grid

KINDS = ["decode", "verify", "mixed", "shared decode", "shared verify", "shared mixed"]


def later_call(source):
    """Fill the cache, and return the call of a layer that has its own queries and norm."""
    run(source._replace(layer=source.layer._replace(platform="torch", backend="paged")))
    query = normal(*source.query.shape, seed=8, dtype=DTYPE)
    rope = source.rope._replace(query_gain=source.rope.query_gain.flip(0), key_gain=None)
    return source._replace(query=query, key=None, value=None, rope=rope)


def assert_reads_the_cache(call):
    batch = call.layer.as_batch()
    before = call.layer.cache.float().clone()
    cache = before if call.kv_scales is None else before * call.kv_scales[:, None, None, None]
    query = norm_and_rotate(call.query, call.rope.query_gain, call.rope, batch.positions)
    expected = paged_reference.attend(query.float(), cache, batch, call.scoring)[batch.owners >= 0]
    torch.testing.assert_close(run(call).float(), expected, rtol=0, atol=2 * TOLERANCE[DTYPE])
    torch.testing.assert_close(call.layer.cache.float(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "platform"), grid(KINDS, ["triton", "torch"], quick=[("mixed", "torch")])
)
def test_a_later_layer_reads_the_cache(kind, platform):
    assert_reads_the_cache(later_call(make_call(kind, platform)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["decode", "verify", "mixed"])
def test_with_a_window_and_without_rope(kind):
    call = later_call(make_call(kind))
    assert_reads_the_cache(call._replace(scoring=call.scoring._replace(window=40), rope=NO_ROPE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "platform", "backend"),
    [
        ("decode", "triton", "paged"),
        ("mixed", "triton", "paged"),
        ("verify", "triton, batch-invariant", "paged"),
        ("verify", "torch, batch-invariant", "paged"),
        ("verify", "a user's attend", "paged"),
        ("verify", "torch", "flex"),
    ],
)
def test_with_kv_scales(monkeypatch, kind, platform, backend):
    users = Platform(attend=lambda *arguments: kernels().attend(*arguments))
    monkeypatch.setitem(platforms._registered, "a user's attend", users)
    call = make_call(kind, platform, backend, cache_dtype=FP8)
    assert_reads_the_cache(later_call(call._replace(kv_scales=floats([0.37, 1.9]))))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["triton", "torch"])
def test_with_a_gate_and_a_quantized_output(platform):
    call = later_call(make_call("decode", platform))
    assert_output_is_gated(call)
    assert_output_is_quantized(call, ActivationQuant("fp8", HEAD_DIM))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [256, 512])
@pytest.mark.parametrize("kind", ["decode", "verify", "shared mixed"])
def test_with_large_heads(kind, head_dim):
    assert_reads_the_cache(later_call(make_call(kind, head_dim=head_dim)))
