import pytest
import torch

from tests.engines import DEVICE
from tests.kernels.steps import DTYPES, STEPS, TOLERANCE, kernels, normal, prepared_step, twins


def attended(platform, rows, heads, kv_heads, size, dtype, window=0, block_size=16):
    step = prepared_step(platform, rows, kv_heads, size, dtype, block_size)
    merged = normal(len(step.tokens), heads + 2 * kv_heads, size, dtype=dtype)
    real = sum(row[1] for row in rows)
    merged[real:] = torch.nan
    query, key, value = merged.split([heads, kv_heads, kv_heads], 1)
    (cache,) = step.batch.caches
    platform.write_cache(key, value, cache, step.batch.cache_slots)
    for _ in range(2):  # a second layer finds the work lists as the first did
        output = platform.attend(query, cache, step.batch, size**-0.5, window)
    return output[:real], cache


def assert_matches_twin(rows, heads, kv_heads, size, dtype, **options):
    ours, twin = (
        attended(platform, rows, heads, kv_heads, size, dtype, **options)
        for platform in (kernels(), twins())
    )
    torch.testing.assert_close(ours[1], twin[1], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(ours[0], twin[0], rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", STEPS)
def test_attention_matches_the_twin(kind, dtype):
    assert_matches_twin(STEPS[kind], 4, 2, 32, dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(3, 1, 20), (2, 2, 80), (7, 1, 8), (1, 1, 256)]
)
def test_shapes_that_are_not_powers_of_two(heads, kv_heads, size):
    assert_matches_twin(STEPS["mixed"], heads, kv_heads, size, torch.float16, block_size=12)


@pytest.mark.parametrize("window", [1, 20, 100])
def test_sliding_window(window):
    assert_matches_twin([(700, 1, 0), *STEPS["mixed"]], 2, 1, 16, torch.float32, window=window)


def test_long_prefill_takes_wider_tiles():
    assert_matches_twin([(90, 1, 0), (40, 1100, 0)], 2, 1, 16, torch.float16)


@pytest.mark.gpu
def test_a_cache_of_over_two_billion_elements():
    step = prepared_step(kernels(), STEPS["mixed"], 2, 32, torch.bfloat16)
    (small,) = step.batch.caches
    query, key, value = normal(len(step.tokens), 6, 32, dtype=small.dtype).split(2, 1)
    kernels().write_cache(key, value, small.clone(), step.batch.cache_slots)
    skipped = 2**31 // small[0].numel() + 1
    large = torch.empty((skipped + len(small), *small.shape[1:]), dtype=small.dtype, device=DEVICE)
    large[skipped:] = small
    outputs = []
    for cache, offset in ((small, 0), (large, skipped)):
        step.batch.block_table.add_(offset)
        step.batch.cache_slots[:-2] += offset * 16
        kernels().write_cache(key, value, cache, step.batch.cache_slots)
        outputs.append(kernels().attend(query, cache, step.batch, 0.2, 0)[:-2])
    assert torch.equal(*outputs)
