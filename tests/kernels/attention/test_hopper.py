"""The warp-specialized prefill kernel, which only a Hopper GPU can run."""

import pytest
import torch

from stepgraph.kernels.attention.shared_prefix import NO_PREFIX_PARTIALS
from stepgraph.kernels.batch import ScoreParams
from tests.kernels.steps import floats, kernels, normal, prepared_step, references

pytestmark = pytest.mark.gpu

# More tiles than SMs, ragged ends, prefix hits that are no multiple of a tile, and decode rows.
ROWS = [(900, 1, 0), (0, 1300, 0), (1111, 333, 9), (2000, 2, 0), (0, 5, 0), (127, 129, 0)]


@pytest.fixture
def hopper():
    from stepgraph.kernels.attention.hopper import prefill

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return prefill


def inputs(num_heads, num_kv_heads, head_dim, dtype, block_size=16, cache_dtype=None):
    cache_dtype = cache_dtype or dtype
    batch = prepared_step(kernels(), ROWS, num_kv_heads, head_dim, cache_dtype, block_size).batch
    heads = normal(len(batch.positions), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)
    query, key, value = heads.split([num_heads, num_kv_heads, num_kv_heads], 1)
    references().write_cache(key, value, *batch.caches, batch)
    return query, *batch.caches, batch


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "dtype", "block_size", "window", "cap"),
    [
        (16, 4, 128, torch.bfloat16, 16, 0, 0.0),
        (12, 12, 64, torch.float16, 16, 0, 0.0),
        (14, 2, 96, torch.bfloat16, 5, 0, 0.0),
        (9, 3, 64, torch.bfloat16, 256, 300, 0.0),
        (8, 4, 256, torch.bfloat16, 32, 0, 3.0),
        (8, 4, 256, torch.float16, 16, 20, 3.0),
    ],
)
def test_it_matches_the_reference(
    hopper, num_heads, num_kv_heads, head_dim, dtype, block_size, window, cap
):
    query, cache, batch = inputs(num_heads, num_kv_heads, head_dim, dtype, block_size)
    scoring = ScoreParams(head_dim**-0.5, window, cap)
    assert hopper.supports(query, cache, scoring)
    expected = references().attend(query.float(), cache, batch, scoring)[1:-2]

    output = torch.full(query.shape, torch.nan, dtype=dtype, device="cuda")
    hopper.prefill_attention(query, cache, batch, scoring, output, NO_PREFIX_PARTIALS)
    assert ((output[1:-2] - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.015
    assert output[[0, -2, -1]].isnan().all()  # the decode row and the padding are not its own
    for _ in range(20):  # a race would show as a result that varies
        assert torch.equal(kernels().attend(query, cache, batch, scoring)[1:-2], output[1:-2])


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "dtype", "block_size", "window", "cap", "scales"),
    [
        (16, 4, 128, torch.bfloat16, 16, 0, 0.0, None),
        (12, 12, 64, torch.float16, 16, 0, 0.0, [0.37, 1.9]),
        (14, 2, 96, torch.bfloat16, 5, 0, 0.0, [1.3, 0.02]),
        (9, 3, 128, torch.bfloat16, 256, 300, 3.0, [0.37, 1.9]),
    ],
)
def test_an_fp8_cache(
    hopper, num_heads, num_kv_heads, head_dim, dtype, block_size, window, cap, scales
):
    shape = (num_heads, num_kv_heads, head_dim, dtype, block_size)
    query, cache, batch = inputs(*shape, cache_dtype=torch.float8_e4m3fn)
    scoring = ScoreParams(head_dim**-0.5, window, cap)
    assert hopper.supports(query, cache, scoring)
    dequantized = cache.float() * floats(scales or [1, 1])[:, None, None, None]
    expected = references().attend(query.float(), dequantized, batch, scoring)[1:-2]

    kv_scales = floats(scales) if scales else None
    outputs = torch.full((20, *query.shape), torch.nan, dtype=dtype, device="cuda")
    for output in outputs:
        hopper.prefill_attention(
            query, cache, batch, scoring, output, NO_PREFIX_PARTIALS, kv_scales
        )
    assert ((output[1:-2] - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.015
    assert output[[0, -2, -1]].isnan().all()
    assert (outputs[:, 1:-2] == output[1:-2]).all()  # a race would show as a result that varies
