"""`thinking_token_budget`: closing a model's thinking once it has gone on for long enough."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.engine.feature import Settle
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.sampling.draft_tokens import DraftTokens
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.runtime.sampling.thinking_markers import ThinkingMarkers
from stepgraph.runtime.scheduler.scheduler import Scheduler, Step

_NEVER = 2**62
_NOT_FORCED = -1
_OPENING = -2
"""Stands for the start marker in the history that the kernel reads. No token has this id."""


@dataclass(frozen=True, slots=True)
class _ThinkingState:
    """Where a sequence's thinking stands after its first `length` tokens."""

    budget: int
    may_reopen: bool  # not with a grammar, where a marker in the answer is only text
    length: int
    opened: int | None

    def advanced(self, tokens: np.ndarray, markers: ThinkingMarkers) -> "_ThinkingState":
        opened = None
        if self.may_reopen or (
            self.opened is not None and markers.first_end(tokens, self.length) is None
        ):
            opened = markers.opened_after(tokens, self.length, self.opened)
        return _ThinkingState(self.budget, self.may_reopen, len(tokens), opened)

    @property
    def deadline(self) -> int:
        """The first position at which the budget can have run out."""
        if self.opened is not None:
            return self.opened + self.budget
        return self.length + 1 + self.budget if self.may_reopen else _NEVER


class ThinkingBudget(Stage):
    """Owns each slot's thinking state, and the rows that must write the end marker.

    Markers are text, so the host finds them. It reads a sequence only once its budget can have
    run out, and so it stays ahead of the device in all other steps.
    """

    def __init__(
        self,
        platform: Platform,
        tables: SequenceTables,
        limits: Limits,
        markers: ThinkingMarkers | None,
        device: torch.device,
    ) -> None:
        self._platform = platform
        self._markers = markers
        self.may_need_host = markers is not None
        self._drafts = DraftTokens(tables)
        self._states: dict[int, _ThinkingState] = {}
        self._deadlines = np.full(limits.max_num_seqs, _NEVER)
        self._forcing = _Forcing(markers.end_ids, limits.max_draws, device) if markers else None

    def wanted_by(self, request: Request) -> bool:
        return request.params.thinking_token_budget is not None

    def check(self, request: Request) -> None:
        budget = request.params.thinking_token_budget
        if budget is None:
            return
        if self._markers is None:
            raise ValueError(
                "thinking_token_budget needs LLM(reasoning_config=...) to name the markers, "
                "because the tokenizer has no <think> and </think> tokens"
            )
        prompt = request.prompt_ids
        opened = self._markers.opened_in_prompt(prompt)
        may_reopen = request.params.structured_outputs is None
        request.feature_state[self] = _ThinkingState(budget, may_reopen, len(prompt), opened)

    def admit(self, sequence: Sequence) -> None:
        if state := sequence.request.feature_state.get(self):
            self._states[sequence.slot] = state
            self._deadlines[sequence.slot] = state.deadline

    def release(self, slot: int) -> None:
        self._deadlines[slot] = _NEVER
        self._states.pop(slot, None)

    def before_step(self, step: Step) -> None:
        if self._forcing:
            self._forcing.clear()

    def needs_host(self, step: Step) -> bool:
        return bool(self._states) and bool(self._due(step).any())

    def before_forward(self, step: Step, settle: Settle) -> None:
        if step.decode_query_len > 1 and self.needs_host(step):
            self._drafts.fetch(step)

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        assert self._markers and self._forcing, "no request has a budget without them"
        written = np.full((len(step.slots), step.decode_query_len), _NOT_FORCED, np.int32)
        for row in np.flatnonzero(self._due(step) & scheduler.still_running(step)).tolist():
            slot = int(step.slots[row])
            known = scheduler.token_ids[slot, : scheduler.lengths[slot]]
            state = self._states[slot].advanced(known, self._markers)
            self._states[slot] = state
            self._deadlines[slot] = state.deadline
            tokens = np.concatenate([known, self._drafts.wait(step)[row]])
            for place in range(step.decode_query_len):
                before = tokens[: len(known) + place]
                if place:
                    state = state.advanced(before, self._markers)
                if len(before) >= state.deadline:
                    written[row, place] = _overlap(before[state.opened :], self._markers.end_ids)
        self._forcing.set(written.ravel())

    def apply(self, scores: Tensor, draws: Draws) -> None:
        if self._forcing:
            self._forcing.apply(self._platform, scores)

    def _due(self, step: Step) -> np.ndarray:
        last_positions = step.start_positions + step.query_lens
        return step.is_sampling & (last_positions >= self._deadlines[step.slots])


class _Forcing:
    """Owns the arguments of `end_thinking`, which matches token ids and not text.

    Rows that must close all read one short history with a budget of zero: a start marker, and
    as many of the end marker's tokens as they have written.
    """

    def __init__(self, end_ids: list[int], max_rows: int, device: torch.device) -> None:
        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self._history = tensor([_OPENING, *end_ids])[None]
        self._budget = tensor([0])
        self._opening = tensor([_OPENING])
        self._closing = tensor(end_ids)
        self._slots = tensor([_NOT_FORCED] * max_rows)
        self._positions = tensor([0] * max_rows)
        self._is_set = False

    def set(self, written: np.ndarray) -> None:
        """For each row of logits, how many tokens of the end marker it has, or `_NOT_FORCED`."""
        if (written == _NOT_FORCED).all():
            return
        self._is_set = True
        slots, positions = upload(np.stack([written.clip(max=0), written + 1]), self._slots.device)
        self._slots[: len(written)].copy_(slots)
        self._positions[: len(written)].copy_(positions)

    def clear(self) -> None:
        if self._is_set:
            self._slots.fill_(_NOT_FORCED)
            self._is_set = False

    def apply(self, platform: Platform, scores: Tensor) -> None:
        draws = Draws(self._slots[: len(scores)], self._positions[: len(scores)])
        markers = (self._opening, self._closing)
        platform.end_thinking(scores, draws, self._history, self._budget, *markers)


def _overlap(tokens: np.ndarray, marker: list[int]) -> int:
    """How many of the marker's first tokens, short of all, `tokens` end with."""
    tail = tokens[-len(marker) :].tolist()
    return max((n for n in range(1, len(marker)) if tail[-n:] == marker[:n]), default=0)
