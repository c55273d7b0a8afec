"""Min-p, top-k and top-p without a sort.

Tokens are dealt into groups. The groups' peaks give a score that the cutoff cannot be below, and
the few tokens at or above it are searched. A flat row leaves too many, and is searched whole.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Draws

_GROUPS = 2048
_COLUMNS = 128
_MOST_GROUPS = 512
_MOST_CANDIDATES = 4096
_LOWEST = tl.constexpr(-3e38)


def find_cutoffs(
    scores: Tensor, draws: Draws, temperature: Tensor, truncation: Tensor, cutoff: Tensor
) -> None:
    rows, vocab_size = scores.shape
    peaks, masses = scores.new_empty((rows, _GROUPS)), scores.new_empty((rows, _GROUPS))
    chosen = scores.new_empty((rows, _MOST_GROUPS), dtype=torch.int32)
    candidates = scores.new_empty((rows, _MOST_CANDIDATES))
    shared = (scores, draws.slots, temperature, truncation, peaks, masses, scores.stride(0))
    _sum_up_groups[(rows, _GROUPS // _COLUMNS)](
        *shared, VOCAB=vocab_size, GROUPS=_GROUPS, COLUMNS=_COLUMNS, DEPTH=32, num_warps=8
    )
    _search_row[(rows,)](
        *shared, chosen, candidates, cutoff, VOCAB=vocab_size, GROUPS=_GROUPS,
        DEPTH=min(128, triton.next_power_of_2(triton.cdiv(vocab_size, _GROUPS))),
        MOST_GROUPS=_MOST_GROUPS, MOST_CANDIDATES=_MOST_CANDIDATES, num_warps=8,
    )  # fmt: skip


@triton.jit
def _sum_up_groups(
    scores: tl.tensor, slots: tl.tensor, temperature: tl.tensor, truncation: tl.tensor,
    peaks: tl.tensor, masses: tl.tensor, row_stride: tl.tensor,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program finds the peak and the mass of some of one row's groups.

    A token's group is its id modulo `GROUPS`, since likely tokens crowd among the low ids.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    min_p, top_k, top_p = _settings(truncation, slot)
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        group = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        cold = 1 / tl.load(temperature + slot)
        peak, mass = tl.full((COLUMNS,), _LOWEST, tl.float32), tl.zeros((COLUMNS,), tl.float32)
        for start in tl.static_range(0, VOCAB, DEPTH * GROUPS):
            ids = start + tl.arange(0, DEPTH)[:, None] * GROUPS + group[None, :]
            score = tl.load(scores + row * row_stride + ids, ids < VOCAB, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(score, 0))
            mass *= tl.exp((peak - new_peak) * cold)
            mass += tl.sum(tl.exp((score - new_peak[None, :]) * cold), 0)
            peak = new_peak
        tl.store(peaks + row * GROUPS + group, peak)
        tl.store(masses + row * GROUPS + group, mass)


@triton.jit
def _search_row(
    scores: tl.tensor, slots: tl.tensor, temperature: tl.tensor, truncation: tl.tensor,
    peaks: tl.tensor, masses: tl.tensor, row_stride: tl.tensor, chosen: tl.tensor,
    candidates: tl.tensor, cutoffs: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr,
    DEPTH: tl.constexpr, MOST_GROUPS: tl.constexpr, MOST_CANDIDATES: tl.constexpr,
) -> None:  # fmt: skip
    """One program finds one row's cutoff."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    min_p, top_k, top_p = _settings(truncation, slot)
    cutoff = float("-inf")
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        scores += row * row_stride
        peaks += row * GROUPS
        peak, heat = tl.load(peaks + tl.arange(0, GROUPS)), tl.load(temperature + slot)
        top, cold = tl.max(peak), 1 / heat
        cutoff = tl.maximum(top + heat * tl.log(tl.maximum(min_p, 1e-37)), _LOWEST / 2)
        cutoff = tl.where(min_p > 0, cutoff, _LOWEST / 2)
        if (top_k > 0) | (top_p < 1):
            mass = tl.load(masses + row * GROUPS + tl.arange(0, GROUPS))
            total = tl.sum(mass * tl.exp((peak - top) * cold))
            if (top_k > 0) | (min_p == 0):
                weighs = tl.where(top_k > 0, 0.0, cold)
                target = tl.where(top_k > 0, top_k, top_p * total)
                cutoff = _threshold(peaks, GROUPS, cutoff, top, weighs, target, 0.0, GROUPS)

            candidates += row * MOST_CANDIDATES
            count = _gather(
                scores, peak >= cutoff, cutoff, chosen + row * MOST_GROUPS, candidates,
                VOCAB, DEPTH, MOST_GROUPS, MOST_CANDIDATES,
            )  # fmt: skip
            total = tl.where((top_k > 0) | (min_p > 0), 0.0, total)
            if count <= MOST_CANDIDATES:
                cutoff = _truncate(candidates, count, cutoff, top, cold, top_k, top_p, total, 256)
            else:
                cutoff = _truncate(scores, VOCAB, cutoff, top, cold, top_k, top_p, total, 8192)
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _settings(truncation: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    line, real = truncation + 3 * slot, slot >= 0
    return tl.load(line, real, 0.0), tl.load(line + 1, real, 0.0), tl.load(line + 2, real, 1.0)


@triton.jit
def _gather(
    scores: tl.tensor, promising: tl.tensor, floor: tl.tensor, chosen: tl.tensor,
    candidates: tl.tensor, VOCAB: tl.constexpr, DEPTH: tl.constexpr, MOST_GROUPS: tl.constexpr,
    MOST_CANDIDATES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """List the scores at or above `floor`, and count them. Too many give a count that says so."""
    GROUPS: tl.constexpr = promising.shape[0]
    AT_ONCE: tl.constexpr = 32
    groups, count = tl.sum(promising.to(tl.int32)), MOST_CANDIDATES + 1
    if groups <= MOST_GROUPS:
        tl.store(chosen + tl.cumsum(promising.to(tl.int32)) - 1, tl.arange(0, GROUPS), promising)
        tl.debug_barrier()
        count, cell = 0, tl.arange(0, AT_ONCE * DEPTH)
        for first in range(0, groups, AT_ONCE):
            index = first + cell // DEPTH
            group = tl.load(chosen + index, index < groups, VOCAB)
            for start in tl.static_range(0, VOCAB, DEPTH * GROUPS):
                ids = start + cell % DEPTH * GROUPS + group
                score = tl.load(scores + ids, ids < VOCAB, float("-inf"))
                found = (score >= floor).to(tl.int32)
                place = count + tl.cumsum(found) - 1
                tl.store(candidates + place, score, (found > 0) & (place < MOST_CANDIDATES))
                count += tl.sum(found)
        tl.debug_barrier()
    return count


@triton.jit
def _truncate(
    values: tl.tensor, count: tl.tensor, floor: tl.tensor, top: tl.tensor, cold: tl.tensor,
    top_k: tl.tensor, top_p: tl.tensor, total: tl.tensor, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total` is the mass that top-p takes its share of, or 0 for that of the values still left."""
    if top_k > 0:
        floor = _threshold(values, count, floor, top, 0.0, top_k, 0.0, TILE)
    if top_p < 1:
        share = tl.where(total > 0, 0.0, top_p)
        floor = _threshold(values, count, floor, top, cold, top_p * total, share, TILE)
    return floor


@triton.jit
def _threshold(
    values: tl.tensor, count: tl.tensor, floor: tl.tensor, top: tl.tensor, cold: tl.tensor,
    target: tl.tensor, share: tl.tensor, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest value with `target` + `share` of all the mass at or above it; else `floor`.

    Values below `floor` do not count. With `cold` at 0, each value weighs 1.
    """
    mass, low, _ = _weigh(values, count, floor, top, cold, TILE)
    target += share * mass
    high = tl.where(mass >= target, top, float("-inf"))
    while low < high:
        pivot = low / 2 + high / 2
        pivot = tl.where(pivot > low, pivot, high)
        above, lowest_above, highest_below = _weigh(values, count, pivot, top, cold, TILE)
        low = tl.where(above >= target, lowest_above, low)
        high = tl.where(above >= target, high, highest_below)
    return tl.where(mass >= target, low, floor)


@triton.jit
def _weigh(
    values: tl.tensor, count: tl.tensor, pivot: tl.tensor, top: tl.tensor, cold: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The mass at or above `pivot`, and the values nearest to it on that side and the other."""
    mass = tl.zeros((TILE,), tl.float32)
    lowest, highest = mass + float("inf"), mass - float("inf")
    for start in range(0, count, TILE):
        index = start + tl.arange(0, TILE)
        value = tl.load(values + index, index < count, float("-inf"))
        mass += tl.where(value >= pivot, tl.exp((tl.maximum(value, pivot) - top) * cold), 0.0)
        lowest = tl.minimum(lowest, tl.where(value >= pivot, value, float("inf")))
        highest = tl.maximum(highest, tl.where(value < pivot, value, float("-inf")))
    return tl.sum(mass), tl.min(lowest), tl.max(highest)
