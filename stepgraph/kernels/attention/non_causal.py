"""Attention that is not causal: within an encoder's rows, and from a decoder to its source."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    attend_stretch,
    fold,
    nothing_seen,
    padded_head_size,
)
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_SCANNED = tl.constexpr(512)


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    tokens, heads, head_size = query.shape
    padded, output = padded_head_size(head_size), query.new_empty(query.shape)
    chosen = tiles.for_prefill(padded * query.element_size(), query.element_size())
    _attend_within[(triton.cdiv(tokens, chosen.queries), heads)](
        query, key, value, positions, owners, output, scale * LOG2_E, tokens,
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        HEADS=heads, HEAD=head_size, PADDED=padded, QUERIES=chosen.queries, KEYS=chosen.keys,
        num_warps=chosen.warps, num_stages=chosen.stages, **pdl_options(),
    )  # fmt: skip
    return output


def attend_to_source(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, length: int, scale: float
) -> Tensor:
    _, heads, head_size = query.shape
    padded, output = padded_head_size(head_size), query.new_empty(query.shape)
    chosen = tiles.for_unsplit_attention(heads, padded * query.element_size())
    _attend_to_source[(heads, len(rows))](
        query, cache, rows, block_table, output, scale * LOG2_E, length, *query.stride()[:2],
        block_table.stride(0),
        HEADS=heads, BLOCK_SIZE=cache.shape[3], HEAD=head_size, PADDED=padded, QUERIES=16,
        KEYS=chosen.keys, num_warps=chosen.warps, num_stages=chosen.stages, **pdl_options(),
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _attend_within(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, positions: tl.tensor,
    owners: tl.tensor, output: tl.tensor, scale: tl.tensor, tokens: tl.tensor,
    query_stride: tl.tensor, query_head_stride: tl.tensor, key_stride: tl.tensor,
    key_head_stride: tl.tensor, value_stride: tl.tensor, value_head_stride: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends for one head of a tile of tokens, one row after another.

    Rows share no product, so NaN in one cannot reach its neighbours.
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1)
    token, dim = (first + tl.arange(0, QUERIES)).to(tl.int64), tl.arange(0, PADDED)[None, :]
    last = tl.minimum(first + QUERIES, tokens)
    while first < last:
        owner = tl.load(owners + first)
        begin = first - tl.load(positions + first)
        end = _end_of_run(owners, owner, first, tokens)
        if owner >= 0:
            real = ((token >= first) & (token < end))[:, None] & (dim < HEAD)
            source = queries + token[:, None] * query_stride + head * query_head_stride + dim
            query = tl.load(source, real, 0.0)
            total, peak, weight = nothing_seen(QUERIES, PADDED)
            for start in range(begin, end, KEYS):
                other = start + tl.arange(0, KEYS)
                present, line = (other < end)[:, None] & (dim < HEAD), other.to(tl.int64)[:, None]
                key = tl.load(keys + line * key_stride + head * key_head_stride + dim, present, 0.0)
                value_line = values + line * value_stride + head * value_head_stride
                value = tl.load(value_line + dim, present, 0.0)
                score = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                score = tl.where((other < end)[None, :], score, float("-inf"))
                total, peak, weight = fold(score, value, total, peak, weight)
            result = output + (token[:, None] * HEADS + head) * HEAD + dim
            tl.store(result, total / weight[:, None], real)
        first = end


@triton.jit
def _end_of_run(
    owners: tl.tensor, owner: tl.tensor, start: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    end, found = start, start * 0 + _SCANNED
    while found == _SCANNED:
        token = end + tl.arange(0, _SCANNED)
        found = tl.sum((tl.load(owners + token, token < tokens, -2) == owner).to(tl.int32))
        end += found
    return end


@triton.jit
def _attend_to_source(
    queries: tl.tensor, cache: tl.tensor, rows: tl.tensor, block_table: tl.tensor,
    output: tl.tensor, scale: tl.tensor, length: tl.tensor, token_stride: tl.tensor,
    head_stride: tl.tensor, table_stride: tl.tensor,
    HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends for one head of one row, a tile of queries at a time."""
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    head, row = tl.program_id(0), rows + 4 * tl.program_id(1)
    table, head_cache = block_table + tl.load(row) * table_stride, cache + head * BLOCK_SIZE * HEAD
    first = tl.load(row + 1)
    end, dim = first + tl.load(row + 2), tl.arange(0, PADDED)[None, :]
    while first < end:
        token = (first + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
        real = (token < end) & (dim < HEAD)
        query = tl.load(queries + token * token_stride + head * head_stride + dim, real, 0.0)
        total, peak, weight = nothing_seen(QUERIES, PADDED)
        total, peak, weight = attend_stretch(
            query, tl.full((QUERIES,), 2**30, tl.int32), total, peak, weight, head_cache, table,
            0, length, scale, HEADS, BLOCK_SIZE, HEAD, 0, 0.0, KEYS, True,
        )  # fmt: skip
        tl.store(output + (token * HEADS + head) * HEAD + dim, total / weight[:, None], real)
        first += QUERIES
