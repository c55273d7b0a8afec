import pytest
import torch

from stepgraph.kernels.attention.paged_reference import NO_ROPE
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.platforms import find_platform, register_batch_invariant
from tests.engines import DEVICE
from tests.kernels.attention.test_paged import run_attention
from tests.kernels.steps import (
    DTYPES,
    STEPS,
    TOLERANCE,
    VERIFY_ROWS,
    normal,
    random_weight,
    references,
)
from tests.marks import slow


@pytest.mark.parametrize(
    ("rows", "shape", "options"),
    [
        (STEPS["mixed"], (3, 1, 20), {"block_size": 12}),
        slow(STEPS["mixed"], (2, 2, 32), {"window": 20, "cap": 2.0}),
        (VERIFY_ROWS, (4, 2, 32), {"query_len": 3}),
    ],
    ids=["odd", "window", "drafts"],
)
def test_attention_matches_the_reference(rows, shape, options):
    ours, expected = (
        run_attention(platform, rows, *shape, DTYPES[-1], rotation=NO_ROPE, **options)[0]
        for platform in (find_platform(register_batch_invariant("triton")), references())
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCE[DTYPES[-1]])


@pytest.mark.parametrize(
    "quantization", [None, slow("float8 by channel"), slow("4-bit in another order")]
)
def test_a_tokens_gemm_result_is_the_same_at_any_batch_size(quantization):
    on_gpu, dtype = DEVICE == "cuda", DTYPES[-1]
    size, counts = (1024, (3000, 1, 20, 50, 100, 200, 500)) if on_gpu else (64, (20, 1, 17))
    into = Projection(random_weight(quantization, dtype, size, 2 * size), normal(size, dtype=dtype))
    onward = Projection(random_weight(quantization, dtype, 6 * size, size), None, "silu", True)
    norm = Norm("rms", normal(size, dtype=dtype), None, 1e-6)
    x, residual = (normal(counts[0], n, seed=n, dtype=dtype) for n in (2 * size, size))
    run = find_platform(register_batch_invariant("triton")).add_and_project
    largest_batch, *smaller_batches = (
        run(x[-n:], into, residual[-n:], norm, onward)[1] for n in counts
    )
    expected = references().add_and_project(x, into, residual, norm, onward)[1]
    assert (largest_batch - expected).abs().mean() < TOLERANCE[dtype]
    assert smaller_batches
    assert all(torch.equal(y, largest_batch[-len(y) :]) for y in smaller_batches)
