import pytest
import torch

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.paged_reference import NO_ROPE, RopeParams, apply_qk_norm_and_rope
from stepgraph.kernels.batch import ScoreParams
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    STEPS,
    TOLERANCE,
    VERIFY_ROWS,
    kernels,
    normal,
    prepared_step,
    references,
)
from tests.marks import grid, slow


def run_attention(
    platform,
    rows,
    num_heads,
    num_kv_heads,
    head_dim,
    dtype,
    window=0,
    cap=0.0,
    block_size=16,
    rotation=None,
    cache_dtype=None,
    query_len=1,
):
    step = prepared_step(
        platform,
        rows,
        num_kv_heads,
        head_dim,
        cache_dtype or dtype,
        block_size,
        query_len=query_len,
    )
    if window:  # blocks before the window may have been freed
        for slot, _, num_new, seq_len in step.batch.rows.tolist():
            num_freed = max(0, seq_len - num_new + 1 - window) // block_size
            step.batch.caches[0][step.batch.block_table[slot, :num_freed]] = torch.nan
    merged = normal(len(step.tokens), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)
    is_token = step.batch.owners >= 0
    merged[~is_token] = torch.nan
    query, key, value = merged.split([num_heads, num_kv_heads, num_kv_heads], 1)
    (cache,) = step.batch.caches
    rest = cache, step.batch, ScoreParams(head_dim**-0.5, window, cap)
    if rotation and platform.store_and_attend:
        return platform.store_and_attend(query, key, value, rotation, *rest)[is_token], cache
    query, key = apply_qk_norm_and_rope(query, key, rotation or NO_ROPE, step.batch.positions)
    platform.write_cache(key, value, cache, step.batch)
    for _ in range(2):  # a second layer finds the work lists as the first did
        output = platform.attend(query, *rest)
    return output[is_token], cache


def assert_matches_reference(rows, num_heads, num_kv_heads, head_dim, dtype, **options):
    actual, expected = (
        run_attention(platform, rows, num_heads, num_kv_heads, head_dim, dtype, **options)
        for platform in (kernels(), references())
    )
    stored = TOLERANCE[dtype] if "rotation" in options else 0
    torch.testing.assert_close(
        actual[1].float(), expected[1].float(), rtol=stored, atol=stored, equal_nan=True
    )
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("kind", "dtype"), grid(STEPS, DTYPES, quick=[("decode", torch.float32)]), ids=str
)
def test_attention_matches_the_reference(kind, dtype):
    assert_matches_reference(STEPS[kind], 4, 2, 32, dtype)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim"),
    [(3, 1, 20), slow(2, 2, 80), slow(7, 1, 8), slow(1, 1, 256)],
)
def test_shapes_that_are_not_powers_of_two(num_heads, num_kv_heads, head_dim):
    assert_matches_reference(
        STEPS["mixed"], num_heads, num_kv_heads, head_dim, torch.float16, block_size=12
    )


@pytest.mark.parametrize("window", [slow(1), 20, slow(100)])
def test_sliding_window(window):
    assert_matches_reference([(700, 1, 0), *STEPS["mixed"]], 2, 1, 16, torch.float32, window=window)


@pytest.mark.parametrize("first", [slow("nothing"), slow("rope"), "norm and rope"])
@pytest.mark.parametrize(
    ("kind", "head_dim", "window"), [("decode", 128, 0), ("decode", 20, 30), ("mixed", 20, 0)]
)
def test_qk_norm_rope_and_cache_write_inside_attention(kind, head_dim, window, first):
    dtype, angles = DTYPES[-1], normal(800, head_dim // 2)
    table = torch.cat([angles.cos(), angles.sin()], 1) if "rope" in first else None
    norm_weights = 1 + normal(2, head_dim, dtype=dtype) / 9 if "norm" in first else (None, None)
    rotation = RopeParams(table, *norm_weights, 0.1)
    assert_matches_reference(STEPS[kind], 3, 1, head_dim, dtype, window=window, rotation=rotation)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window"),
    [slow(8, 2, 128, 0), (7, 1, 20, 0), slow(2, 2, 16, 70)],
)
def test_verify_step(num_heads, num_kv_heads, head_dim, window):
    dtype, angles = DTYPES[-1], normal(800, head_dim // 2)
    table, norm_weights = (
        torch.cat([angles.cos(), angles.sin()], 1),
        1 + normal(2, head_dim, dtype=dtype) / 9,
    )
    rotation = {} if window else {"rotation": RopeParams(table, *norm_weights, 0.1)}
    assert_matches_reference(
        VERIFY_ROWS,
        num_heads,
        num_kv_heads,
        head_dim,
        dtype,
        window=window,
        query_len=3,
        **rotation,
    )


@pytest.mark.parametrize("kind", ["decode", slow("mixed"), "verify"])
def test_a_table_by_token_as_mrope_has(kind):
    rotation = partial_rope(16, 8, DTYPES[-1])._replace(by_token=True)
    rows, query_len = (VERIFY_ROWS, 3) if kind == "verify" else (STEPS[kind], 1)
    assert_matches_reference(rows, 2, 1, 16, DTYPES[-1], rotation=rotation, query_len=query_len)


def partial_rope(head_dim, rotary_dim, dtype):
    """With zero-centered norms, as Qwen3.5 has."""
    angles = normal(800, rotary_dim // 2)
    table = torch.cat([angles.cos(), angles.sin()], 1)
    return RopeParams(table, *normal(2, head_dim, dtype=dtype) / 9, 0.1, "zero_centered_rms")


@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(20, 6), slow(20, 20), slow(256, 64)])
@pytest.mark.parametrize("kind", ["decode", "mixed", "verify"])
def test_partial_rope_and_zero_centered_norms(kind, head_dim, rotary_dim):
    rows, query_len = (VERIFY_ROWS, 3) if kind == "verify" else (STEPS[kind], 1)
    rotation = partial_rope(head_dim, rotary_dim, DTYPES[-1])
    assert_matches_reference(
        rows, 4, 1, head_dim, DTYPES[-1], rotation=rotation, query_len=query_len
    )


