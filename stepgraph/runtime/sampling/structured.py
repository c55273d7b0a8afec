"""Structured output: masks that the host works out while the forward runs."""

import collections
import functools
import heapq
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.engine.feature import Settle
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.transfer import PinnedRing
from stepgraph.runtime.sampling.draft_tokens import DraftTokens
from stepgraph.runtime.sampling.grammars.compiler import Grammar, GrammarCompiler
from stepgraph.runtime.sampling.grammars.constraint import Constraint
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.runtime.sampling.thinking_markers import ThinkingMarkers
from stepgraph.runtime.scheduler.scheduler import Scheduler, Step

logger = logging.getLogger("stepgraph")


@dataclass(slots=True)
class _Cursor:
    """How far a running sequence has come in its thinking, and then in its grammar."""

    constraint: Constraint
    matcher: Any
    consumed: int  # the position of the first token that it has not seen
    line: int  # of the masks
    thinking: bool


class StructuredOutput(Stage):
    """Owns the masks. Constrained sequences take the lowest free lines, and only those are sent."""

    may_need_host = True

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        limits: Limits,
        device: torch.device,
        grammars: GrammarCompiler,
        markers: ThinkingMarkers | None,
        on_complete: Callable[[int], None],
    ) -> None:
        """`on_complete` hears of each slot whose grammar allows nothing but its end."""
        self._platform = platform
        self._grammars = grammars
        self._vocabulary = grammars.vocabulary
        self._markers = markers
        self._on_complete = on_complete
        self._steps_in_flight = limits.steps_in_flight
        self._drafts = DraftTokens(tables)
        shape = (limits.max_num_seqs * limits.verify_query_len, self._vocabulary.mask_words)
        self._masks = torch.empty(shape, dtype=torch.int32, device=device)
        self._mask_of = memory.table()
        self._free_lines = list(range(limits.max_num_seqs))
        self._cursors: dict[int, _Cursor] = {}
        self._running: collections.Counter[Grammar] = collections.Counter()

    def wanted_by(self, request: Request) -> bool:
        return request.params.structured_outputs is not None

    def check(self, request: Request) -> None:
        if not self.wanted_by(request):
            return
        grammar = self._grammars.grammar(request.params)
        constraint = Constraint(grammar, self._vocabulary, self._markers, request)
        request.feature_state[Constraint] = constraint
        for sequence in request.sequences:
            if request.params.stop and sequence.text:
                sequence.text.may_stop = functools.partial(constraint.is_complete, sequence.index)

    def admit(self, sequence: Sequence) -> None:
        line = -1
        if constraint := sequence.request.feature_state.get(Constraint):
            grammar = constraint.grammar
            self._running[grammar] += 1
            rows = self._running[grammar]
            matcher = grammar.matcher(self._free_lines[0], rows, len(self._running))
            line = heapq.heappop(self._free_lines)
            self._cursors[sequence.slot] = _Cursor(
                constraint, matcher, sequence.prompt_length, line, constraint.thinks_first
            )
        self._mask_of.set(sequence.slot, line)

    def release(self, slot: int) -> None:
        if cursor := self._cursors.pop(slot, None):
            heapq.heappush(self._free_lines, cursor.line)
            grammar = cursor.constraint.grammar
            self._running[grammar] -= 1
            if not self._running[grammar]:
                del self._running[grammar]

    def needs_host(self, step: Step) -> bool:
        drawing = step.slots[step.is_sampling].tolist() if self._cursors else ()
        return not self._cursors.keys().isdisjoint(drawing)

    def before_forward(self, step: Step, settle: Settle) -> None:
        """Each draft needs a mask too, so they are fetched while the forward is queued."""
        if step.decode_query_len > 1 and self.needs_host(step):
            self._drafts.fetch(step)

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        drawing = (scheduler.still_running(step) & step.is_sampling).nonzero()[0].tolist()
        slots = step.slots.tolist()
        cursors = {row: self._cursors[slots[row]] for row in drawing if slots[row] in self._cursors}
        if not cursors:
            return
        masks = self._ring.advance()
        answering = {}
        for row, cursor in cursors.items():
            tokens = scheduler.token_ids[slots[row], : scheduler.lengths[slots[row]]]
            if cursor.thinking:
                self._follow_thinking(cursor, tokens)
            if cursor.thinking:
                self._fill_thinking(masks, cursor, tokens, self._drafts.wait(step)[row])
                continue
            cursor.matcher.consume_tokens(tokens[cursor.consumed :].tolist())
            cursor.consumed = len(tokens)
            answering[row] = cursor
        self._fill(masks, answering, step)
        for row, cursor in answering.items():
            if cursor.constraint.stop_ids:
                self._allow_stop_ids(masks, cursor, step.decode_query_len)
            if not cursor.matcher.is_stopped():
                continue
            self._on_complete(slots[row])
            if cursor.matcher.is_error():
                logger.warning("a grammar failed: %s", cursor.matcher.get_error()[:500])
                masks[cursor.line * step.decode_query_len] = 0  # the draw fails this row alone
        self._ring.send(
            (1 + max(cursor.line for cursor in cursors.values())) * step.decode_query_len
        )

    def _follow_thinking(self, cursor: _Cursor, tokens: np.ndarray) -> None:
        assert self._markers, "nothing thinks without them"
        end = self._markers.first_end(tokens, cursor.consumed)
        cursor.thinking = end is None
        cursor.consumed = len(tokens) if end is None else end

    def _fill_thinking(
        self, masks: np.ndarray, cursor: _Cursor, known: np.ndarray, drafts: np.ndarray
    ) -> None:
        assert self._markers, "nothing thinks without them"
        width = len(drafts) + 1
        tokens = np.concatenate([known, drafts])
        end = self._markers.first_end(tokens, len(known)) if len(drafts) else None
        for place in range(width):
            position = len(known) + place
            mask = masks[cursor.line * width + place]
            if position == end:
                mask[:] = 0  # this draw fails, so the step keeps nothing past the marker
                return
            mask[:] = self._vocabulary.thinking_mask(self._markers.end, tokens[:position])
            for token in cursor.constraint.stop_ids:
                if self._vocabulary.is_special(token) and token not in self._markers.end_ids:
                    mask.view(np.uint8)[token // 8] &= 255 ^ 1 << token % 8

    def _fill(self, masks: np.ndarray, cursors: dict[int, _Cursor], step: Step) -> None:
        """Masks after a draft that the grammar forbids are left stale: that draft is never kept."""
        import llguidance.numpy as guidance

        width = step.decode_query_len
        ahead = {
            row: x for row, x in cursors.items() if width > 1 and x.constraint.grammar.takes_back
        }
        if plain := [(x.matcher, x.line * width) for row, x in cursors.items() if row not in ahead]:
            guidance.fill_next_token_bitmask_par(self._threads, plain, masks)
            for _, line in plain if width > 1 else ():
                masks[line + 1] = 0  # the draw after the first draft fails, so none is kept
        if ahead:
            drafts = self._drafts.wait(step)
            jobs = [(x.matcher, x.line * width, drafts[row].tolist()) for row, x in ahead.items()]
            guidance.fill_next_token_bitmask_par_with_draft_tokens(self._threads, jobs, masks)

    def _allow_stop_ids(self, masks: np.ndarray, cursor: _Cursor, width: int) -> None:
        """Wherever EOS may end the value, so may they."""
        eos = self._vocabulary.eos_ids[0]
        for place in range(width):
            mask = masks[cursor.line * width + place].view(np.uint8)
            may_end = cursor.consumed + place >= cursor.constraint.min_length
            if may_end and mask[eos // 8] >> eos % 8 & 1:
                for token in cursor.constraint.stop_ids:
                    mask[token // 8] |= 1 << token % 8

    def apply(self, scores: Tensor, draws: Draws) -> None:
        self._platform.mask_tokens(scores, draws, self._masks, self._mask_of.data)

    @functools.cached_property
    def _ring(self) -> PinnedRing:
        return PinnedRing(self._masks, self._steps_in_flight)

    @functools.cached_property
    def _threads(self) -> Any:
        import llguidance

        return llguidance.LLExecutor(max(1, min(12, torch.get_num_threads() * 3 // 4)))
