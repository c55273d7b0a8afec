"""Deciding which steps verify drafts, from what drafts have lately gained and what they cost.

Costs are estimated, never timed, so the same requests always take the same steps.
Costs and credit are in plain steps, which are decode steps without drafts.
"""

from collections.abc import Sequence

import numpy as np

from stepgraph.metrics import SpecDecodeStats
from stepgraph.runtime.limits import STEPS_IN_FLIGHT

_INITIAL_CREDIT = 2.0
_CREDIT_AFTER_BACKOFF = 0.5
_MAX_CREDIT = 4.0

# A back-off lasts this many times the time that drafts lost. The factor doubles with each one.
_MIN_BACKOFF_FACTOR = 8
_MAX_BACKOFF_FACTOR = 200


class DraftLengthPolicy:
    """Owns the choice between a verify step and a plain step, and the acceptance counters.

    It keeps a credit: the time that drafts may still lose. Each verify step adds the tokens that
    it gave a row on average, less its cost. When the credit runs out, drafting backs off for a
    number of steps and is then tried again.
    """

    def __init__(self, verify_query_len: int, costs: Sequence[float]) -> None:
        """`costs[n]` is the cost of a verify step of n + 1 rows. Larger batches never draft."""
        self.costs = costs
        self.acceptance = SpecDecodeStats([0] * (verify_query_len - 1))
        self.may_draft_next = False
        """Whether the next step may have drafts, so that a drafter should prepare for it."""
        self._verify_query_len = verify_query_len
        self._credit = _INITIAL_CREDIT
        self._backoff_factor = _MIN_BACKOFF_FACTOR
        self._backoff_steps = 0

    def next_query_len(self, num_rows: int, only_decodes: bool) -> int:
        """The query length of the next step's decode rows. Call it once for each step."""
        drafter_is_prepared = self.may_draft_next
        self._backoff_steps = max(0, self._backoff_steps - 1)
        self.may_draft_next = (
            not self._backoff_steps
            and num_rows <= len(self.costs)
            and self.costs[num_rows - 1] < self._verify_query_len
        )
        if drafter_is_prepared and self.may_draft_next and only_decodes:
            return self._verify_query_len
        return 1

    def reset_backoff(self) -> None:
        """For an engine that was idle: earlier requests say nothing about the new ones."""
        self._backoff_steps = 0
        self._backoff_factor = _MIN_BACKOFF_FACTOR

    def observe(self, num_drafts: np.ndarray, num_sampled: np.ndarray) -> None:
        """Take in a verify step: how many drafts each row had, and how many tokens it gained."""
        self.acceptance.count(num_drafts.tolist(), (num_sampled - 1).tolist())
        if not num_sampled.all():
            # Sampling failed in some row. A plain step shows whether a draft was the cause.
            self._backoff_steps = max(self._backoff_steps, 2)
        num_rows = len(num_sampled)
        if self._backoff_steps or not num_rows:
            return
        cost = self.costs[num_rows - 1]
        self._credit += num_sampled.sum() / num_rows - cost
        if self._credit >= _MAX_CREDIT:
            self._credit = _MAX_CREDIT
            self._backoff_factor = _MIN_BACKOFF_FACTOR
        elif self._credit < 0:
            # The steps in flight have drafts too, and are counted as lost.
            time_lost = _CREDIT_AFTER_BACKOFF + STEPS_IN_FLIGHT * (cost - 1)
            self._credit = _CREDIT_AFTER_BACKOFF
            self._backoff_steps = int(self._backoff_factor * time_lost)
            self._backoff_factor = min(2 * self._backoff_factor, _MAX_BACKOFF_FACTOR)
