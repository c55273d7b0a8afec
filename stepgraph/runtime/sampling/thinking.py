"""`thinking_token_budget`: forcing the end marker once a model has thought for that many tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.sampling.draft_tokens import DraftTokens
from stepgraph.runtime.sampling.stage import SamplerStage
from stepgraph.runtime.sampling.thinking_markers import ThinkingMarkers
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step

_NEVER = 2**62
_NOT_FORCED = -1
_START_PLACEHOLDER = -2
"""Stands for the start marker in the history that the kernel reads. No token has this id."""


@dataclass(frozen=True, slots=True)
class _ThinkingState:
    """Where a sequence's thinking stands after its first `length` tokens."""

    budget: int
    may_reopen: bool  # not with a grammar, where a marker in the answer is only text
    length: int
    opened: int | None  # the position after the start marker; None outside thinking

    def advanced(self, tokens: np.ndarray, markers: ThinkingMarkers) -> "_ThinkingState":
        """The state after all of `tokens`, whose first `length` this one has read."""
        if self.may_reopen:
            may_be_open = True
        else:
            may_be_open = self.opened is not None and markers.first_end(tokens, self.length) is None
        opened = None
        if may_be_open:
            opened = markers.opened_after(tokens, self.length, self.opened)
        return _ThinkingState(self.budget, self.may_reopen, len(tokens), opened)

    @property
    def deadline(self) -> int:
        """The first position at which the budget can have run out."""
        if self.opened is not None:
            return self.opened + self.budget
        if self.may_reopen:  # the very next token could complete a start marker
            return self.length + 1 + self.budget
        return _NEVER


class ThinkingBudget(SamplerStage):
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
        self._deadlines = np.full(limits.max_num_seqs, _NEVER)  # [slots]
        self._forced_rows: _ForcedRows | None = None
        if markers:
            self._forced_rows = _ForcedRows(markers.end_ids, limits.max_num_samples, device)

    def wanted_by(self, request: Request) -> bool:
        return request.params.thinking_token_budget is not None

    def check(self, request: Request) -> None:
        budget = request.params.thinking_token_budget
        if budget is None:
            return
        if self._markers is None:
            raise ValueError(
                "thinking_token_budget needs a reasoning_parser, or LLM(reasoning_config=...) to "
                "name the markers, because the tokenizer has no <think> and </think> tokens"
            )
        prompt = request.prompt_token_ids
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
        if self._forced_rows:
            self._forced_rows.clear()

    def needs_host(self, step: Step) -> bool:
        return bool(self._states) and bool(self._deadline_reached(step).any())

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        if step.decode_query_len > 1 and self.needs_host(step):
            self._drafts.fetch(step)

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        assert self._markers and self._forced_rows, "a budget needs markers"
        # For each row of logits, how many tokens of the end marker come before it.
        num_written = np.full((len(step.slots), step.decode_query_len), _NOT_FORCED, np.int32)
        rows = np.flatnonzero(self._deadline_reached(step) & scheduler.active_row_mask(step))
        for row in rows.tolist():
            slot = int(step.slots[row])
            committed = scheduler.token_ids[slot, : scheduler.lengths[slot]]
            state = self._states[slot].advanced(committed, self._markers)
            self._states[slot] = state
            self._deadlines[slot] = state.deadline
            tokens = np.concatenate([committed, self._drafts.wait(step)[row]])
            for draft_position in range(step.decode_query_len):
                prefix = tokens[: len(committed) + draft_position]
                if draft_position > 0:
                    state = state.advanced(prefix, self._markers)
                if len(prefix) >= state.deadline:
                    thinking = prefix[state.opened :]
                    num_written[row, draft_position] = self._markers.num_end_ids_written(thinking)
        self._forced_rows.set(num_written.ravel())

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        if self._forced_rows:
            self._forced_rows.apply(self._platform, logits)

    def _deadline_reached(self, step: Step) -> np.ndarray:
        """[rows] Whether the row samples at or past its deadline."""
        last_positions = step.start_positions + step.query_lens
        return step.is_sampling & (last_positions >= self._deadlines[step.slots])


class _ForcedRows:
    """Owns the arguments of the `end_thinking` operation, which matches token ids and not text.

    The host has already decided which rows to force, so the operation gets a made-up history in
    slot 0: a start marker and then the end marker, with a budget of zero. A forced row points to
    that slot, at the position of the end marker's token that it must write next.
    """

    def __init__(self, end_ids: list[int], max_rows: int, device: torch.device) -> None:
        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self._history = tensor([_START_PLACEHOLDER, *end_ids])[None]
        self._budget = tensor([0])
        self._start_marker = tensor([_START_PLACEHOLDER])
        self._end_marker = tensor(end_ids)
        self._slots = tensor([_NOT_FORCED] * max_rows)
        self._positions = tensor([0] * max_rows)
        self._is_set = False

    def set(self, num_written: np.ndarray) -> None:
        """For each row of logits, how many tokens of the end marker it has, or `_NOT_FORCED`."""
        if (num_written == _NOT_FORCED).all():
            return
        self._is_set = True
        host_slots = num_written.clip(max=0)  # 0 if forced, and -1 if not
        host_positions = num_written + 1  # after the start marker
        slots, positions = upload(np.stack([host_slots, host_positions]), self._slots.device)
        self._slots[: len(num_written)].copy_(slots)
        self._positions[: len(num_written)].copy_(positions)

    def clear(self) -> None:
        if self._is_set:
            self._slots.fill_(_NOT_FORCED)
            self._is_set = False

    def apply(self, platform: Platform, logits: Tensor) -> None:
        draws = SampleRows(self._slots[: len(logits)], self._positions[: len(logits)])
        platform.end_thinking(
            logits, draws, self._history, self._budget, self._start_marker, self._end_marker
        )
