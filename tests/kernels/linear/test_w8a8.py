"""Layers that quantize their activations, dense or experts, on whichever kernel the rules pick."""

import pytest
import torch

from stepgraph.kernels.linear import quantize_reference
from stepgraph.kernels.linear.projection_reference import Norm
from stepgraph.kernels.linear.quantize import quantize
from stepgraph.kernels.linear.quantize_reference import (
    ActivationQuant,
    dequantize_activations,
    values_and_scales,
)
from stepgraph.kernels.moe.reference import Routing
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    W8A8,
    floats,
    integers,
    kernels,
    normal,
    references,
    relative_errors,
    w8a8_projection,
)
from tests.marks import grid

DTYPE = DTYPES[-1]
# The same 8-bit values on both sides, and then only the sum's and the result's rounding differ.
SAME_VALUES = 6e-3 if DEVICE == "cuda" else 1e-3


def assert_near(got, wanted, num_roundings=1):
    """A value that one side has rounded to 16 bits first may land on the next 8-bit one.

    That is an eighth of it, so in a short row one such value makes a large error.
    """
    errors = relative_errors(got, wanted)
    assert errors.max() < 0.07 * num_roundings
    if len(errors) >= 16:  # enough rows for those to average out
        assert errors.mean() < 0.03 * num_roundings


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize(("group_size", "scale"), [(0, None), (128, None), (0, 0.004)])
def test_the_kernel_gives_the_references_bits(kind, group_size, scale):
    x = (normal(5, 2400) * normal(5, 2400, seed=1) ** 4).to(DTYPE)
    x[1] = 0
    x[2, 3] = 1e4
    quant = ActivationQuant(kind, group_size, scale and floats([scale]))
    ours = values_and_scales(quantize(x, quant), quant, 2400)
    expected = values_and_scales(quantize_reference.quantize(x, quant), quant, 2400)
    for got, wanted in zip(ours, expected, strict=True):
        assert torch.equal(got.float(), wanted.float())


def test_the_reference_multiplies_as_torchs_fp8_gemm_does():
    projection = w8a8_projection("fp8 by token", 64, 256)
    x = normal(16, 256)
    scales = x.abs().amax(1, keepdim=True) / 448
    weight = projection.weight
    expected = torch._scaled_mm(
        (x / scales).to(torch.float8_e4m3fn),
        weight.data.t(),
        floats([1.0]),
        floats([1.0]),
        out_dtype=torch.float32,
    )
    ours = references().project(x, None, projection)
    assert relative_errors(ours, expected * scales * weight.scales.t()).max() < 1e-3


def assert_layers_match(name, num_tokens, dtype, in_features, hidden_size, out_features):
    x = normal(num_tokens, in_features, dtype=dtype)
    residual = normal(num_tokens, hidden_size, seed=1, dtype=dtype)
    norm = Norm("rms", 1 + normal(hidden_size, dtype=dtype) / 4, None, 0.05)
    bias = normal(hidden_size, seed=2, dtype=dtype)
    into = w8a8_projection(name, hidden_size, in_features, bias=bias, factor=0.7)
    onward = w8a8_projection(name, 2 * out_features, hidden_size, activation="silu", gated=True)

    ours = kernels().project(x, None, into)
    assert ours.dtype == dtype
    assert relative_errors(ours, references().project(x, None, into)).max() < SAME_VALUES
    expected = references().add_and_project(x, into, residual, norm, onward)
    for given in (x, quantize_reference.quantize(x, into.input_quant)):
        ours = kernels().add_and_project(given, into, residual, norm, onward)
        assert relative_errors(ours[0], expected[0]).max() < SAME_VALUES
        assert_near(ours[1], expected[1], num_roundings=2)

    quant = w8a8_projection(name, 16, out_features).input_quant
    unquantized = kernels().project(residual, norm, onward)
    rows = kernels().project(residual, norm, onward._replace(output_quant=quant))
    wanted = quantize_reference.quantize(unquantized, quant)
    values = [dequantize_activations(y, quant, out_features) for y in (rows, wanted)]
    assert_near(*values)


@pytest.mark.parametrize(
    ("name", "num_tokens"),
    grid(W8A8, [1, 2, 20, 150], quick=[(name, 20) for name in W8A8]),
)
def test_layers_match_the_reference(name, num_tokens):
    assert_layers_match(name, num_tokens, DTYPE, 544, 160, 144)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("num_tokens", [1, 2])
