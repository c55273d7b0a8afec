"""Split-KV attention for rows of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.triton.paged import LOG2_E, attend_stretch, nothing_seen, padded_head_size

_MIXED_STEP_PROGRAMS = 1024
"""A mixed step may hold no decode row, and every idle program costs a little time."""


def attend_decodes(
    query: Tensor, cache: Tensor, batch: Batch, scale: float, window: int, output: Tensor
) -> None:
    _, heads, head_size = query.shape
    _, _, kv_heads, block_size, _ = cache.shape
    padded, group = padded_head_size(head_size), triton.next_power_of_2(heads // kv_heads)
    lines = len(batch.decode_work) - 1
    most_partials = 2 * (lines - len(batch.rows))
    partials = query.new_empty((most_partials, heads, padded + 4), dtype=torch.float32)
    if len(batch.prefill_work) > 1:
        lines = min(lines, triton.cdiv(_MIXED_STEP_PROGRAMS, kv_heads))
    _attend_decodes[(kv_heads, lines)](
        query, cache, batch.block_table, batch.decode_work, partials, output, scale * LOG2_E,
        query.stride(0), query.stride(1), batch.block_table.stride(0), batch.decode_work.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, BLOCK_SIZE=block_size, HEAD=head_size, PADDED=padded,
        WINDOW=window, GROUP=group, QUERIES=max(16, group),
        MERGED=max(1, 2048 // (group * padded)),
        KEYS=max(16, min(64, 16384 // (padded * query.element_size()))),
        num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit
def _attend_decodes(
    queries: tl.tensor, cache: tl.tensor, block_table: tl.tensor, work: tl.tensor,
    partials: tl.tensor, output: tl.tensor, scale: tl.tensor, token_stride: tl.tensor,
    head_stride: tl.tensor, table_stride: tl.tensor, work_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, WINDOW: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr,
    MERGED: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one stretch of one KV head's context, for all the heads that share it.

    If the context has several stretches, the program that finishes last merges them.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    member, dim = tl.arange(0, QUERIES), tl.arange(0, PADDED)
    head = kv_head * SHARING + member
    real = (member < SHARING)[:, None] & (dim < HEAD)[None, :]
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        line = work + (1 + index) * work_stride
        token, slot = tl.load(line).to(tl.int64), tl.load(line + 1)
        begin, end, context = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
        split, splits, first_partial = tl.load(line + 5), tl.load(line + 6), tl.load(line + 7)
        if WINDOW:
            begin = tl.maximum(begin, context - WINDOW)

        source = queries + token * token_stride + head[:, None] * head_stride + dim[None, :]
        total, peak, weight = nothing_seen(QUERIES, PADDED)
        total, peak, weight = attend_stretch(
            tl.load(source, real, 0.0), tl.full((QUERIES,), 0, tl.int32) + context - 1,
            total, peak, weight, cache + kv_head * BLOCK_SIZE * HEAD,
            block_table + slot * table_stride, begin, end, scale,
            KV_HEADS, BLOCK_SIZE, HEAD, 0, KEYS, True,
        )  # fmt: skip

        result = output + token * HEADS * HEAD
        if splits == 1:
            tl.store(result + head[:, None] * HEAD + dim[None, :], total / weight[:, None], real)
        else:
            partial = partials + ((first_partial + split) * HEADS + head) * (PADDED + 4)
            tl.store(partial[:, None] + dim[None, :], total, (member < SHARING)[:, None])
            tl.store(partial + PADDED, peak, member < SHARING)
            tl.store(partial + PADDED + 1, weight, member < SHARING)
            arrivals = line - split * work_stride + 8 + kv_head
            tl.debug_barrier()  # every thread's stores come before the one thread's release
            if tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1:
                tl.store(arrivals, 0)  # ready for the next layer
                _merge(
                    partials + (first_partial * HEADS + kv_head * SHARING) * (PADDED + 4), splits,
                    result + kv_head * SHARING * HEAD, HEADS, SHARING, GROUP, HEAD, PADDED, MERGED,
                )  # fmt: skip


@triton.jit
def _merge(
    partials: tl.tensor, splits: tl.tensor, result: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, MERGED: tl.constexpr,
) -> None:  # fmt: skip
    """Combine a row's partial results in their own order, so that arrival order changes no bit."""
    member, dim = tl.arange(0, GROUP), tl.arange(0, PADDED)
    total, peak, weight = nothing_seen(GROUP, PADDED)
    for start in range(0, splits, MERGED):
        split = start + tl.arange(0, MERGED)
        partial = partials + (split[:, None] * HEADS + member[None, :]) * (PADDED + 4)
        present = (split < splits)[:, None] & (member < SHARING)[None, :]
        peaks = tl.load(partial + PADDED, present, -1e30, cache_modifier=".cg")
        weights = tl.load(partial + PADDED + 1, present, 0.0, cache_modifier=".cg")
        cells = partial[:, :, None] + dim[None, None, :]
        totals = tl.load(cells, present[:, :, None], 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        share, fade = tl.exp2(peaks - new_peak[None, :]), tl.exp2(peak - new_peak)
        weight = weight * fade + tl.sum(weights * share, 0)
        total = total * fade[:, None] + tl.sum(totals * share[:, :, None], 0)
        peak = new_peak
    real = (member < SHARING)[:, None] & (dim < HEAD)[None, :]
    weight = tl.where(member < SHARING, weight, 1.0)
    tl.store(result + member[:, None] * HEAD + dim[None, :], total / weight[:, None], real)
