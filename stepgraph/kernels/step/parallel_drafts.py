"""Planning a forward that drafts in parallel. `parallel_drafts_reference.py` describes it."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.step.fields import SCHEDULE_QUERY_LEN, SCHEDULE_SLOT, schedule_field
from stepgraph.kernels.step.parallel_drafts_reference import MASK, ParallelPlan
from stepgraph.kernels.step.speculation import MAX_QUERY_LEN


def plan_parallel_drafts(
    schedule: Tensor, computed: Tensor, first_unread: Tensor, lookahead: int, plan: ParallelPlan
) -> None:
    _plan_parallel_drafts[(len(plan.schedule) - 1,)](
        schedule_ptr=schedule,
        computed_ptr=computed,
        first_unread_ptr=first_unread,
        draft_schedule_ptr=plan.schedule,
        starts_ptr=plan.starts,
        sources_ptr=plan.sources,
        sample_slots_ptr=plan.sample_rows.slots,
        sample_positions_ptr=plan.sample_rows.positions,
        sample_indices_ptr=plan.sample_indices,
        LOOKAHEAD=lookahead,
        MAX_DRAFTS=plan.sample_rows.width,
        MASK=MASK,
        num_warps=1,
    )


@triton.jit
def _plan_parallel_drafts(
    # Inputs
    schedule_ptr: tl.tensor,  # [1 + max rows, 2] the verify step's row count and `ScheduleEntry`s
    computed_ptr: tl.tensor,  # [slots] the position of the newest known token
    first_unread_ptr: tl.tensor,  # [slots] the earliest position at which a row may start
    # Outputs: the fields of `ParallelPlan`
    draft_schedule_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    sample_slots_ptr: tl.tensor,
    sample_positions_ptr: tl.tensor,
    sample_indices_ptr: tl.tensor,
    # Constants
    LOOKAHEAD: tl.constexpr,  # from a position to the one whose token id is its input
    MAX_DRAFTS: tl.constexpr,
    MASK: tl.constexpr,  # the source of a mask or of padding
) -> None:
    """One program plans one row. Grid: (rows,)."""
    row = tl.program_id(0)
    num_scheduled = tl.load(schedule_ptr)
    is_scheduled = row < num_scheduled
    slot = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_SLOT), is_scheduled, 0)
    query_len = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_QUERY_LEN), is_scheduled, 0)
    computed = tl.load(computed_ptr + slot)
    last_known = computed - LOOKAHEAD
    start = tl.maximum(tl.load(first_unread_ptr + slot), last_known - MAX_DRAFTS)
    num_known = tl.where(is_scheduled, tl.maximum(last_known + 1 - start, 0), 0)
    num_drafts = tl.where(num_known > 0, query_len - 1, 0)
    num_inputs = num_known + tl.maximum(num_drafts - 1, 0)
    tl.store(draft_schedule_ptr, num_scheduled, row == 0)
    tl.store(schedule_field(draft_schedule_ptr, row, SCHEDULE_SLOT), slot, is_scheduled)
    tl.store(schedule_field(draft_schedule_ptr, row, SCHEDULE_QUERY_LEN), num_inputs, is_scheduled)
    tl.store(starts_ptr + slot, start, is_scheduled)

    offs = tl.arange(0, MAX_QUERY_LEN)
    first_token = row * 2 * MAX_DRAFTS
    sources = tl.where(offs < num_known, slot * (MAX_DRAFTS + 1) + offs, MASK)
    tl.store(sources_ptr + first_token + offs, sources, offs < 2 * MAX_DRAFTS)

    sample = row * MAX_DRAFTS + offs
    is_sample = offs < MAX_DRAFTS
    is_drafted = offs < num_drafts
    index = first_token + num_known - 1 + offs
    tl.store(sample_slots_ptr + sample, tl.where(is_drafted, slot, -1), is_sample)
    tl.store(sample_positions_ptr + sample, tl.where(is_drafted, computed + 1 + offs, 0), is_sample)
    tl.store(sample_indices_ptr + sample, tl.where(is_drafted, index, 0), is_sample)
