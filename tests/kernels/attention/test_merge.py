"""The kernel that merges KV splits, with as many splits as an engine's steps have."""

import dataclasses

import pytest
import torch

from stepgraph.kernels.attention import paged, paged_reference
from stepgraph.kernels.attention.merge import merge_partials
from stepgraph.kernels.attention.paged_reference import NO_ROPE
from stepgraph.kernels.batch import Row, ScoreParams, target_num_splits
from stepgraph.kernels.step.inputs_reference import write_decode_work
from tests.kernels.steps import TOLERANCE, normal, prepared_step, references

DTYPE = torch.float16
HEAD_DIM = 64


def engine_sized_batch(seq_lens, query_len):
    """One KV head, and no padding row. Returns the batch and its number of work items."""
    rows = [(seq_len, query_len, 0) for seq_len in seq_lens]
    batch = prepared_step(references(), rows, 1, HEAD_DIM, DTYPE, query_len=query_len).batch
    num_tokens = len(rows) * query_len
    work_shape = (1 + len(rows) + target_num_splits(1), batch.decode_work.shape[1])
    batch = dataclasses.replace(
        batch,
        positions=batch.positions[:num_tokens],
        owners=batch.owners[:num_tokens],
        rows=batch.rows[: len(rows)],
        decode_work=batch.decode_work.new_zeros(work_shape),
    )
    write_decode_work(batch, {index: Row(*row) for index, row in enumerate(batch.rows.tolist())})
    return batch, int(batch.decode_work[0, 0])


def assert_matches_reference(batch, window):
    query, key, value = normal(len(batch.positions), 4, HEAD_DIM, dtype=DTYPE).split([2, 1, 1], 1)
    sinks = normal(2, seed=1, dtype=DTYPE) + 4
    scoring = ScoreParams(0.5, window)  # so large that a few keys decide each output
    (cache,) = batch.caches
    actual = paged.store_and_attend(query, key, value, NO_ROPE, cache, batch, scoring, sinks=sinks)
    expected = paged_reference.attend_with_sinks(query.float(), cache, batch, scoring, sinks)
    torch.testing.assert_close(actual.float(), expected, rtol=1e-3, atol=TOLERANCE[DTYPE])


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 128])
@pytest.mark.parametrize("query_len", [1, 3])
def test_more_splits_than_are_read_at_once(query_len, window):
    """Two rows with heads of 64 also preload their keys. A window leaves most splits empty."""
    batch, num_items = engine_sized_batch([1100, 128], query_len)
    assert num_items == 18 + 3
    assert_matches_reference(batch, window)


@pytest.mark.slow
def test_more_work_items_than_are_searched_at_once():
    batch, num_items = engine_sized_batch([16383, 9, 200], query_len=1)
    assert num_items == 256 + 1 + 4
    assert_matches_reference(batch, window=0)


@pytest.mark.parametrize("query_len", [1, 3])
def test_a_step_of_only_padding_writes_nothing(query_len):
    """The work list still holds an earlier step's items."""
    batch, _ = engine_sized_batch([200], query_len)
    batch.decode_work[0, 0] = 0
    partials = normal(8, 2 * query_len, HEAD_DIM + 4)
    output = normal(query_len, 2, HEAD_DIM, dtype=DTYPE)
    before = output.clone()
    merge_partials(partials, batch, (2, 1, HEAD_DIM), output, None, None)
    assert torch.equal(output, before)
