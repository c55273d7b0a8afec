"""The PyTorch reference for planning a forward that drafts in parallel, as PARD and P-EAGLE do.

A row's inputs are the known tokens that the drafter has not read, and then a mask token for each
draft but the first. The last known token predicts the first draft, and each mask the next one.
The masks' keys and values are wrong for what is then accepted, so the next forward reads those
positions again. With k drafts, a row therefore has up to k + 1 known tokens and k - 1 masks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.step.inputs_reference import fill

MASK = -1
"""The source of an input that is a mask or padding."""


class ParallelPlan(NamedTuple):
    """A drafter's forward of 2k tokens in each row. `prepare_spans` takes the first two fields."""

    schedule: Tensor  # [1 + num_rows, 2] the row count, then each `ScheduleEntry`
    starts: Tensor  # [slots] the position of each row's first input
    sources: Tensor  # [num_rows * 2k] slot * (k + 1) + i for a row's known token i, or `MASK`
    sample_rows: SampleRows  # [num_rows * k] the drafts
    sample_indices: Tensor  # [num_rows * k] the input whose hidden state gives each draft


def plan_parallel_drafts(
    schedule: Tensor, computed: Tensor, first_unread: Tensor, lookahead: int, plan: ParallelPlan
) -> None:
    """Fill `plan` for the verify step in `schedule`, whose rows' newest tokens are at `computed`.

    A row starts at `first_unread` [slots], or at most k positions before its last known input.
    One that would start after that input does not run. For `lookahead`, see `QueryRange`.
    """
    max_drafts = plan.sample_rows.width
    num_scheduled = int(schedule[0, 0])
    slots, query_lens = schedule[1 : 1 + num_scheduled].unbind(1)
    last_known = computed[slots] - lookahead
    starts = torch.maximum(first_unread[slots], last_known - max_drafts)
    num_known = (last_known + 1 - starts).clamp(min=0)
    num_drafts = (query_lens - 1) * (num_known > 0)
    num_inputs = num_known + (num_drafts - 1).clamp(min=0)
    plan.schedule[0, 0] = num_scheduled
    plan.schedule[1 : 1 + num_scheduled] = torch.stack([slots, num_inputs], 1)
    plan.starts[slots] = starts

    offsets = torch.arange(2 * max_drafts, device=slots.device)
    known_sources = slots[:, None] * (max_drafts + 1) + offsets
    sources = torch.where(offsets < num_known[:, None], known_sources, MASK)
    fill(plan.sources, sources.flatten(), padding=MASK)

    drafts = offsets[:max_drafts]
    is_drafted = drafts < num_drafts[:, None]
    first_tokens = torch.arange(num_scheduled, device=slots.device) * 2 * max_drafts
    indices = (first_tokens + num_known - 1)[:, None] + drafts
    positions = computed[slots, None] + 1 + drafts
    fill(plan.sample_rows.slots, torch.where(is_drafted, slots[:, None], -1).flatten(), padding=-1)
    fill(plan.sample_rows.positions, (positions * is_drafted).flatten(), padding=0)
    fill(plan.sample_indices, (indices * is_drafted).flatten(), padding=0)