@pytest.mark.parametrize("in_features", [3072, 12288])
def test_a_gemv_adds_nothing_for_the_columns_past_the_end(in_features, num_tokens, dtype):
    """A quarter of these tiles is masked, which the compiler can prove."""
    into = w8a8_projection("fp8 static", 32, in_features)
    into.weight.data.view(torch.uint8).zero_()
    x = quantize_reference.quantize(normal(num_tokens, in_features), into.input_quant)
    zeros = torch.zeros(num_tokens, 32, dtype=dtype, device=DEVICE)
    residual, _ = kernels().add_and_project(x, into, zeros, Norm("rms", None, None, 1.0), None)
    assert not residual.any()


@pytest.mark.parametrize("num_tokens", [1, 20])
def test_a_float32_model(num_tokens):
    assert_layers_match("fp8 by token", num_tokens, torch.float32, 544, 160, 144)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 100, 256, 2100])
@pytest.mark.parametrize("name", ["fp8 by token", "fp8 static", "fp8 in blocks", "int8 by token"])
def test_a_published_size_matches_the_reference(name, num_tokens):
    assert_layers_match(name, num_tokens, torch.bfloat16, 12288, 4096, 3072)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("num_tokens", [2, 20, pytest.param(2100, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["fp8 by token", "fp8 static", "fp8 in blocks", "int8 by token"])
def test_outliers_zeros_and_padding(name, num_tokens):
    projection = w8a8_projection(name, 2048 if num_tokens > 20 else 64, 512)
    projection.weight.scales[:, 1:2] = 0  # a block of zeros may have no scale
    x = normal(num_tokens, 512, dtype=DTYPE)
    x[0, 5] = 1e4
    x[1] = 0
    ours = kernels().project(x, None, projection)
    assert relative_errors(ours, references().project(x, None, projection)).max() < SAME_VALUES
    assert not ours[1].any()
    for padding in (torch.nan, torch.inf, 6e4):
        x[1:] = padding
        assert torch.equal(kernels().project(x, None, projection)[0], ours[0])


def assert_experts_match(name, num_tokens, num_experts, top_k, hidden_size, intermediate_size):
    num_real = num_tokens - num_tokens // 10
    x = normal(num_tokens, hidden_size, dtype=DTYPE)
    x[num_real:] = torch.nan
    token_slots = integers([0] * num_real + [-1] * (num_tokens - num_real))
    logits = normal(num_tokens, num_experts, seed=2)
    topk = references().route(logits, None, Routing(top_k), token_slots)
    up_shape = (num_experts, 2 * intermediate_size, hidden_size)
    up = w8a8_projection(name, *up_shape, activation="silu", gated=True)
    down = w8a8_projection(name, num_experts, hidden_size, intermediate_size, factor=0.6)
    ours, expected = (
        platform.mix_experts(x, *topk, up, down, (None, None))[:num_real]
        for platform in (kernels(), references())
    )
    assert_near(ours, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "num_tokens"),
    grid(W8A8, [1, 20], quick=[("fp8 in groups", 1), ("fp8 in groups", 20), ("int8 static", 20)]),
)
def test_experts_match_the_reference(name, num_tokens):
    assert_experts_match(name, num_tokens, 4, 2, 160, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 300, 2100])
@pytest.mark.parametrize("name", ["fp8 by token", "fp8 static", "fp8 in blocks"])
def test_experts_of_a_published_size_match_the_reference(name, num_tokens):
    assert_experts_match(name, num_tokens, 24, 4, 2048, 768)


@pytest.mark.parametrize("num_tokens", [1, 5])
@pytest.mark.parametrize("name", ["int8 by token", "fp8 in groups"])
def test_a_zero_centered_norm_adds_1_to_its_weight(name, num_tokens):
    x = normal(num_tokens, 96)
    norm_weight = normal(96, seed=1) / 4
    projection = w8a8_projection(name, 48, 96)
    actual = kernels().project(x, Norm("zero_centered_rms", norm_weight, None, 0.05), projection)
    expected = kernels().project(x, Norm("rms", 1 + norm_weight, None, 0.05), projection)
    torch.testing.assert_close(actual, expected)
