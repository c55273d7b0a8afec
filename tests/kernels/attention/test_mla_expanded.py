"""Long prefill rows attend over expanded keys and values. The reference never expands them."""

import pytest
import torch

from stepgraph.kernels.attention import mla_expansion
from tests.kernels.attention.test_mla import assert_matches_reference
from tests.kernels.steps import DTYPES, prepared_step, references
from tests.marks import grid

# (num_heads, nope_dim, rope_dim, latent_dim, v_head_dim)
SMALL = (2, 20, 6, 72, 10)
V2_LITE = (16, 128, 64, 512, 128)

MIXED = [(200, 1, 0), (70, 140, 0), (30, 20, 0), (0, 33, 40), (3, 1, 0)]
"""Decode rows, and a short row between a long prefix hit and a long first chunk."""


@pytest.fixture(autouse=True)
def poisoned_temporaries(monkeypatch):
    """Scratch memory starts as NaN, and a plan as nonsense, as they may on a GPU."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *arguments, **options):
        tensor = new_empty(self, *arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 77)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def shrink(monkeypatch):
    """Expand rows from 32 tokens on, in a small scratch buffer: the interpreter is slow."""

    def set_limits(scratch_tokens, dtype, sizes=SMALL, tokens_per_pass=16):
        num_heads, nope_dim, _, _, v_head_dim = sizes
        num_bytes = scratch_tokens * num_heads * (nope_dim + v_head_dim) * dtype.itemsize
        monkeypatch.setattr(mla_expansion, "MAX_SCRATCH_BYTES", num_bytes)
        monkeypatch.setattr(mla_expansion, "TOKENS_PER_PASS", tokens_per_pass)
        monkeypatch.setattr(mla_expansion, "MIN_QUERY_LEN", 32)

    return set_limits


def plan_for(rows, dtype=torch.float16, sizes=SMALL, query_len=1):
    """The plan, and each row's first packed token."""
    num_heads, nope_dim, _, _, v_head_dim = sizes
    batch = prepared_step(references(), rows, 1, 1, dtype, 12, 1, query_len).batch
    (cache,) = batch.caches
    expansion = cache.new_zeros((num_heads * (nope_dim + v_head_dim), 1))
    plan = mla_expansion.plan_expansion(expansion, cache, batch)
    if plan is None:
        return None, None
    return plan, plan.context_starts[batch.rows[: len(rows), 0].long()].tolist()


@pytest.mark.parametrize(
    ("scratch_tokens", "dtype"), grid([1024, 128], DTYPES, quick=[(1024, torch.float16)]), ids=str
)
def test_a_mixed_step(shrink, scratch_tokens, dtype):
    shrink(scratch_tokens, dtype)
    assert plan_for(MIXED, dtype)[1] == [-1, 0, -1, 256, -1]
    assert_matches_reference(MIXED, dtype, *SMALL)


@pytest.mark.parametrize(
    ("scratch_tokens", "dtype"), grid([128, 256], DTYPES, quick=[(128, torch.float32)]), ids=str
)
def test_rows_that_cross_passes(shrink, scratch_tokens, dtype):
    """Passes end within a cached prefix, within a tile of queries, and between two rows."""
    rows = [(230, 60, 0), (5, 1, 0), (0, 40, 0)]
    shrink(scratch_tokens, dtype)
    plan, starts = plan_for(rows, dtype)
    assert (plan.scratch_tokens, starts) == (scratch_tokens, [0, -1, 384])
    assert_matches_reference(rows, dtype, *SMALL)


@pytest.mark.slow
def test_rows_that_do_not_fit_stay_absorbed(shrink):
    """The first is longer than all the passes, and the last finds them full."""
    rows = [(230, 32, 0), (100, 32, 0), (0, 32, 0)]
    shrink(128, DTYPES[-1], tokens_per_pass=48)
    plan, starts = plan_for(rows, DTYPES[-1])
    assert (plan.num_passes, starts) == (2, [-1, 0, -1])
    assert_matches_reference(rows, DTYPES[-1], *SMALL)


def test_a_step_of_short_rows_has_only_empty_passes(shrink):
    rows = [(40, 31, 0), (0, 7, 0)]
    shrink(128, DTYPES[-1])
    assert plan_for(rows)[1] == [-1, -1]
    assert_matches_reference(rows, DTYPES[-1], *SMALL)


def test_a_short_row_is_expanded_if_it_is_mostly_new(shrink):
    rows = [(9, 9, 0), (10, 9, 0), (0, 8, 0), (100, 31, 0)]
    shrink(256, DTYPES[-1])
    assert plan_for(rows)[1] == [0, -1, 128, -1]
    assert_matches_reference(rows, DTYPES[-1], *SMALL)


@pytest.mark.slow
def test_more_rows_than_a_program_reads_at_once():
    rows = [(0, 256, 0), *[(1, 1, 0)] * 256, (7, 256, 0)]
    assert plan_for(rows)[1] == [0, *[-1] * 256, 256]
    assert_matches_reference(rows, DTYPES[-1], *SMALL)


def test_small_steps_and_verify_steps_have_no_plan():
    assert plan_for([(0, 500, 0)])[0] is None
    assert plan_for([(1, 32, 0)] * 16, query_len=32)[0] is None


def test_the_scratch_is_no_larger_than_the_step_could_need():
    plan, _ = plan_for([(0, 600, 0)], sizes=V2_LITE)
    assert plan.scratch_tokens == 3 * 640  # the row, and two of padding


def test_the_scratch_is_bounded():
    plan, starts = plan_for([(40_000, 2048, 0)], sizes=V2_LITE)
    assert (plan.scratch_tokens, plan.num_passes, starts) == (32_768, 2, [0])


@pytest.mark.gpu  # the interpreter rounds to float8 wrongly
@pytest.mark.parametrize("sizes", [(2, 16, 16, 32, 16), V2_LITE], ids=str)
def test_a_float8_cache(shrink, sizes):
    shrink(128, DTYPES[-1], sizes)
    assert_matches_reference(MIXED, DTYPES[-1], *sizes, cache_dtype=torch.float8_e4m3fn)


@pytest.mark.gpu
@pytest.mark.parametrize("scratch_tokens", [32_768, 1024])
def test_published_sizes_match_the_reference(shrink, scratch_tokens):
    rows = [(700, 1, 0), (2100, 700, 0), (40, 20, 0), (0, 1500, 9)]
    shrink(scratch_tokens, torch.bfloat16, V2_LITE)
    assert plan_for(rows, torch.bfloat16, V2_LITE)[1] == [-1, 0, -1, 2816]
    assert_matches_reference(rows, torch.bfloat16, *V2_LITE)
