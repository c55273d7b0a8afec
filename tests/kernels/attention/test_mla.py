import pytest
import torch

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.mla_absorbed import absorbed_attention
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.paged_reference import write_entries
from stepgraph.kernels.batch import ScoreParams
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
from tests.marks import grid


def run_mla(
    platform,
    rows,
    dtype,
    num_heads,
    nope_dim,
    rope_dim,
    latent_dim,
    v_head_dim,
    interleaved,
    cache_dtype,
):
    query_len = 3 if rows is VERIFY_ROWS else 1
    step = prepared_step(
        platform, rows, 1, latent_dim + rope_dim, cache_dtype or dtype, 12, 1, query_len
    )
    sizes, is_token = (
        [num_heads * (nope_dim + rope_dim), latent_dim + rope_dim],
        step.batch.owners >= 0,
    )
    merged = normal(len(step.tokens), sum(sizes), dtype=dtype)
    merged[~is_token] = torch.nan
    query, compressed = merged.split(sizes, 1)
    angles = normal(max(800, *map(sum, rows)), rope_dim // 2)
    expansion = (
        normal(num_heads * (nope_dim + v_head_dim), latent_dim, dtype=dtype) * latent_dim**-0.5
    )
    table = torch.cat([angles.cos(), angles.sin()], 1)
    latent = MLAParams(1 + normal(latent_dim, dtype=dtype) / 9, 0.1, table, interleaved, expansion)
    rest = latent, *step.batch.caches, step.batch, (nope_dim + rope_dim) ** -0.5
    output = platform.attend_latents(query.unflatten(1, (num_heads, -1)), compressed, *rest)
    return output[is_token], step.batch.caches[0].float()


def assert_matches_reference(rows, dtype, *sizes, interleaved=True, cache_dtype=None):
    actual, expected = (
        run_mla(x, rows, dtype, *sizes, interleaved, cache_dtype) for x in (kernels(), references())
    )
    tolerance = 0.13 if cache_dtype else TOLERANCE[dtype]  # a rounding may go either way
    torch.testing.assert_close(
        actual[1], expected[1], rtol=tolerance, atol=tolerance, equal_nan=True
    )
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "dtype"), grid(["decode", "mixed"], DTYPES, quick=[("mixed", torch.float16)]), ids=str
)
def test_mla_matches_the_reference(kind, dtype):
    assert_matches_reference(STEPS[kind], dtype, 3, 20, 6, 24, 10, interleaved=kind == "mixed")


def test_verify_step():
    assert_matches_reference(VERIFY_ROWS, DTYPES[-1], 7, 20, 6, 24, 10)


@pytest.mark.slow
def test_several_query_tiles_and_merging_several_heads_at_once():
    assert_matches_reference(
        [(300, 1, 0), *[(2, 1, 0)] * 32, (5, 4, 0)], torch.float16, 20, 16, 8, 32, 16
    )


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [1, 200, 1000])
def test_the_tiles_of_the_projections_and_the_merge(monkeypatch, num_rows):
    """A latent of 160 takes several tiles of each, and the last is not full."""
    for name in ("for_mla_projection", "for_mla_merge"):
        rule = getattr(tiles, name)
        monkeypatch.setattr(tiles, name, lambda _, *rest, rule=rule: rule(num_rows, *rest))
    assert_matches_reference([(200, 1, 0), (3, 1, 0)], torch.float16, 8, 20, 6, 160, 10)


@pytest.mark.gpu  # the interpreter rounds to float8 wrongly
@pytest.mark.parametrize("sizes", [(2, 16, 16, 32, 16), (16, 128, 64, 512, 128)], ids=str)
def test_a_float8_cache(sizes):
    assert_matches_reference(STEPS["mixed"], DTYPES[-1], *sizes, cache_dtype=torch.float8_e4m3fn)


@pytest.mark.gpu
@pytest.mark.parametrize(("num_heads", "kind"), [(16, "decode"), (16, "mixed"), (128, "mixed")])
def test_published_sizes_match_the_reference(num_heads, kind):
    assert_matches_reference(STEPS[kind], torch.bfloat16, num_heads, 128, 64, 512, 128)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_heads", "query_len", "latent_dim", "dtype"),
    [
        (16, 1, 512, torch.bfloat16),
        (20, 1, 512, torch.float16),
        (128, 1, 512, torch.bfloat16),
        (16, 3, 512, torch.bfloat16),
        (5, 3, 256, torch.bfloat16),
    ],
    ids=str,
)
def test_decode_over_long_splits(num_heads, query_len, latent_dim, dtype):
    """Hopper has a kernel of its own for these sizes. Blocks of 12 tokens straddle its tiles."""
    lengths = [3000, 1343, 640, 127, 63, 1, *range(200, 500, 9)]
    rows = [(cached, 1 + index % query_len, 0) for index, cached in enumerate(lengths)]
    entry_dim = latent_dim + 64
    batch = prepared_step(kernels(), rows, 1, entry_dim, dtype, 12, 1, query_len).batch
    (cache,) = batch.caches
    is_token = batch.owners >= 0
    write_entries(normal(len(is_token), 1, 1, entry_dim, seed=1, dtype=dtype), cache, batch)
    query = normal(len(is_token), num_heads, entry_dim, seed=2, dtype=dtype)
    query[~is_token] = torch.nan
    expected = references().attend(query.float(), cache, batch, ScoreParams(0.1))
    expected = expected[is_token, :, :latent_dim]

    first, *others = (
        absorbed_attention(query, latent_dim, cache, batch, 0.1)[is_token] for _ in range(20)
    )
    assert ((first - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.015
    assert all(torch.equal(x, first) for x in others)  # a race would show as a result that varies
