"""Deciding which steps verify drafts, from what drafts have lately gained and what they cost.

Costs are estimated, never timed, so the same job always takes the same steps.
"""

from collections.abc import Sequence

import numpy as np

from stepgraph.metrics import Acceptance
from stepgraph.runtime.limits import STEPS_IN_FLIGHT

_TRIAL, _FIRST_TRIAL, _MOST_CREDIT = 0.5, 2.0, 4.0
"""In plain steps: how much time drafts may lose before they rest."""
_LEAST_PATIENCE, _MOST_PATIENCE = 8, 200
"""A rest lasts so many times as long as the trial before it lost. It doubles while trials fail."""


class DraftLengthPolicy:
    def __init__(self, width: int, costs: Sequence[float]) -> None:
        """`costs[n]` is a step of n + 1 rows with drafts, in plain steps. More rows never draft."""
        self._width, self.costs = width, costs
        self._credit, self._patience, self._rest = _FIRST_TRIAL, _LEAST_PATIENCE, 0
        self.acceptance = Acceptance([0] * (width - 1))
        self.ready = False
        """Whether the next step may have drafts, so that a drafter should prepare for it."""

    def width_for(self, rows: int, only_decodes: bool) -> int:
        """Asked once for each step."""
        was_ready, self._rest = self.ready, max(0, self._rest - 1)
        self.ready = (
            not self._rest and rows <= len(self.costs) and self.costs[rows - 1] < self._width
        )
        return self._width if was_ready and self.ready and only_decodes else 1

    def start_afresh(self) -> None:
        """New work says nothing of the old, so it gets a trial at once."""
        self._rest, self._patience = 0, _LEAST_PATIENCE

    def observe(self, drafted: np.ndarray, kept: np.ndarray) -> None:
        """How many drafts each row of a step had, and how many tokens it gained."""
        self.acceptance.count(drafted.tolist(), (kept - 1).tolist())
        if not kept.all():  # a draw has failed, and a plain step shows whether a draft is to blame
            self._rest = max(self._rest, 2)
        if self._rest or not len(kept):
            return
        cost = self.costs[len(kept) - 1]
        self._credit += kept.sum() / len(kept) - cost
        if self._credit >= _MOST_CREDIT:
            self._credit, self._patience = _MOST_CREDIT, _LEAST_PATIENCE
        elif self._credit < 0:
            lost = _TRIAL + STEPS_IN_FLIGHT * (cost - 1)  # those had drafts too
            self._credit, self._rest = _TRIAL, int(self._patience * lost)
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
