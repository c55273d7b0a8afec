"""Min-p, top-k and top-p without a sort. The result is a cutoff: the lowest logit that is kept.

Top-k and top-p are one problem: find the highest threshold with at least a target *mass* at or
above it. A token's mass is exp((logit - row_max) / temperature) for top-p, and 1 for top-k.
Bisection solves it, but reads its values many times, so they are narrowed down first:

1. Split the vocabulary into groups, and compute each group's maximum and sum of exponentials.
2. Solve the problem on the group maxima alone. That is a lower bound on the cutoff.
3. Gather the *candidates*, the logits at or above that bound, and solve it on those. A flat
   distribution leaves too many, and then the whole row is searched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.host_math import cdiv, next_power_of_2

_NUM_GROUPS = 2048
_BLOCK_GROUPS = 128
_MAX_KEPT_GROUPS = 512
_MAX_CANDIDATES = 4096
_FINITE_MIN = tl.constexpr(-3e38)
"""Stands in for -inf where a subtraction would give NaN."""

# Columns of `truncation`.
_MIN_P = tl.constexpr(0)
_TOP_K = tl.constexpr(1)
_TOP_P = tl.constexpr(2)
_TRUNCATION_FIELDS = tl.constexpr(3)


def find_cutoffs(
    scores: Tensor, draws: SampleRows, temperature: Tensor, truncation: Tensor, cutoff: Tensor
) -> None:
    """Write each row's cutoff. `top_k_top_p_reference.find_cutoffs` is the specification."""
    num_rows, vocab_size = scores.shape
    group_size = cdiv(vocab_size, _NUM_GROUPS)
    group_max = scores.new_empty((num_rows, _NUM_GROUPS))
    group_sum = scores.new_empty((num_rows, _NUM_GROUPS))
    kept_groups = scores.new_empty((num_rows, _MAX_KEPT_GROUPS), dtype=torch.int32)
    candidates = scores.new_empty((num_rows, _MAX_CANDIDATES))
    common_arguments = {
        "logits_ptr": scores,
        "slots_ptr": draws.slots,
        "temperature_ptr": temperature,
        "truncation_ptr": truncation,
        "group_max_ptr": group_max,
        "group_sum_ptr": group_sum,
        "logits_stride": scores.stride(0),
        "VOCAB_SIZE": vocab_size,
        "NUM_GROUPS": _NUM_GROUPS,
    }
    _group_softmax_stats[(num_rows, _NUM_GROUPS // _BLOCK_GROUPS)](
        **common_arguments,
        BLOCK_GROUPS=_BLOCK_GROUPS,
        BLOCK_TOKENS=32,
        num_warps=8,
    )
    _find_cutoff[(num_rows,)](
        **common_arguments,
        kept_groups_ptr=kept_groups,
        candidates_ptr=candidates,
        cutoff_ptr=cutoff,
        BLOCK_TOKENS=min(128, next_power_of_2(group_size)),
        MAX_KEPT_GROUPS=_MAX_KEPT_GROUPS,
        MAX_CANDIDATES=_MAX_CANDIDATES,
        num_warps=8,
    )


@triton.jit
def _group_softmax_stats(
    # Inputs
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE] float32
    slots_ptr: tl.tensor,  # [rows] -1 skips the row
    temperature_ptr: tl.tensor,  # [slots]
    truncation_ptr: tl.tensor,  # [slots, _TRUNCATION_FIELDS]
    # Outputs
    group_max_ptr: tl.tensor,  # [rows, NUM_GROUPS]
    group_sum_ptr: tl.tensor,  # [rows, NUM_GROUPS] sum of exp((logit - group_max) / temperature)
    # Strides
    logits_stride: tl.tensor,
    # Constants
    VOCAB_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,  # groups of one program
    BLOCK_TOKENS: tl.constexpr,  # tokens of each group loaded at once
) -> None:
    """One program runs an online softmax over each of `BLOCK_GROUPS` groups of one row.

    Grid: (rows, NUM_GROUPS / BLOCK_GROUPS). A token's group is its id modulo `NUM_GROUPS`, which
    spreads out the likely tokens: they crowd among the low ids.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    min_p, top_k, top_p = _load_truncation(truncation_ptr, slot)
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
        scale = 1 / tl.load(temperature_ptr + slot)
        group_max = tl.full((BLOCK_GROUPS,), _FINITE_MIN, tl.float32)
        group_sum = tl.zeros((BLOCK_GROUPS,), tl.float32)
        for start in tl.static_range(0, VOCAB_SIZE, BLOCK_TOKENS * NUM_GROUPS):
            offs = start + tl.arange(0, BLOCK_TOKENS)[:, None] * NUM_GROUPS + groups[None, :]
            logit_ptrs = logits_ptr + row * logits_stride + offs
            logits = tl.load(logit_ptrs, offs < VOCAB_SIZE, float("-inf"))
            new_max = tl.maximum(group_max, tl.max(logits, 0))
            rescale = tl.exp((group_max - new_max) * scale)
            group_sum *= rescale
            group_sum += tl.sum(tl.exp((logits - new_max[None, :]) * scale), 0)
            group_max = new_max
        tl.store(group_max_ptr + row * NUM_GROUPS + groups, group_max)
        tl.store(group_sum_ptr + row * NUM_GROUPS + groups, group_sum)


@triton.jit
def _find_cutoff(
    # Inputs
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE] float32
    slots_ptr: tl.tensor,  # [rows] -1 skips the row
    temperature_ptr: tl.tensor,  # [slots]
    truncation_ptr: tl.tensor,  # [slots, _TRUNCATION_FIELDS]
    group_max_ptr: tl.tensor,  # [rows, NUM_GROUPS] from `_group_softmax_stats`
    group_sum_ptr: tl.tensor,  # [rows, NUM_GROUPS] likewise
    # Strides
    logits_stride: tl.tensor,
    # Scratch
    kept_groups_ptr: tl.tensor,  # [rows, MAX_KEPT_GROUPS] the groups that hold candidates
    candidates_ptr: tl.tensor,  # [rows, MAX_CANDIDATES] the candidates' logits
    # Output
    cutoff_ptr: tl.tensor,  # [rows] -inf for a row that keeps every token
    # Constants
    VOCAB_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,  # tokens of each group loaded at once
    MAX_KEPT_GROUPS: tl.constexpr,
    MAX_CANDIDATES: tl.constexpr,
) -> None:
    """One program finds one row's cutoff: min-p, then top-k, then top-p. Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    min_p, top_k, top_p = _load_truncation(truncation_ptr, slot)
    cutoff = float("-inf")
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        logits_ptr += row * logits_stride
        group_max_ptr += row * NUM_GROUPS
        group_max = tl.load(group_max_ptr + tl.arange(0, NUM_GROUPS))
        temperature = tl.load(temperature_ptr + slot)
        row_max = tl.max(group_max)
        scale = 1 / temperature
        # Min-p has a closed form. Staying above `_FINITE_MIN` excludes groups that are all -inf.
        min_p_cutoff = row_max + temperature * tl.log(tl.maximum(min_p, 1e-37))
        cutoff = tl.maximum(min_p_cutoff, _FINITE_MIN / 2)
        cutoff = tl.where(min_p > 0, cutoff, _FINITE_MIN / 2)
        if (top_k > 0) | (top_p < 1):
            group_sum = tl.load(group_sum_ptr + row * NUM_GROUPS + tl.arange(0, NUM_GROUPS))
            row_sum = tl.sum(group_sum * tl.exp((group_max - row_max) * scale))
            # The lower bound. Top-p after min-p has none: the mass that min-p leaves is unknown.
            if (top_k > 0) | (min_p == 0):
                bound_scale = tl.where(top_k > 0, 0.0, scale)
                target = tl.where(top_k > 0, top_k, top_p * row_sum)
                cutoff = _bisect_threshold(
                    group_max_ptr, NUM_GROUPS, cutoff, row_max, bound_scale, target, 0.0, NUM_GROUPS
                )

            candidates_ptr += row * MAX_CANDIDATES
            count = _gather_candidates(
                logits_ptr,
                group_max >= cutoff,
                cutoff,
                kept_groups_ptr + row * MAX_KEPT_GROUPS,
                candidates_ptr,
                VOCAB_SIZE,
                BLOCK_TOKENS,
                MAX_KEPT_GROUPS,
                MAX_CANDIDATES,
            )
            # After top-k or min-p, top-p is a fraction of what they leave, not of the whole row.
            row_sum = tl.where((top_k > 0) | (min_p > 0), 0.0, row_sum)
            if count <= MAX_CANDIDATES:
                cutoff = _top_k_top_p_cutoff(
                    candidates_ptr, count, cutoff, row_max, scale, top_k, top_p, row_sum, 256
                )
            else:
                cutoff = _top_k_top_p_cutoff(
                    logits_ptr, VOCAB_SIZE, cutoff, row_max, scale, top_k, top_p, row_sum, 8192
                )
    tl.store(cutoff_ptr + row, cutoff)


