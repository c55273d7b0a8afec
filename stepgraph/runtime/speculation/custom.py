"""Running a user's `Proposer`, on the host."""

import importlib
from typing import Any

import numpy as np

from stepgraph.config import checks
from stepgraph.proposers import Proposer
from stepgraph.runtime.engine.failures import RequestFailures
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step
from stepgraph.runtime.speculation.drafter import Drafter, DrafterContext


def make_proposer(given: Any) -> Proposer:
    """From a subclass of `Proposer`, or its import path."""
    if isinstance(given, str):
        module, _, name = given.rpartition(".")
        try:
            given = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the proposer {given!r}: {error}") from error
    if not (isinstance(given, type) and issubclass(given, Proposer)):
        checks.refuse("the model of method 'custom_class'", "a subclass of Proposer", given)
    return given()


class CustomDrafter(Drafter):
    """Waits for all steps in flight before a verify step, since a proposer reads their tokens."""

    def __init__(
        self, context: DrafterContext, proposer: Proposer, failures: RequestFailures
    ) -> None:
        super().__init__(context)
        self._proposer = proposer
        self._failures = failures
        failures.expect_failures()

    def needs_tokens_before_forward(self, step: Step) -> bool:
        return step.decode_query_len > 1

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        if step.decode_query_len == 1:
            return
        num_rows = len(step.slots)
        query_lens = np.ones(num_rows, np.int32)
        writes: list[tuple[int, int, int]] = []  # (slot, position, token id)
        wants_drafts = scheduler.active_row_mask(step) & (step.query_lens > 1)
        for row in wants_drafts.nonzero()[0].tolist():
            slot = int(step.slots[row])
            sequence = scheduler.running[slot]
            tokens = scheduler.get_token_ids(sequence).view()
            tokens.flags.writeable = False
            try:
                drafts = self._propose(tokens, max_drafts=int(step.query_lens[row]) - 1)
            except Exception as error:
                culprit = f"{type(self._proposer).__name__}.propose"
                self._failures.record([sequence.request], culprit, error)
                continue
            query_lens[row] += len(drafts)
            for position, draft in enumerate(drafts, start=len(tokens)):
                writes.append((slot, position, draft))

        context = self._context
        device = context.state.tokens.device
        context.packet.schedule[1 : 1 + num_rows, 1] = upload(query_lens, device)
        if writes:
            slots, positions, token_ids = upload(np.array(writes).T, device)
            context.state.tokens[slots, positions] = token_ids

    def _propose(self, tokens: np.ndarray, max_drafts: int) -> list[int]:
        """Call the proposer, and check what it returns."""
        name = f"what {type(self._proposer).__name__}.propose returns"
        proposed = self._proposer.propose(tokens, max_drafts)
        if hasattr(proposed, "tolist"):
            proposed = proposed.tolist()
        token_ids = checks.listed(name, proposed, max_drafts)
        max_id = self._context.limits.vocab_size - 1
        return [checks.integer(f"an id in {name}", token, 0, max_id) for token in token_ids]
