"""Split-KV decoding: a context is read in stretches, whose partial results are then merged."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.online_softmax import nothing_seen
from stepgraph.kernels.batch import Batch

_MIXED_STEP_PROGRAMS = 528
"""A mixed step may hold no decode row, and every idle program costs a little time."""


def programs_for_lines(batch: Batch, teams: int) -> int:
    """The grid's side along the work list. A team is the heads that one program serves."""
    lines = len(batch.decode_work) - 1
    mixed = len(batch.prefill_work) > 1
    return min(lines, triton.cdiv(_MIXED_STEP_PROGRAMS, teams)) if mixed else lines


def room_for_partials(batch: Batch, heads: int, padded_head_size: int) -> Tensor:
    most = 2 * (len(batch.decode_work) - 1 - len(batch.rows))
    return batch.rows.new_empty((most, heads, padded_head_size + 4), dtype=torch.float32)


@triton.jit
def finish_stretch(
    total: tl.tensor, peak: tl.tensor, weight: tl.tensor, result: tl.tensor, partials: tl.tensor,
    line: tl.tensor, work_stride: tl.tensor, split: tl.tensor, splits: tl.tensor,
    first_partial: tl.tensor, team: tl.tensor, HEADS: tl.constexpr, SHARING: tl.constexpr,
    GROUP: tl.constexpr, HEAD: tl.constexpr, MERGED: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write a team's part of the row's `result`, or of its partial results.

    The team's members are its `SHARING` heads of each of the row's `WIDTH` tokens.
    """
    PADDED: tl.constexpr = total.shape[1]
    MEMBERS: tl.constexpr = WIDTH * SHARING
    member, dim = tl.arange(0, total.shape[0]), tl.arange(0, PADDED)[None, :]
    head, real = team * SHARING + _spread(member, HEADS, SHARING, WIDTH), member < MEMBERS
    if splits == 1:
        cells = result + head[:, None] * HEAD + dim
        tl.store(cells, total / weight[:, None], real[:, None] & (dim < HEAD))
    else:
        place = (first_partial + split) * (WIDTH * HEADS) + (team * MEMBERS + member)
        store_partial(partials, place, real, total, peak, weight)
        arrivals = line - split * work_stride + 8 + team
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        if tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals, 0)  # ready for the next layer
            first = partials + (first_partial * (WIDTH * HEADS) + team * MEMBERS) * (PADDED + 4)
            merge(
                first, splits, result + team * SHARING * HEAD, HEADS, SHARING, GROUP, HEAD, PADDED,
                MERGED, WIDTH,
            )  # fmt: skip


@triton.jit
def _spread(
    member: tl.tensor, HEADS: tl.constexpr, SHARING: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """How many heads after a team's first one each member's result lies."""
    if WIDTH > 1:
        member = member // SHARING * HEADS + member % SHARING
    return member


@triton.jit
def store_partial(
    partials: tl.tensor, place: tl.tensor, real: tl.tensor, total: tl.tensor, peak: tl.tensor,
    weight: tl.tensor,
) -> None:  # fmt: skip
    PADDED: tl.constexpr = total.shape[1]
    partial = partials + place * (PADDED + 4)
    tl.store(partial[:, None] + tl.arange(0, PADDED)[None, :], total, real[:, None])
    tl.store(partial + PADDED, peak, real)
    tl.store(partial + PADDED + 1, weight, real)


@triton.jit
def merge(
    partials: tl.tensor, splits: tl.tensor, result: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, MERGED: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Combine a row's partial results in their own order, so that arrival order changes no bit."""
    member, dim = tl.arange(0, GROUP), tl.arange(0, PADDED)
    total, peak, weight = nothing_seen(GROUP, PADDED)
    for start in range(0, splits, MERGED):
        split = start + tl.arange(0, MERGED)
        partial = partials + (split[:, None] * (WIDTH * HEADS) + member[None, :]) * (PADDED + 4)
        present = (split < splits)[:, None] & (member < WIDTH * SHARING)[None, :]
        peaks = tl.load(partial + PADDED, present, -1e30, cache_modifier=".cg")
        weights = tl.load(partial + PADDED + 1, present, 0.0, cache_modifier=".cg")
        cells = partial[:, :, None] + dim[None, None, :]
        totals = tl.load(cells, present[:, :, None], 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        share, fade = tl.exp2(peaks - new_peak[None, :]), tl.exp2(peak - new_peak)
        weight = weight * fade + tl.sum(weights * share, 0)
        total = total * fade[:, None] + tl.sum(totals * share[:, :, None], 0)
        peak = new_peak
    real = (member < WIDTH * SHARING)[:, None] & (dim < HEAD)[None, :]
    weight = tl.where(member < WIDTH * SHARING, weight, 1.0)
    cells = result + _spread(member, HEADS, SHARING, WIDTH)[:, None] * HEAD + dim[None, :]
    tl.store(cells, total / weight[:, None], real)
