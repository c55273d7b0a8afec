import pytest
import torch

from stepgraph.kernels.attention.mla_reference import Latent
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
from tests.marks import grid


def attended(platform, rows, dtype, heads, plain, rotated, rank, values, interleaved, cache_dtype):
    width = 3 if rows is SPANS else 1
    step = prepared_step(platform, rows, 1, rank + rotated, cache_dtype or dtype, 12, 1, width)
    sizes, real = [heads * (plain + rotated), rank + rotated], step.batch.owners >= 0
    merged = normal(len(step.tokens), sum(sizes), dtype=dtype)
    merged[~real] = torch.nan
    (query, compressed), angles = merged.split(sizes, 1), normal(800, rotated // 2)
    expansion = normal(heads * (plain + values), rank, dtype=dtype) * rank**-0.5
    table = torch.cat([angles.cos(), angles.sin()], 1)
    latent = Latent(1 + normal(rank, dtype=dtype) / 9, 0.1, table, interleaved, expansion)
    rest = latent, *step.batch.caches, step.batch, (plain + rotated) ** -0.5
    output = platform.attend_latents(query.unflatten(1, (heads, -1)), compressed, *rest)
    return output[real], step.batch.caches[0].float()


def assert_matches_twin(rows, dtype, *sizes, interleaved=True, cache_dtype=None):
    ours, twin = (
        attended(x, rows, dtype, *sizes, interleaved, cache_dtype)
        for x in (kernels(), references())
    )
    tolerance = 0.13 if cache_dtype else TOLERANCE[dtype]  # a rounding may go either way
    torch.testing.assert_close(ours[1], twin[1], rtol=tolerance, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(ours[0], twin[0], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "dtype"), grid(["decode", "mixed"], DTYPES, quick=[("mixed", torch.float16)]), ids=str
)
def test_latent_attention_matches_the_twin(kind, dtype):
    assert_matches_twin(STEPS[kind], dtype, 3, 20, 6, 24, 10, interleaved=kind == "mixed")


def test_rows_with_drafts():
    assert_matches_twin(SPANS, DTYPES[-1], 7, 20, 6, 24, 10)


@pytest.mark.slow
def test_more_heads_than_a_team_and_more_rows_than_merge_alone():
    assert_matches_twin(
        [(300, 1, 0), *[(2, 1, 0)] * 32, (5, 4, 0)], torch.float16, 20, 16, 8, 32, 16
    )


@pytest.mark.gpu  # the interpreter rounds to float8 wrongly
@pytest.mark.parametrize("sizes", [(2, 16, 16, 32, 16), (16, 128, 64, 512, 128)], ids=str)
def test_a_float8_cache(sizes):
    assert_matches_twin(STEPS["mixed"], DTYPES[-1], *sizes, cache_dtype=torch.float8_e4m3fn)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kind"), [(16, "decode"), (16, "mixed"), (128, "mixed")])
def test_published_sizes_match_the_twin(heads, kind):
    assert_matches_twin(STEPS[kind], torch.bfloat16, heads, 128, 64, 512, 128)