def test_the_reference_of_partial_rope_multiplies_complex_numbers():
    rotation = partial_rope(20, 6, torch.float32)
    heads, positions = normal(5, 2, 20), torch.arange(5, device=DEVICE) * 7
    actual = apply_qk_norm_and_rope(heads, heads, rotation, positions)
    turns = torch.complex(*rotation.table[positions, None].chunk(2, -1))
    for result, weight in zip(actual, (rotation.query_gain, rotation.key_gain), strict=True):
        x = heads / (heads.square().mean(2, keepdim=True) + 0.1).sqrt() * (1 + weight)
        turned = torch.complex(x[..., :3], x[..., 3:6]) * turns
        torch.testing.assert_close(result, torch.cat([turned.real, turned.imag, x[..., 6:]], 2))


@pytest.mark.parametrize("kind", ["decode", slow("mixed")])
def test_softcap(kind):
    assert_matches_reference(STEPS[kind], 2, 1, 16, torch.float32, cap=0.7, rotation=NO_ROPE)


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [*((x, 32) for x in DTYPES), (DTYPES[-1], 128)], ids=str
)
@pytest.mark.parametrize("kind", ["decode", slow("mixed")])
def test_a_float8_cache(kind, dtype, head_dim):
    options = {"rotation": NO_ROPE, "cache_dtype": torch.float8_e4m3fn}
    assert_matches_reference(STEPS[kind], 4, 2, head_dim, dtype, **options)


@pytest.mark.parametrize(("head_dim", "window", "cap"), [(128, 0, 0.0), (96, 70, 2.0)])
def test_drafts_in_a_float8_cache(head_dim, window, cap):
    options = {"rotation": NO_ROPE, "cache_dtype": torch.float8_e4m3fn, "query_len": 3}
    assert_matches_reference(
        VERIFY_ROWS, 8, 2, head_dim, DTYPES[-1], window=window, cap=cap, **options
    )


@pytest.mark.parametrize(("block_n", "num_warps"), [(32, 1), (128, 4)])
def test_decode_tiles_for_a_float8_cache(monkeypatch, block_n, num_warps):
    monkeypatch.setattr(tiles, "for_decode", lambda *_: tiles.DecodeTiles(block_n, num_warps, 5))
    options = {"rotation": NO_ROPE, "cache_dtype": torch.float8_e4m3fn, "block_size": 12}
    assert_matches_reference(STEPS["decode"], 4, 1, 128, DTYPES[-1], window=200, **options)


@pytest.mark.slow
def test_more_prefill_items_than_programs():
    assert_matches_reference([(40, 300, 0), *[(3, 2, 0)] * 30], 2, 1, 16, torch.float16)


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
        outputs.append(kernels().attend(query, cache, step.batch, ScoreParams(0.2))[:-2])
    assert torch.equal(*outputs)


@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize(
    ("num_rows", "head_dim"), [(1, 128), slow(1, 64), slow(32, 128), (1000, 128)]
)
def test_the_decode_tiles_of_other_batch_sizes(monkeypatch, num_rows, head_dim, window):
    """One row preloads its first keys, more merge their own splits, and 1,000 have a warp each."""
    rule = tiles.for_decode
    monkeypatch.setattr(tiles, "for_decode", lambda _, *rest: rule(num_rows, *rest))
    monkeypatch.setattr(tiles, "needs_merge_kernel", lambda *_: num_rows == 1)
    rotation = RopeParams(normal(701, head_dim).clamp(-1, 1), None, None, 0.0)
    arguments = (STEPS["decode"], 4, 2, head_dim, torch.float16, window)
    actual, _ = run_attention(kernels(), *arguments, rotation=rotation)
    expected, _ = run_attention(references(), *arguments, rotation=rotation)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[torch.float16], rtol=0)
