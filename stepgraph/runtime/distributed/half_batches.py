"""The model's inputs for the two halves of a split step, built on the device.

A step is cut at its middle token, which may lie inside a prompt's chunk. The halves are then like
two steps of chunked prefill, so in each layer the first must attend before the second.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.kernels.attention.work_lists import WorkLists
from stepgraph.kernels.batch import ROW_FIELDS, Batch, SampleRows, SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.staged import halves_of
from stepgraph.runtime.limits import Limits


class HalfBatches:
    """Owns each half's work lists for attention."""

    def __init__(
        self, platform: Platform, state: SlotState, limits: Limits, num_kv_heads: int
    ) -> None:
        self._platform = platform
        self._state = state
        rows = state.length.new_zeros((limits.max_num_seqs, ROW_FIELDS))
        max_tokens = limits.max_num_batched_tokens
        self._work_lists = [WorkLists(rows, max_tokens, num_kv_heads) for _ in range(2)]

    def prepare(self, whole: Batch) -> list[tuple[Tensor, Batch]]:
        """Each half's token ids and batch, from those of the step."""
        slots, first_tokens, whole_lens, _ = whole.rows.unbind(1)
        ends = first_tokens + whole_lens
        inputs = []
        for work_lists, half in zip(self._work_lists, halves_of(len(whole.positions)), strict=True):
            starts = first_tokens.clamp(half.start, half.stop)
            query_lens = ends.clamp(half.start, half.stop) - starts
            # For the second half, a row that is cut has its first tokens in the cache.
            num_earlier = torch.where(query_lens > 0, starts - first_tokens, 0)
            computed = self._state.computed.index_add(0, slots, num_earlier)
            state = replace(self._state, computed=computed)
            schedule = _schedule(slots, query_lens)
            num_tokens = half.stop - half.start
            inputs.append(self._prepare_half(whole, num_tokens, schedule, state, work_lists))
        return inputs

    def _prepare_half(
        self,
        whole: Batch,
        num_tokens: int,
        schedule: Tensor,
        state: SlotState,
        work_lists: WorkLists,
    ) -> tuple[Tensor, Batch]:
        num_rows = min(len(whole.rows), num_tokens)
        # Zeros, because the dry run that compiles kernels fills nothing, and yet embeds the tokens.
        new_zeros = whole.rows.new_zeros
        tokens = new_zeros(num_tokens)
        batch = replace(
            whole,
            positions=new_zeros(num_tokens),
            owners=new_zeros(num_tokens),
            rows=new_zeros((num_rows, ROW_FIELDS)),
            decode_work=work_lists.decode_work(num_rows),
            prefill_work=work_lists.prefill_work(num_tokens, num_rows, whole.is_decode_step),
            prefix_rows=None if whole.prefix_rows is None else whole.prefix_rows[:num_rows],
        )
        # The sampler runs on the whole step, so nothing reads these.
        sample_rows = SampleRows(new_zeros(num_rows), new_zeros(num_rows))
        last_tokens = new_zeros(num_rows)
        self._platform.prepare_inputs(schedule, state, tokens, batch, sample_rows, last_tokens)
        return tokens, batch


def _schedule(slots: Tensor, query_lens: Tensor) -> Tensor:
    """A header, and the `ScheduleEntry`s of the rows that have tokens, which are consecutive."""
    has_tokens = query_lens > 0
    indices = torch.arange(len(slots), device=slots.device) + has_tokens.int().argmax()
    entries = torch.stack([slots, query_lens], 1).index_select(0, indices % len(slots))
    header = has_tokens.sum(dtype=torch.int32).expand(1, 2)
    return torch.cat([header, entries])
