import pytest
import torch

from stepgraph.kernels.linear.projection_reference import Norm, Projection
from tests.kernels.steps import (
    DTYPES,
    PACKINGS,
    TOLERANCE,
    kernels,
    normal,
    references,
    weight_of,
    widened,
)
from tests.marks import grid, slow

BLOCKS = {
    "llama": ("rms", False, "silu", True),
    "opt": ("layer", True, "relu", False),
    "gpt2": ("layer", True, "gelu_tanh", False),
    "biased-gate": ("rms", True, "gelu", True),
    "plain": ("rms", False, "", False),
}


def results(platform, block, tokens, dtype, inputs, size, outputs, packing=None):
    kind, biased, activation, gated = BLOCKS[block]

    def tensor(*shape):
        rounded = normal(*shape, seed=sum(shape), dtype=dtype)
        return rounded if platform is kernels() else rounded.float()

    def projection(lines, columns, *ending):
        weight = weight_of(packing, dtype, lines, columns)
        weight = weight if platform is kernels() else widened(weight)
        return Projection(
            weight, tensor(lines) if biased else None, *ending, factor=0.7 if biased else 1.0
        )

    norm = Norm(kind, tensor(size), tensor(size) if kind == "layer" else None, 0.05)
    x, residual, into = tensor(tokens, inputs), tensor(tokens, size), projection(size, inputs)
    onward = projection(outputs * (1 + gated), size, activation, gated)
    return [
        *platform.add_and_project(x, into, residual, norm, onward),
        *platform.add_and_project(x, into, residual, norm._replace(gain=None, shift=None), None),
        platform.project(residual, norm, onward),
    ]


def assert_matches_twin(block, tokens, dtype, *sizes):
    ours, exact = (results(x, block, tokens, dtype, *sizes) for x in (kernels(), references()))
    for got, wanted in zip(ours, exact, strict=True):
        assert got.dtype == dtype
        tolerance = TOLERANCE[dtype]
        torch.testing.assert_close(got.float(), wanted, rtol=tolerance, atol=2 * tolerance)


@pytest.mark.parametrize(
    ("block", "tokens"),
    grid(BLOCKS, [1, 33, 260], quick=[*((x, 1) for x in BLOCKS), ("gpt2", 33), ("llama", 260)]),
)
def test_odd_sizes_match_the_twin(block, tokens):
    assert_matches_twin(block, tokens, torch.float16, 300, 72, 45)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [2, slow(3), slow(130)])
def test_even_sizes_match_the_twin(tokens, dtype):
    assert_matches_twin("llama", tokens, dtype, 1024, 256, 128)


@pytest.mark.parametrize("tokens", [1, 20, slow(300)])
@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_weights_match_the_twin(packing, tokens):
    block = "opt" if "line" in packing else "llama"
    assert_matches_twin(block, tokens, DTYPES[-1], 544, 96, 45, packing)


def test_packed_lines_in_several_rounds(monkeypatch):
    monkeypatch.setattr("stepgraph.kernels.tiles._MULTIPROCESSORS", 1)
    assert_matches_twin("biased-gate", 1, DTYPES[-1], 64, 160, 200, "4-bit with zeros")


@pytest.mark.parametrize("tokens", [9, slow(40)])
def test_a_router_matches_the_twin(tokens):
    assert_matches_twin("plain", tokens, DTYPES[-1], 64, 256, 12)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 32])
@pytest.mark.parametrize("packing", ["float8 by line", "4-bit with zeros"])
def test_packed_weights_of_a_published_size_match_the_twin(packing, tokens):
    assert_matches_twin("llama", tokens, torch.bfloat16, 12288, 4096, 1024, packing)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 32, 64, 128, 256])
@pytest.mark.parametrize("sizes", [(3072, 1024, 3072), (12288, 4096, 12288)], ids=str)
def test_published_sizes_match_the_twin(tokens, sizes):
    assert_matches_twin("llama", tokens, torch.bfloat16, *sizes)
