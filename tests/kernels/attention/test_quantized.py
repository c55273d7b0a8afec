"""`stepgraph::attention` with scales for an FP8 cache, a quantized output, and an output gate."""

import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode

from stepgraph.kernels import platforms
from stepgraph.kernels.attention import paged, paged_reference, tiles
from stepgraph.kernels.attention.calls import AttentionCall, layer_batch
from stepgraph.kernels.attention.paged_reference import RopeParams, apply_qk_norm_and_rope
from stepgraph.kernels.batch import ScoreParams
from stepgraph.kernels.linear.quantize_reference import (
    ActivationQuant,
    dequantize_activations,
    quantize,
    values_and_scales,
)
from stepgraph.kernels.op_arguments import pack
from tests.engines import DEVICE
from tests.kernels.attention.test_shared_prefix import (
    share_whatever_it_saves,  # noqa: F401  (a fixture)
    sharing_step,
)
from tests.kernels.steps import (
    DTYPES,
    STEPS,
    TOLERANCE,
    VERIFY_ROWS,
    floats,
    kernels,
    normal,
    prepared_step,
    references,
)
from tests.marks import slow

FP8 = torch.float8_e4m3fn
DTYPE = DTYPES[-1] if DEVICE == "cuda" else torch.float32
HEAD_DIM = 128 if DEVICE == "cuda" else 16


@pytest.fixture(autouse=True)
def more_platforms(monkeypatch):
    """A user's platform knows nothing of scales. This one has Triton's released operations."""
    users = dataclasses.replace(
        kernels(), store_and_attend_quantized=None, store_and_attend_gated=None
    )
    monkeypatch.setitem(platforms._registered, "a user's", users)
    monkeypatch.setattr(platforms, "_batch_invariant_variants", {})
    for name in ("triton", "torch"):
        platforms.register_batch_invariant(name)


def make_call(kind, platform="triton", backend="paged", head_dim=HEAD_DIM, cache_dtype=DTYPE):
    """Six query heads and two KV heads, with QK-norm, RoPE and a soft cap."""
    shape = {"head_dim": head_dim, "dtype": cache_dtype}
    if kind.startswith("shared"):
        batch = sharing_step(references(), kind.split()[1], group_size=3, **shape).batch
    elif kind == "verify":
        batch = prepared_step(references(), VERIFY_ROWS, query_len=3, **shape).batch
    else:
        batch = prepared_step(references(), STEPS[kind], **shape).batch
    heads = normal(len(batch.positions), 10, head_dim, dtype=DTYPE)
    if not kind.endswith("verify"):  # padding within a row is attended, so it is finite
        heads[batch.owners < 0] = torch.nan
    angles = normal(800, head_dim // 2)
    norm_weights = 1 + normal(2, head_dim, dtype=DTYPE) / 9
    return AttentionCall(
        *heads.split([6, 2, 2], 1),
        rope=RopeParams(torch.cat([angles.cos(), angles.sin()], 1), *norm_weights, 1e-6),
        layer=layer_batch(batch, 0, 0)._replace(platform=platform, backend=backend),
        scoring=ScoreParams(head_dim**-0.5, cap=3.0),
    )


def run(call):
    """The result for the tokens that are not padding, selected as a step's last tokens are."""
    output = torch.ops.stepgraph.attention(*pack(call))
    return output.index_select(0, (call.layer.owners >= 0).nonzero()[:, 0])


def assert_scales_are_used(kind, *arguments):
    call = make_call(kind, *arguments, cache_dtype=FP8)._replace(kv_scales=floats([0.37, 1.9]))
    batch = call.layer.as_batch()
    query, key = apply_qk_norm_and_rope(call.query, call.key, call.rope, batch.positions)
    expected_cache = call.layer.cache.float()
    paged_reference.write_cache(key.float() / 0.37, call.value.float() / 1.9, expected_cache, batch)

    output = run(call)
    cache = call.layer.cache.float()
    # Half a step of FP8, and the roundings before it.
    torch.testing.assert_close(cache, expected_cache, rtol=0.08, atol=0.05, equal_nan=True)
    dequantized = cache * call.kv_scales[:, None, None, None]
    expected = paged_reference.attend(query.float(), dequantized, batch, call.scoring)
    tolerance = 2 * TOLERANCE[DTYPE]
    torch.testing.assert_close(output.float(), expected[batch.owners >= 0], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "kind",
    ["decode", "verify", "mixed", "shared decode", slow("shared verify"), slow("shared mixed")],
)
@pytest.mark.parametrize("platform", ["triton", "torch"])
def test_kv_scales(kind, platform):
    assert_scales_are_used(kind, platform)


@pytest.mark.parametrize(
    ("platform", "backend"),
    [
        ("a user's", "paged"),
        ("triton, batch-invariant", "paged"),
        ("torch, batch-invariant", "paged"),
        ("torch", "flex"),
    ],
)
def test_kv_scales_on_other_platforms_and_back_ends(platform, backend):
    assert_scales_are_used("verify", platform, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [32, 80, 256])
@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_kv_scales_with_other_head_sizes(kind, head_dim):
    assert_scales_are_used(kind, "triton", "paged", head_dim)


@pytest.mark.parametrize("num_rows", [1, 1000])
def test_kv_scales_with_the_tiles_of_very_few_and_very_many_rows(monkeypatch, num_rows):
    rule = tiles.for_decode
    monkeypatch.setattr(tiles, "for_decode", lambda _, *rest: rule(num_rows, *rest))
    assert_scales_are_used("decode", "triton", "paged", 128)


def assert_output_is_quantized(call, quant):
    unquantized = run(call).flatten(1)
    num_features = unquantized.shape[1]
    expected = quantize(unquantized, quant)
    actual = run(call._replace(output_quant=quant))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)

    # A fused store quantizes float32, which was not first rounded to the model's dtype.
    _, scales = values_and_scales(actual, quant, num_features)
    _, expected_scales = values_and_scales(expected, quant, num_features)
    torch.testing.assert_close(scales, expected_scales, rtol=torch.finfo(DTYPE).eps * 2, atol=0)
    actual, expected = (dequantize_activations(x, quant, num_features) for x in (actual, expected))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.04 if DTYPE.itemsize == 2 else 1e-3)


