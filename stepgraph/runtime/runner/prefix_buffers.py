"""The device's copy of a step's plan for shared-prefix attention."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import PREFIX_ITEM_FIELDS, PREFIX_ROW_FIELDS, PrefixItem, PrefixRow
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.transfer import PinnedRing
from stepgraph.runtime.scheduler.shared_prefixes import PrefixPlan


class PrefixBuffers:
    """Owns `Batch.prefix_rows` and `Batch.prefix_work`, which lie end to end in one buffer.

    Graphs read them at fixed addresses, so a new plan needs only a copy, and an unchanged one none.
    """

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._limits = limits
        self._work_start = limits.max_num_seqs * PREFIX_ROW_FIELDS
        # Every item stores at least one partial.
        max_items = limits.max_prefix_partials(limits.max_num_seqs)
        size = self._work_start + (1 + max_items) * PREFIX_ITEM_FIELDS
        buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._ring = PinnedRing(buffer, limits.max_steps_in_flight)
        self._rows = buffer[: self._work_start].view(-1, PREFIX_ROW_FIELDS)
        self._work = buffer[self._work_start :].view(-1, PREFIX_ITEM_FIELDS)
        self._sent: PrefixPlan | None = None

    def prefix_rows(self, num_rows: int) -> Tensor:
        return self._rows[:num_rows]

    def prefix_work(self, num_rows: int, shares_prefixes: bool) -> Tensor:
        """In a step that cannot share, it is only the header."""
        max_items = self._limits.max_prefix_partials(num_rows) if shares_prefixes else 0
        return self._work[: 1 + max_items]

    def send(self, plan: PrefixPlan | None) -> None:
        """Start copying a step's plan to the device, unless it is there already."""
        if plan is self._sent:
            return
        if plan is None:
            self.clear()
            return
        staged = self._ring.advance()
        rows = staged[: self._work_start].reshape(-1, PREFIX_ROW_FIELDS)
        rows[:] = 0
        for field, name in enumerate(PrefixRow._fields):
            rows[: len(plan.rows[name]), field] = plan.rows[name]
        work = staged[self._work_start :].reshape(-1, PREFIX_ITEM_FIELDS)
        num_items = len(plan.items["slot"])
        work[0] = num_items
        for field, name in enumerate(PrefixItem._fields):
            work[1 : 1 + num_items, field] = plan.items[name]
        self._ring.send(self._work_start + (1 + num_items) * PREFIX_ITEM_FIELDS)
        self._sent = plan

    def clear(self) -> None:
        """Leave a plan in which no row shares anything."""
        self._ring.buffer.zero_()
        self._sent = None
