"""The warp-specialized GEMM, which only a Hopper GPU can run. `moe/` tests it with experts."""

import pytest
import torch

from stepgraph.kernels.linear.hopper.tiles import HopperTiles
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize_reference import quantize
from tests.kernels.steps import (
    normal,
    random_weight,
    reference_weight,
    references,
    relative_errors,
    w8a8_projection,
)

pytestmark = pytest.mark.gpu

LONG_16_BIT = HopperTiles(128, 256, 64, 4, consumer_warps=8, swap_ab=False)
LONG_FP8 = LONG_16_BIT._replace(block_k=128)
LONG_4_BIT = HopperTiles(256, 128, 64, 5, consumer_warps=8)
SWAPPED = [
    HopperTiles(16, 64, 128, 5, programs_per_sm=3),
    HopperTiles(32, 64, 256, 4, split_k=3, programs_per_sm=2),
    HopperTiles(128, 128, 128, 4, consumer_warps=8),
]


@pytest.fixture
def hopper():
    from stepgraph.kernels.linear.hopper import gemm

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return gemm


def run(hopper, x, projection, tiling):
    """The kernel's result, and the reference's in float32."""
    dtype = x.dtype
    bias = None if projection.bias is None else projection.bias.float()
    exact = projection._replace(weight=reference_weight(projection.weight), bias=bias)
    expected = references().project(x.float(), None, exact)
    if projection.input_quant:
        x = quantize(x, projection.input_quant)
    assert hopper.supports(x, projection, tiling, dtype)
    output = hopper.gemm(x, projection, tiling, dtype)
    for _ in range(20):  # a race would show as a result that varies
        assert torch.equal(hopper.gemm(x, projection, tiling, dtype), output)
    return output.float().sum(0), expected


def epilogue_for(tiling, dtype, num_rows):
    if tiling.split_k > 1:
        return {}
    return {"bias": normal(num_rows, dtype=dtype), "activation": "silu", "gated": True}


@pytest.mark.parametrize(
    ("num_tokens", "num_inputs", "num_outputs", "activation", "dtype"),
    [
        (4096, 1024, 3072, "silu", torch.bfloat16),
        (2200, 576, 1552, "silu", torch.bfloat16),
        (3, 64, 16, "silu", torch.bfloat16),
        (9000, 128, 400, "gelu_tanh", torch.float16),
    ],
)
def test_16_bit_weights(hopper, num_tokens, num_inputs, num_outputs, activation, dtype):
    x = normal(num_tokens, num_inputs, dtype=dtype)
    weight = random_weight(None, dtype, 2 * num_outputs, num_inputs)
    output, expected = run(hopper, x, Projection(weight, None, activation, True), LONG_16_BIT)
    torch.testing.assert_close(output, expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("tiling", [*SWAPPED, LONG_4_BIT], ids=lambda tiling: str(tiling.block_m))
@pytest.mark.parametrize(
    ("group_size", "has_zeros", "dtype"),
    [
        (32, True, torch.bfloat16),
        (64, False, torch.float16),
        (128, True, torch.float16),
        (1024, False, torch.bfloat16),
        (None, True, torch.bfloat16),
    ],
)
def test_4_bit_weights(hopper, group_size, has_zeros, dtype, tiling):
    """The scales do not fit in shared memory at once, and the last tiles are partial."""
    num_rows, num_inputs = 2 * 1552, 5376
    weight = random_weight(("int4", group_size, has_zeros, False), dtype, num_rows, num_inputs)
    projection = Projection(weight, **epilogue_for(tiling, dtype, num_rows))
    output, expected = run(hopper, normal(300, num_inputs, dtype=dtype), projection, tiling)
    assert relative_errors(output, expected).max() < (8e-3 if dtype == torch.bfloat16 else 1e-3)


@pytest.mark.parametrize("tiling", [*SWAPPED, LONG_FP8], ids=["16", "32", "128", "long"])
@pytest.mark.parametrize("name", ["fp8 by token", "fp8 in blocks"])
def test_fp8_weights(hopper, name, tiling):
    num_rows, num_inputs = 2 * 1664, 5376
    epilogue = epilogue_for(tiling, torch.bfloat16, num_rows)
    projection = w8a8_projection(name, num_rows, num_inputs, **epilogue)
    x = normal(300, num_inputs, dtype=torch.bfloat16)
    assert relative_errors(*run(hopper, x, projection, tiling)).max() < 8e-3


@pytest.mark.parametrize("name", ["fp8 by token", "fp8 in blocks"])
def test_a_long_fp8_sum_stays_precise(hopper, name):
    """The tensor cores keep fewer bits of an FP8 sum than float32 has. K is Llama-70B's longest."""
    x = normal(128, 28672, dtype=torch.bfloat16).abs()
    error = relative_errors(*run(hopper, x, w8a8_projection(name, 256, 28672), LONG_FP8)).max()
    assert error < 0.012  # a third of what rounding both operands to FP8 costs


def test_blocks_of_a_weight_that_ends_inside_a_tile(hopper):
    projection = w8a8_projection("fp8 in blocks", 576, 1024, factor=0.5)
    x = normal(300, 1024, dtype=torch.bfloat16)
    assert relative_errors(*run(hopper, x, projection, LONG_FP8)).max() < 6e-3