def quant_of(format_name, group_size, static_scale):
    scale = floats([static_scale]) if static_scale else None
    return ActivationQuant(format_name, group_size, scale)


@pytest.mark.parametrize(
    ("kind", "head_dim", "format_name", "group_size", "static_scale"),
    [
        ("decode", 128, "fp8", 128, None),
        ("decode", 20, "fp8", 0, 0.004),  # the largest values are clamped
        ("verify", 48, "int8", 16, None),
        slow("verify", 128, "fp8", 128, None),
        slow("verify", 64, "int8", 0, 0.01),
        slow("shared decode", 64, "fp8", 32, 0.01),
    ],
)
def test_a_decode_step_quantizes_in_its_store(
    monkeypatch, kind, head_dim, format_name, group_size, static_scale
):
    monkeypatch.delattr(paged, "quantize")
    call = make_call(kind, head_dim=head_dim)
    assert_output_is_quantized(call, quant_of(format_name, group_size, static_scale))


@pytest.mark.parametrize(
    ("kind", "platform", "backend", "group_size"),
    [
        slow("mixed", "triton", "paged", 16),
        ("decode", "triton", "paged", 0),  # the scale depends on every head
        slow("decode", "triton, batch-invariant", "paged", 16),
        ("mixed", "torch", "paged", 16),
        ("mixed", "torch", "flex", 16),
    ],
)
def test_other_steps_quantize_after_attention(kind, platform, backend, group_size):
    call = make_call(kind, platform, backend)
    assert_output_is_quantized(call, ActivationQuant("fp8", group_size))


@pytest.mark.parametrize("platform", ["triton", "torch"])
def test_kv_scales_and_a_quantized_output_together(platform):
    call = make_call("decode", platform, cache_dtype=FP8)._replace(kv_scales=floats([0.37, 1.9]))
    assert_output_is_quantized(call, ActivationQuant("fp8", HEAD_DIM))


def test_the_fake_result_has_the_layout_of_the_real_one():
    arguments = pack(make_call("decode", "torch")._replace(output_quant=quant_of("int8", 0, 0.1)))
    real = torch.ops.stepgraph.attention(*arguments)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        fake = torch.ops.stepgraph.attention(*fakes)
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), torch.int8)


def with_gate(call):
    """Its heads alternate with others, as they do with the queries in Qwen3.5."""
    num_tokens, num_heads, head_dim = call.query.shape
    merged = 2 * normal(num_tokens, num_heads, 2 * head_dim, seed=5, dtype=DTYPE)
    return call._replace(gate=merged[..., head_dim:])


def assert_output_is_gated(call):
    call = with_gate(call)
    expected = run(call._replace(gate=None)) / (
        1 + (-call.gate[call.layer.owners >= 0].float()).exp()
    )
    torch.testing.assert_close(run(call).float(), expected, rtol=0, atol=TOLERANCE[DTYPE])


@pytest.mark.parametrize("kind", ["decode", "verify", slow("shared decode"), slow("shared verify")])
def test_a_decode_step_gates_in_its_store(monkeypatch, kind):
    monkeypatch.delattr(paged, "apply_gate")
    assert_output_is_gated(make_call(kind, head_dim=20))


@pytest.mark.parametrize(
    ("kind", "platform", "backend"),
    [
        slow("mixed", "triton", "paged"),
        slow("shared mixed", "triton", "paged"),
        slow("verify", "triton, batch-invariant", "paged"),
        slow("verify", "a user's", "paged"),
        ("mixed", "torch", "paged"),
        ("mixed", "torch", "flex"),
    ],
)
def test_other_steps_gate_after_attention(kind, platform, backend):
    assert_output_is_gated(make_call(kind, platform, backend))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "verify", "mixed"])
def test_a_gate_on_heads_of_256(kind):
    assert_output_is_gated(make_call(kind, head_dim=256))


@pytest.mark.parametrize("kind", ["decode", slow("mixed"), slow("shared decode")])
def test_the_other_merge_gives_the_same(monkeypatch, kind):
    call = with_gate(make_call(kind))
    expected = run(call)
    rule = tiles.needs_merge_kernel
    monkeypatch.setattr(tiles, "needs_merge_kernel", lambda *arguments: not rule(*arguments))
    torch.testing.assert_close(run(call), expected, rtol=0, atol=TOLERANCE[DTYPE])
    assert_output_is_quantized(call, ActivationQuant("fp8", HEAD_DIM))


@pytest.mark.parametrize(
    ("kind", "platform"), [slow("decode", "triton"), slow("mixed", "triton"), ("decode", "torch")]
)
def test_a_gate_with_kv_scales_and_a_quantized_output(kind, platform):
    call = make_call(kind, platform, cache_dtype=FP8)._replace(kv_scales=floats([0.37, 1.9]))
    assert_output_is_gated(call)
    assert_output_is_quantized(with_gate(call), ActivationQuant("fp8", HEAD_DIM))