@triton.jit
def _load_truncation(
    truncation_ptr: tl.tensor, slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slot's (min_p, top_k, top_p). Slot -1 has all three turned off."""
    slot_ptr = truncation_ptr + slot * _TRUNCATION_FIELDS
    has_slot = slot >= 0
    min_p = tl.load(slot_ptr + _MIN_P, has_slot, 0.0)
    top_k = tl.load(slot_ptr + _TOP_K, has_slot, 0.0)
    top_p = tl.load(slot_ptr + _TOP_P, has_slot, 1.0)
    return min_p, top_k, top_p


@triton.jit
def _gather_candidates(
    logits_ptr: tl.tensor,
    is_kept: tl.tensor,
    lower_bound: tl.tensor,
    kept_groups_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    MAX_KEPT_GROUPS: tl.constexpr,
    MAX_CANDIDATES: tl.constexpr,
) -> tl.tensor:
    """Copy the logits at or above `lower_bound` from the groups that `is_kept` marks.

    Returns their count, which exceeds `MAX_CANDIDATES` if they or their groups did not fit.
    """
    NUM_GROUPS: tl.constexpr = is_kept.shape[0]
    BLOCK_GROUPS: tl.constexpr = 32
    num_kept = tl.sum(is_kept.to(tl.int32))
    count = MAX_CANDIDATES + 1
    if num_kept <= MAX_KEPT_GROUPS:
        kept_ptrs = kept_groups_ptr + tl.cumsum(is_kept.to(tl.int32)) - 1
        tl.store(kept_ptrs, tl.arange(0, NUM_GROUPS), is_kept)
        tl.debug_barrier()
        count = 0
        lanes = tl.arange(0, BLOCK_GROUPS * BLOCK_TOKENS)  # flat, so that one cumsum compacts it
        for first_kept in range(0, num_kept, BLOCK_GROUPS):
            kept_index = first_kept + lanes // BLOCK_TOKENS
            groups = tl.load(kept_groups_ptr + kept_index, kept_index < num_kept, VOCAB_SIZE)
            for start in tl.static_range(0, VOCAB_SIZE, BLOCK_TOKENS * NUM_GROUPS):
                offs = start + lanes % BLOCK_TOKENS * NUM_GROUPS + groups
                logits = tl.load(logits_ptr + offs, offs < VOCAB_SIZE, float("-inf"))
                found = (logits >= lower_bound).to(tl.int32)
                dest = count + tl.cumsum(found) - 1
                tl.store(candidates_ptr + dest, logits, (found > 0) & (dest < MAX_CANDIDATES))
                count += tl.sum(found)
        tl.debug_barrier()
    return count


@triton.jit
def _top_k_top_p_cutoff(
    values_ptr: tl.tensor,
    count: tl.tensor,
    cutoff: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    row_sum: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Raise `cutoff` by top-k and then by top-p, over `count` logits.

    Top-p is a fraction of `row_sum`, or if that is 0, of the mass at or above the cutoff so far.
    """
    if top_k > 0:
        cutoff = _bisect_threshold(values_ptr, count, cutoff, row_max, 0.0, top_k, 0.0, BLOCK_SIZE)
    if top_p < 1:
        fraction = tl.where(row_sum > 0, 0.0, top_p)
        cutoff = _bisect_threshold(
            values_ptr, count, cutoff, row_max, scale, top_p * row_sum, fraction, BLOCK_SIZE
        )
    return cutoff


@triton.jit
def _bisect_threshold(
    values_ptr: tl.tensor,
    count: tl.tensor,
    lower_bound: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    fraction: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """The highest value with a mass of `target` + `fraction` * (total mass) at or above it.

    Values below `lower_bound` do not count, and it is returned if the rest fall short. `scale` is
    1 / temperature, or 0 to give each value a mass of 1. Both ends of the interval move to values
    that occur, so the search ends exactly.
    """
    total, low, _ = _mass_above(values_ptr, count, lower_bound, row_max, scale, BLOCK_SIZE)
    target += fraction * total
    high = tl.where(total >= target, row_max, float("-inf"))
    while low < high:
        pivot = low / 2 + high / 2
        pivot = tl.where(pivot > low, pivot, high)  # adjacent floats have no midpoint
        mass, min_above, max_below = _mass_above(
            values_ptr, count, pivot, row_max, scale, BLOCK_SIZE
        )
        low = tl.where(mass >= target, min_above, low)
        high = tl.where(mass >= target, high, max_below)
    return tl.where(total >= target, low, lower_bound)


@triton.jit
def _mass_above(
    values_ptr: tl.tensor,
    count: tl.tensor,
    pivot: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass at or above `pivot`, the lowest value there, and the highest value below it."""
    mass = tl.zeros((BLOCK_SIZE,), tl.float32)
    min_above = mass + float("inf")
    max_below = mass - float("inf")
    for start in range(0, count, BLOCK_SIZE):
        offs = start + tl.arange(0, BLOCK_SIZE)
        values = tl.load(values_ptr + offs, offs < count, float("-inf"))
        is_above = values >= pivot
        mass += tl.where(is_above, tl.exp((tl.maximum(values, pivot) - row_max) * scale), 0.0)
        min_above = tl.minimum(min_above, tl.where(is_above, values, float("inf")))
        max_below = tl.maximum(max_below, tl.where(values < pivot, values, float("-inf")))
    return tl.sum(mass), tl.min(min_above), tl.max(max_below)
