"""Split-KV attention for rows of a token and its drafts, which share one read of the context."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention.decode import prefetch_pages
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    as_cached,
    attend_stretch,
    nothing_seen,
    padded_head_size,
)
from stepgraph.kernels.attention.paged_reference import Rotation
from stepgraph.kernels.attention.rope import load_heads, turn_at, turned
from stepgraph.kernels.attention.split_kv import finish_stretch, room_for_partials
from stepgraph.kernels.batch import Batch, Scoring
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def attend_spans(
    query: Tensor, key: Tensor | None, value: Tensor | None, rotation: Rotation, cache: Tensor,
    batch: Batch, scoring: Scoring,
) -> Tensor:  # fmt: skip
    """With `key` and `value`, it first stores each row's own tokens."""
    (_, heads, head_size), width = query.shape, batch.width
    _, _, kv_heads, block_size, _ = cache.shape
    padded, group = padded_head_size(head_size), triton.next_power_of_2(width * heads // kv_heads)
    partials, output = room_for_partials(batch, width * heads, padded), query.new_empty(query.shape)
    chosen = tiles.for_spans(len(batch.rows), heads, group, padded * query.element_size())
    strides = [(query if x is None else x).stride()[:2] for x in (query, key, value)]
    _attend_spans[(kv_heads, len(batch.decode_work) - 1)](
        query, key, value, *rotation, cache, batch.block_table, batch.decode_work, batch.positions,
        partials, output, scoring.scale * LOG2_E, *strides[0], *strides[1], *strides[2],
        batch.block_table.stride(0), batch.decode_work.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, BLOCK_SIZE=block_size, HEAD=head_size, PADDED=padded,
        WINDOW=scoring.window, CAP=scoring.cap * LOG2_E, WIDTH=width,
        PLACES=triton.next_power_of_2(width), GROUP=group, QUERIES=max(16, group),
        MERGED=min(16, max(1, 2048 * chosen.warps // (group * padded))), KEYS=chosen.keys,
        THREADS=32 * chosen.warps, num_warps=chosen.warps, num_stages=chosen.stages,
        **pdl_options(),
    )  # fmt: skip
    return output


@triton.jit
def _attend_spans(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, angles: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor, cache: tl.tensor,
    block_table: tl.tensor, work: tl.tensor, positions: tl.tensor, partials: tl.tensor,
    output: tl.tensor, scale: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    key_stride: tl.tensor, key_head_stride: tl.tensor, value_stride: tl.tensor,
    value_head_stride: tl.tensor, table_stride: tl.tensor, work_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, WIDTH: tl.constexpr,
    PLACES: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr, MERGED: tl.constexpr,
    KEYS: tl.constexpr, THREADS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one stretch of one KV head's context, for all of a row's tokens.

    Only the last stretch holds the row's own tokens, so its program stores them and reads on.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD
    ROTATES: tl.constexpr = angles is not None
    NORMS: tl.constexpr = key_gain is not None
    kv_head, line = tl.program_id(0), work + (1 + tl.program_id(1)) * work_stride
    if tl.program_id(1) < tl.load(work):
        token, table = tl.load(line).to(tl.int64), block_table + tl.load(line + 1) * table_stride
        begin, end, context = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
        split, splits, first_partial = tl.load(line + 5), tl.load(line + 6), tl.load(line + 7)
        if WINDOW:
            begin = tl.maximum(begin, context - WINDOW)
        head_cache = cache + kv_head * BLOCK_SIZE * HEAD
        prefetch_pages(head_cache, table, begin, end, PLANE, BLOCK_SIZE, HEAD, THREADS, USE_PDL)

        member, place = tl.arange(0, QUERIES), tl.arange(0, PLACES)[:, None]
        offset, head = member // SHARING, kv_head * SHARING + member % SHARING
        dim = tl.broadcast_to(tl.arange(0, PADDED)[None, :], (QUERIES, PADDED))
        own_dim = tl.broadcast_to(tl.arange(0, PADDED)[None, :], (PLACES, PADDED))
        position = tl.load(positions + token + offset, offset < WIDTH, 0)
        query_turn = turn_at(angles, position[:, None], query_gain, dim, HEAD)
        owns = context - 1 + place < end
        own_position = tl.where(owns, context - 1 + place, 0)
        key_turn = turn_at(angles, own_position, key_gain, own_dim, HEAD)
        block = tl.load(table + own_position // BLOCK_SIZE, owns, 0).to(tl.int64)
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        starts = queries + ((token + offset) * query_stride + head * query_head_stride)[:, None]
        raw_query = load_heads(starts, (offset < WIDTH)[:, None] & (dim < HEAD), dim, HEAD, ROTATES)
        if keys is not None:
            stored = owns & (own_dim < HEAD)
            value_starts = values + (token + place) * value_stride + kv_head * value_head_stride
            value = tl.load(value_starts + own_dim, stored, 0.0)
            key_starts = keys + (token + place) * key_stride + kv_head * key_head_stride
            raw_key = load_heads(key_starts, stored, own_dim, HEAD, ROTATES)
            key = turned(raw_key, key_turn, eps, HEAD, ROTATES, NORMS)
            cell = head_cache + block * (2 * PLANE) + own_position % BLOCK_SIZE * HEAD + own_dim
            tl.store(cell, as_cached(key, cache), stored)
            tl.store(cell + PLANE, as_cached(value, cache), stored)
            tl.debug_barrier()
        query = turned(raw_query, query_turn, eps, HEAD, ROTATES, NORMS)
        total, peak, weight = nothing_seen(QUERIES, PADDED)
        total, peak, weight = attend_stretch(
            query, tl.maximum(position, context - 1), total, peak, weight, head_cache, table, begin,
            end, scale, KV_HEADS, BLOCK_SIZE, HEAD, WINDOW, CAP, KEYS, True,
        )  # fmt: skip
        finish_stretch(
            total, peak, weight, output + token * HEADS * HEAD, partials, line, work_stride, split,
            splits, first_partial, kv_head, HEADS, SHARING, GROUP, HEAD, MERGED, WIDTH,
        )  # fmt: skip
    if tl.program_id(1) == 0:  # even if the step is all padding
        pdl_wait(USE_PDL)
