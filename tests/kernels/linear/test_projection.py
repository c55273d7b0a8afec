import pytest
import torch

from stepgraph.kernels.linear.projection_reference import Norm, Projection
from tests.kernels.steps import (
    DTYPES,
    QUANTIZATIONS,
    TOLERANCE,
    kernels,
    normal,
    random_weight,
    reference_weight,
    references,
)
from tests.marks import grid, slow

# (norm, whether layers have biases, activation, whether it is gated)
BLOCKS = {
    "llama": ("rms", False, "silu", True),
    "opt": ("layer", True, "relu", False),
    "gpt2": ("layer", True, "gelu_tanh", False),
    "biased-gate": ("rms", True, "gelu", True),
    "zero-centered": ("zero_centered_rms", False, "relu2", False),
    "plain": ("rms", False, "", False),
    "clamped": ("rms", False, "silu", True),
}


def results(
    platform, block, num_tokens, dtype, in_features, hidden_size, out_features, quantization=None
):
    kind, biased, activation, gated = BLOCKS[block]

    def tensor(*shape):
        rounded = normal(*shape, seed=sum(shape), dtype=dtype)
        return rounded if platform is kernels() else rounded.float()

    def projection(num_rows, num_columns, *epilogue):
        weight = random_weight(quantization, dtype, num_rows, num_columns)
        weight = weight if platform is kernels() else reference_weight(weight)
        return Projection(
            weight, tensor(num_rows) if biased else None, *epilogue, factor=0.7 if biased else 1.0
        )

    norm = Norm(kind, tensor(hidden_size), tensor(hidden_size) if kind == "layer" else None, 0.05)
    x, residual, into = (
        tensor(num_tokens, in_features),
        tensor(num_tokens, hidden_size),
        projection(hidden_size, in_features),
    )
    onward = projection(out_features * (1 + gated), hidden_size, activation, gated)
    if block == "clamped":
        onward = onward._replace(limit=0.75)
    return [
        *platform.add_and_project(x, into, residual, norm, onward),
        *platform.add_and_project(x, into, residual, norm._replace(gain=None, shift=None), None),
        platform.project(residual, norm, onward),
    ]


def assert_matches_reference(block, num_tokens, dtype, *sizes):
    ours, exact = (results(x, block, num_tokens, dtype, *sizes) for x in (kernels(), references()))
    for got, wanted in zip(ours, exact, strict=True):
        assert got.dtype == dtype
        tolerance = TOLERANCE[dtype]
        torch.testing.assert_close(got.float(), wanted, rtol=tolerance, atol=2 * tolerance)


@pytest.mark.parametrize(
    ("block", "num_tokens"),
    grid(
        BLOCKS,
        [1, 33, 260],
        quick=[*((x, 1) for x in BLOCKS), ("gpt2", 33), ("llama", 260), ("zero-centered", 33)],
    ),
)
def test_odd_sizes_match_the_reference(block, num_tokens):
    assert_matches_reference(block, num_tokens, torch.float16, 300, 72, 45)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("num_tokens", [2, slow(3), slow(130)])
def test_even_sizes_match_the_reference(num_tokens, dtype):
    assert_matches_reference("llama", num_tokens, dtype, 1024, 256, 128)


@pytest.mark.parametrize("num_tokens", [1, 20, slow(300)])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_quantized_weights_match_the_reference(quantization, num_tokens):
    _, group_size, *_ = QUANTIZATIONS[quantization]
    block = "opt" if group_size is None else "llama"
    assert_matches_reference(block, num_tokens, DTYPES[-1], 544, 96, 45, quantization)


@pytest.mark.parametrize("num_tokens", [1, 20, slow(300)])
@pytest.mark.parametrize("quantization", ["float8 by channel", "float8 in groups"])
def test_fp8_weights_are_read_as_bytes_before_ada(monkeypatch, quantization, num_tokens):
    monkeypatch.setattr("stepgraph.kernels.linear.dequantize.architecture", lambda: 80)
    assert_matches_reference("llama", num_tokens, DTYPES[-1], 544, 96, 45, quantization)


@pytest.mark.parametrize(
    "quantization", ["float8 by channel", "4-bit with zeros", "4-bit in another order"]
)
def test_a_zero_centered_norm_before_quantized_weights(quantization):
    assert_matches_reference("zero-centered", 1, DTYPES[-1], 64, 96, 45, quantization)


def test_the_reference_of_a_zero_centered_norm_and_relu2():
    x, norm_weight = normal(3, 16), normal(16, seed=1)
    weight = random_weight(None, torch.float32, 8, 16)
    norm = Norm("zero_centered_rms", norm_weight, None, 0.05)
    y = x / (x.square().mean(1, keepdim=True) + 0.05).sqrt() * (1 + norm_weight) @ weight.data.t()
    actual = references().project(x, norm, Projection(weight, None, "relu2"))
    torch.testing.assert_close(actual, y * y * (y > 0))


@pytest.mark.slow
def test_a_quantized_gemv_with_several_tiles_per_program(monkeypatch):
    monkeypatch.setattr("stepgraph.kernels.tiles.NUM_SMS", 1)
    assert_matches_reference("biased-gate", 1, DTYPES[-1], 64, 160, 300, "4-bit with zeros")


@pytest.mark.parametrize("num_tokens", [9, slow(40)])
def test_a_router_matches_the_reference(num_tokens):
    assert_matches_reference("plain", num_tokens, DTYPES[-1], 64, 256, 12)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [200, 600])
def test_a_clamped_layer_in_long_steps(num_tokens):
    assert_matches_reference("clamped", num_tokens, torch.bfloat16, 512, 2880, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 2, 32, 128, 2100])
@pytest.mark.parametrize("quantization", ["float8 by channel", "4-bit with zeros"])
def test_quantized_weights_of_a_published_size_match_the_reference(quantization, num_tokens):
    assert_matches_reference("llama", num_tokens, torch.bfloat16, 12288, 4096, 1024, quantization)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 8, 32, 64, 128, 256])
@pytest.mark.parametrize("sizes", [(3072, 1024, 3072), (12288, 4096, 12288)], ids=str)
def test_published_sizes_match_the_reference(num_tokens, sizes):
    assert_matches_reference("llama", num_tokens, torch.bfloat16, *sizes)
