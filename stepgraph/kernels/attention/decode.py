"""Split-KV attention for rows of one token."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    as_cached,
    attend_stretch,
    capped,
    nothing_seen,
    padded_head_size,
)
from stepgraph.kernels.attention.paged_reference import Rotation
from stepgraph.kernels.attention.rope import load_heads, turn_at, turned
from stepgraph.kernels.attention.split_kv import (
    finish_stretch,
    programs_for_lines,
    room_for_partials,
)
from stepgraph.kernels.batch import Batch, Scoring
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch

_AHEAD = tl.constexpr(128)
"""Tokens of each stretch that are fetched early. More would push each other out of the L2 cache."""


def attend_decodes(
    query: Tensor, key: Tensor | None, value: Tensor | None, rotation: Rotation, cache: Tensor,
    batch: Batch, scoring: Scoring,
) -> Tensor:  # fmt: skip
    """With `key` and `value`, it also stores each row's own token, which the cache still lacks."""
    _, heads, head_size = query.shape
    _, _, kv_heads, block_size, _ = cache.shape
    padded, group = padded_head_size(head_size), triton.next_power_of_2(heads // kv_heads)
    partials, output = room_for_partials(batch, heads, padded), query.new_empty(query.shape)
    chosen = tiles.for_decode(len(batch.rows), heads, padded * query.element_size())
    strides = [(query if x is None else x).stride()[:2] for x in (query, key, value)]
    _attend_decodes[(kv_heads, programs_for_lines(batch, kv_heads))](
        query, key, value, *rotation, cache, batch.block_table, batch.decode_work, partials, output,
        scoring.scale * LOG2_E, *strides[0], *strides[1], *strides[2], batch.block_table.stride(0),
        batch.decode_work.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, BLOCK_SIZE=block_size, HEAD=head_size, PADDED=padded,
        WINDOW=scoring.window, CAP=scoring.cap * LOG2_E, GROUP=group, QUERIES=max(16, group),
        MERGED=max(1, 512 * chosen.warps // (group * padded)), KEYS=chosen.keys,
        THREADS=32 * chosen.warps, num_warps=chosen.warps, num_stages=chosen.stages,
        **pdl_options(),
    )  # fmt: skip
    return output


@triton.jit
def _attend_decodes(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, angles: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor, cache: tl.tensor,
    block_table: tl.tensor, work: tl.tensor, partials: tl.tensor, output: tl.tensor,
    scale: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    key_stride: tl.tensor, key_head_stride: tl.tensor, value_stride: tl.tensor,
    value_head_stride: tl.tensor, table_stride: tl.tensor, work_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, GROUP: tl.constexpr,
    QUERIES: tl.constexpr, MERGED: tl.constexpr, KEYS: tl.constexpr, THREADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one stretch of one KV head's context, for all the heads that share it.

    If the context has several stretches, the program that finishes last merges them.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD
    ROTATES: tl.constexpr = angles is not None
    NORMS: tl.constexpr = key_gain is not None
    kv_head = tl.program_id(0)
    member = tl.arange(0, QUERIES)
    dim = tl.broadcast_to(tl.arange(0, PADDED)[None, :], (QUERIES, PADDED))
    head, head_cache = kv_head * SHARING + member, cache + kv_head * BLOCK_SIZE * HEAD
    real = (member < SHARING)[:, None]
    index, count = tl.program_id(1), tl.load(work)
    more = index < count
    while more:
        line = work + (1 + index) * work_stride
        token, table = tl.load(line).to(tl.int64), block_table + tl.load(line + 1) * table_stride
        begin, end, context = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
        split, splits, first_partial = tl.load(line + 5), tl.load(line + 6), tl.load(line + 7)
        if WINDOW:
            begin = tl.maximum(begin, context - WINDOW)
        prefetch_pages(head_cache, table, begin, end, PLANE, BLOCK_SIZE, HEAD, THREADS, USE_PDL)
        query_turn = turn_at(angles, context - 1, query_gain, dim, HEAD)
        key_turn = turn_at(angles, context - 1, key_gain, dim, HEAD)
        last_block = tl.load(table + (context - 1) // BLOCK_SIZE).to(tl.int64)
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        starts = queries + token * query_stride + head[:, None] * query_head_stride
        raw_query = load_heads(starts, real & (dim < HEAD), dim, HEAD, ROTATES)
        if keys is not None:
            # The last stretch starts out from the row's own token, without a trip to the cache.
            owns = real & (dim < tl.where(end == context, HEAD, 0))
            value = tl.load(
                values + token * value_stride + kv_head * value_head_stride + dim, owns, 0.0
            )
            key_start = keys + token * key_stride + kv_head * key_head_stride
            raw_key = load_heads(key_start, owns, dim, HEAD, ROTATES)
            key = turned(raw_key, key_turn, eps, HEAD, ROTATES, NORMS)
        query = turned(raw_query, query_turn, eps, HEAD, ROTATES, NORMS)
        total, peak, weight = nothing_seen(QUERIES, PADDED)
        if keys is not None:
            cell = head_cache + last_block * (2 * PLANE) + (context - 1) % BLOCK_SIZE * HEAD + dim
            tl.store(cell, as_cached(key, cache), owns & (member == 0)[:, None])
            tl.store(cell + PLANE, as_cached(value, cache), owns & (member == 0)[:, None])
            # Rounded apart: float8 that is both stored and moved between threads is miscompiled.
            key, value = as_cached(key, cache), as_cached(value.to(tl.float32), cache)
            score = capped(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale, CAP)
            total += value.to(tl.float32)
            peak = tl.where(end == context, score, peak)
            weight += tl.where(end == context, 1.0, 0.0)
            end = tl.minimum(end, context - 1)
        total, peak, weight = attend_stretch(
            query, tl.full((QUERIES,), 2**30, tl.int32), total, peak, weight, head_cache, table,
            begin, end, scale, KV_HEADS, BLOCK_SIZE, HEAD, 0, CAP, KEYS, True,
        )  # fmt: skip

        finish_stretch(
            total, peak, weight, output + token * HEADS * HEAD, partials, line, work_stride, split,
            splits, first_partial, kv_head, HEADS, SHARING, GROUP, HEAD, MERGED, 1,
        )  # fmt: skip
        # A decode step has a program for each line, and without a loop it needs fewer registers.
        index += tl.num_programs(1)
        more = index < (count if keys is None else -(2**31))
    if tl.program_id(1) == 0:  # even if the step has no decode row
        pdl_wait(USE_PDL)


@triton.jit
def prefetch_pages(
    head_cache: tl.tensor, table: tl.tensor, begin: tl.tensor, end: tl.tensor, PLANE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr, THREADS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread asks for one block's keys, or its values."""
    end, thread = tl.minimum(end, begin + _AHEAD), tl.arange(0, THREADS)
    column = begin // BLOCK_SIZE + thread // 2
    wanted = column * BLOCK_SIZE < end
    plane = tl.load(table + column, wanted, 0).to(tl.int64) * 2 + thread % 2
    count = tl.where(wanted, min(BLOCK_SIZE, _AHEAD) * HEAD, 0)
    prefetch(head_cache + plane * PLANE, count, USE_PDL)
