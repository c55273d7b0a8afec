import pytest
import torch

from stepgraph.kernels.attention.paged_reference import NO_ROTATION, Rotation, apply_rotation
from stepgraph.kernels.batch import Scoring
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    SPANS,
    STEPS,
    TOLERANCE,
    kernels,
    normal,
    prepared_step,
    references,
)
from tests.marks import grid, slow


def attended(
    platform, rows, heads, kv_heads, size, dtype, window=0, cap=0.0, block_size=16, rotation=None,
    cache_dtype=None, width=1,
):  # fmt: skip
    step = prepared_step(
        platform, rows, kv_heads, size, cache_dtype or dtype, block_size, width=width
    )
    for slot, _, count, context in step.batch.rows.tolist() if window else ():
        gone = step.batch.block_table[slot, : max(0, context - count + 1 - window) // block_size]
        step.batch.caches[0][gone] = torch.nan
    merged = normal(len(step.tokens), heads + 2 * kv_heads, size, dtype=dtype)
    real = step.batch.owners >= 0
    merged[~real] = torch.nan
    query, key, value = merged.split([heads, kv_heads, kv_heads], 1)
    (cache,) = step.batch.caches
    rest = cache, step.batch, Scoring(size**-0.5, window, cap)
    if rotation and platform.store_and_attend:
        return platform.store_and_attend(query, key, value, rotation, *rest)[real], cache
    query, key = apply_rotation(query, key, rotation or NO_ROTATION, step.batch.positions)
    platform.write_cache(key, value, cache, step.batch)
    for _ in range(2):  # a second layer finds the work lists as the first did
        output = platform.attend(query, *rest)
    return output[real], cache


def assert_matches_twin(rows, heads, kv_heads, size, dtype, **options):
    ours, twin = (
        attended(platform, rows, heads, kv_heads, size, dtype, **options)
        for platform in (kernels(), references())
    )
    stored = TOLERANCE[dtype] if "rotation" in options else 0
    torch.testing.assert_close(
        ours[1].float(), twin[1].float(), rtol=stored, atol=stored, equal_nan=True
    )
    torch.testing.assert_close(ours[0], twin[0], rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("kind", "dtype"), grid(STEPS, DTYPES, quick=[("decode", torch.float32)]), ids=str
)
def test_attention_matches_the_twin(kind, dtype):
    assert_matches_twin(STEPS[kind], 4, 2, 32, dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(3, 1, 20), slow(2, 2, 80), slow(7, 1, 8), slow(1, 1, 256)]
)
def test_shapes_that_are_not_powers_of_two(heads, kv_heads, size):
    assert_matches_twin(STEPS["mixed"], heads, kv_heads, size, torch.float16, block_size=12)


@pytest.mark.parametrize("window", [slow(1), 20, slow(100)])
def test_sliding_window(window):
    assert_matches_twin([(700, 1, 0), *STEPS["mixed"]], 2, 1, 16, torch.float32, window=window)


@pytest.mark.parametrize("first", [slow("nothing"), slow("rope"), "norm and rope"])
@pytest.mark.parametrize(
    ("kind", "size", "window"), [("decode", 128, 0), ("decode", 20, 30), ("mixed", 20, 0)]
)
def test_rotating_and_storing_inside_attention(kind, size, window, first):
    dtype, angles = DTYPES[-1], normal(800, size // 2)
    table = torch.cat([angles.cos(), angles.sin()], 1) if "rope" in first else None
    gains = 1 + normal(2, size, dtype=dtype) / 9 if "norm" in first else (None, None)
    rotation = Rotation(table, *gains, 0.1)
    assert_matches_twin(STEPS[kind], 3, 1, size, dtype, window=window, rotation=rotation)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"), [slow(8, 2, 128, 0), (7, 1, 20, 0), slow(2, 2, 16, 70)]
)
def test_rows_with_drafts(heads, kv_heads, size, window):
    dtype, angles = DTYPES[-1], normal(800, size // 2)
    table, gains = torch.cat([angles.cos(), angles.sin()], 1), 1 + normal(2, size, dtype=dtype) / 9
    rotation = {} if window else {"rotation": Rotation(table, *gains, 0.1)}
    assert_matches_twin(SPANS, heads, kv_heads, size, dtype, window=window, width=3, **rotation)


@pytest.mark.parametrize("kind", ["decode", slow("mixed")])
def test_capped_scores(kind):
    assert_matches_twin(STEPS[kind], 2, 1, 16, torch.float32, cap=0.7, rotation=NO_ROTATION)


@pytest.mark.gpu  # the interpreter rounds to float8 wrongly
@pytest.mark.parametrize(
    ("dtype", "size"), [*((x, 32) for x in DTYPES), (DTYPES[-1], 128)], ids=str
)
@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_a_float8_cache(kind, dtype, size):
    options = {"rotation": NO_ROTATION, "cache_dtype": torch.float8_e4m3fn}
    assert_matches_twin(STEPS[kind], 4, 2, size, dtype, **options)


@pytest.mark.gpu
def test_drafts_in_a_float8_cache():
    options = {"rotation": NO_ROTATION, "cache_dtype": torch.float8_e4m3fn, "width": 3}
    assert_matches_twin(SPANS, 8, 2, 128, DTYPES[-1], **options)


@pytest.mark.slow
def test_more_tiles_than_programs():
    assert_matches_twin([(40, 300, 0), *[(3, 2, 0)] * 30], 2, 1, 16, torch.float16)


@pytest.mark.gpu
def test_a_cache_of_over_two_billion_elements():
    step = prepared_step(kernels(), STEPS["mixed"], 2, 32, torch.bfloat16)
    (small,) = step.batch.caches
    query, key, value = normal(len(step.tokens), 6, 32, dtype=small.dtype).split(2, 1)
    kernels().write_cache(key, value, small.clone(), step.batch)
    skipped = 2**31 // small[0].numel() + 1
    large = torch.empty((skipped + len(small), *small.shape[1:]), dtype=small.dtype, device=DEVICE)
    large[skipped:] = small
    outputs = []
    for cache, offset in ((small, 0), (large, skipped)):
        step.batch.block_table.add_(offset)
        kernels().write_cache(key, value, cache, step.batch)
        outputs.append(kernels().attend(query, cache, step.batch, Scoring(0.2))[:-2])
    assert torch.equal(*outputs)
