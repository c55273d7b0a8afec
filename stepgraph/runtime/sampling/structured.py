"""Structured output: masks that the host works out while the forward runs."""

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
from stepgraph.runtime.features import Settle
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.packet import SequenceTables
from stepgraph.runtime.requests import Request, Sequence
from stepgraph.runtime.sampling.grammars import Grammar, GrammarCompiler
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.runtime.scheduler import Scheduler, Step
from stepgraph.runtime.slot_memory import SlotMemory
from stepgraph.runtime.transfer import Arrival, Ring, download, upload

logger = logging.getLogger("stepgraph")


@dataclass(slots=True)
class _Cursor:
    grammar: Grammar
    matcher: Any
    consumed: int  # the position of the first token that the matcher has not seen
    line: int  # of the masks


class StructuredOutput(Stage):
    """Constrained sequences take the lowest free lines of the masks, and only those are sent."""

    may_need_host = True

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        limits: Limits,
        device: torch.device,
        grammars: GrammarCompiler,
        on_complete: Callable[[int], None],
    ) -> None:
        """`on_complete` hears of each slot whose grammar allows nothing but its end."""
        self._platform, self._grammars, self._on_complete = platform, grammars, on_complete
        self._tables, self._steps_in_flight = tables, limits.steps_in_flight
        self._drafts: tuple[np.ndarray, Arrival] | None = None
        shape = (limits.max_num_seqs * limits.width, -(-limits.vocab_size // 32))
        self._masks = torch.empty(shape, dtype=torch.int32, device=device)
        self._mask_of = memory.table()
        self._free_lines = list(range(limits.max_num_seqs))
        self._cursors: dict[int, _Cursor] = {}

    def wanted_by(self, request: Request) -> bool:
        return request.params.structured_outputs is not None

    def check(self, request: Request) -> None:
        if structure := request.params.structured_outputs:
            request.prepared[self] = self._grammars.grammar(structure)

    def admit(self, sequence: Sequence) -> None:
        line = -1
        if self.wanted_by(sequence.request):
            grammar = sequence.request.prepared[self]
            matcher = grammar.matcher(self._free_lines[0])
            line = heapq.heappop(self._free_lines)
            self._cursors[sequence.slot] = _Cursor(grammar, matcher, sequence.prompt_length, line)
        self._mask_of.set(sequence.slot, line)

    def release(self, slot: int) -> None:
        if cursor := self._cursors.pop(slot, None):
            heapq.heappush(self._free_lines, cursor.line)

    def needs_host(self, step: Step) -> bool:
        drawing = step.slots[step.draws].tolist() if self._cursors else ()
        return not self._cursors.keys().isdisjoint(drawing)

    def before_forward(self, step: Step, settle: Settle) -> None:
        """Each draft needs a mask too, so they are fetched while the forward is queued."""
        if step.width > 1 and self.needs_host(step):
            state = self._tables.state
            slots = upload(step.slots, state.tokens.device)[:, None]
            places = state.length[slots] + torch.arange(step.width - 1, device=slots.device)
            drafts = state.tokens[slots, places.clamp(max=state.tokens.shape[1] - 1)]
            self._drafts = download(drafts), Arrival(slots.device)

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        drawing = (scheduler.still_running(step) & step.draws).nonzero()[0].tolist()
        slots = step.slots.tolist()
        cursors = {row: self._cursors[slots[row]] for row in drawing if slots[row] in self._cursors}
        if not cursors:
            return
        for row, cursor in cursors.items():
            end = int(scheduler.known[slots[row]])
            new_tokens = scheduler.history[slots[row], cursor.consumed : end]
            cursor.matcher.consume_tokens(new_tokens.tolist())
            cursor.consumed = end
        masks = self._ring.advance()
        self._fill(masks, cursors, step.width)
        for row, cursor in cursors.items():
            if not cursor.matcher.is_stopped():
                continue
            self._on_complete(slots[row])
            if cursor.matcher.is_error():
                logger.warning("a grammar failed: %s", cursor.matcher.get_error()[:500])
                masks[cursor.line * step.width] = 0  # the draw fails this row alone
        self._ring.send((1 + max(cursor.line for cursor in cursors.values())) * step.width)

    def _fill(self, masks: np.ndarray, cursors: dict[int, _Cursor], width: int) -> None:
        """Masks after a draft that the grammar forbids are left stale: that draft is never kept."""
        import llguidance.numpy as guidance

        ahead = {row: x for row, x in cursors.items() if width > 1 and x.grammar.takes_back}
        if plain := [(x.matcher, x.line * width) for row, x in cursors.items() if row not in ahead]:
            guidance.fill_next_token_bitmask_par(self._threads, plain, masks)
            for _, line in plain if width > 1 else ():
                masks[line + 1] = 0  # the draw after the first draft fails, so none is kept
        if ahead:
            assert self._drafts, "before_forward has asked for them"
            drafts, arrival = self._drafts
            arrival.wait()
            jobs = [(x.matcher, x.line * width, drafts[row].tolist()) for row, x in ahead.items()]
            guidance.fill_next_token_bitmask_par_with_draft_tokens(self._threads, jobs, masks)

    def apply(self, scores: Tensor, draws: Draws) -> None:
        self._platform.mask_tokens(scores, draws, self._masks, self._mask_of.data)

    @functools.cached_property
    def _ring(self) -> Ring:
        return Ring(self._masks, self._steps_in_flight)

    @functools.cached_property
    def _threads(self) -> Any:
        import llguidance

        return llguidance.LLExecutor(max(1, min(12, torch.get_num_threads() * 3 // 4)))
