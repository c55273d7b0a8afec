"""Structured output: token bitmasks that the host computes while the forward runs."""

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

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.transfer import PinnedRing
from stepgraph.runtime.sampling.draft_tokens import DraftTokens
from stepgraph.runtime.sampling.grammars.compiler import Grammar, GrammarCompiler
from stepgraph.runtime.sampling.grammars.constraint import Constraint
from stepgraph.runtime.sampling.stage import SamplerStage
from stepgraph.runtime.sampling.thinking_markers import ThinkingMarkers
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step

logger = logging.getLogger("stepgraph")


@dataclass(slots=True)
class _GrammarState:
    """How far a running sequence has come: through its thinking, and then through its grammar."""

    constraint: Constraint
    matcher: Any  # llguidance's LLMatcher
    num_consumed: int  # the position of the first token that has not been read
    mask_index: int  # its bitmasks are the `decode_query_len` rows from index * decode_query_len
    is_thinking: bool


class StructuredOutput(SamplerStage):
    """Owns the grammar state of each constrained sequence, and the bitmasks on the device.

    A sequence takes the lowest free mask index, and a step uploads the bitmasks only up to the
    highest index that it uses. An all-zero bitmask makes sampling fail at that position. At a draft
    position, that only makes the step drop the tokens from there on.
    """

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
        """`on_complete` is called with each slot whose grammar allows nothing more but EOS."""
        self._platform = platform
        self._grammars = grammars
        self._vocabulary = grammars.vocabulary
        self._markers = markers
        self._on_complete = on_complete
        self._steps_in_flight = limits.max_steps_in_flight
        self._drafts = DraftTokens(tables)
        shape = (limits.max_num_seqs * limits.verify_query_len, self._vocabulary.mask_words)
        self._bitmasks = torch.empty(shape, dtype=torch.int32, device=device)
        self._mask_index = memory.table()  # [slots] -1 for no grammar
        self._free_mask_indices = list(range(limits.max_num_seqs))  # a heap
        self._states: dict[int, _GrammarState] = {}  # by slot
        self._num_running: collections.Counter[Grammar] = collections.Counter()

    def wanted_by(self, request: Request) -> bool:
        return request.params.structured_outputs is not None

    def check(self, request: Request) -> None:
        if not self.wanted_by(request):
            return
        grammar = self._grammars.grammar(request.params)
        constraint = Constraint(grammar, self._vocabulary, self._markers, request)
        request.feature_state[self] = constraint
        request.constraint = constraint
        for sequence in request.sequences:
            if request.params.stop and sequence.detokenizer:
                sequence.detokenizer.may_stop = functools.partial(
                    constraint.is_complete, sequence.index
                )

    def admit(self, sequence: Sequence) -> None:
        constraint = sequence.request.feature_state.get(self)
        if constraint is None:
            self._mask_index.set(sequence.slot, -1)
            return
        grammar = constraint.grammar
        self._num_running[grammar] += 1
        num_sequences = self._num_running[grammar]
        num_grammars = len(self._num_running)
        matcher = grammar.matcher(self._free_mask_indices[0], num_sequences, num_grammars)
        mask_index = heapq.heappop(self._free_mask_indices)
        self._states[sequence.slot] = _GrammarState(
            constraint=constraint,
            matcher=matcher,
            num_consumed=sequence.prompt_length,
            mask_index=mask_index,
            is_thinking=constraint.thinks_first,
        )
        self._mask_index.set(sequence.slot, mask_index)

    def release(self, slot: int) -> None:
        state = self._states.pop(slot, None)
        if state is None:
            return
        heapq.heappush(self._free_mask_indices, state.mask_index)
        grammar = state.constraint.grammar
        self._num_running[grammar] -= 1
        if not self._num_running[grammar]:
            del self._num_running[grammar]

    def needs_host(self, step: Step) -> bool:
        if not self._states:
            return False
        sampling_slots = step.slots[step.is_sampling].tolist()
        return not self._states.keys().isdisjoint(sampling_slots)

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        """Each draft position needs a bitmask too, so copy the drafts to the host."""
        if step.decode_query_len > 1 and self.needs_host(step):
            self._drafts.fetch(step)

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        sampling_rows = (scheduler.active_row_mask(step) & step.is_sampling).nonzero()[0].tolist()
        slots = step.slots.tolist()
        states = {
            row: self._states[slots[row]] for row in sampling_rows if slots[row] in self._states
        }
        if not states:
            return
        query_len = step.decode_query_len
        bitmasks = self._host_bitmasks.advance()

        answering = {}  # by row, the states that are past their thinking
        for row, state in states.items():
            tokens = scheduler.token_ids[slots[row], : scheduler.lengths[slots[row]]]
            if state.is_thinking:
                self._advance_thinking(state, tokens)
            if state.is_thinking:
                self._fill_thinking_bitmasks(bitmasks, state, tokens, self._drafts.wait(step)[row])
                continue
            state.matcher.consume_tokens(tokens[state.num_consumed :].tolist())
            state.num_consumed = len(tokens)
            answering[row] = state

        self._fill_grammar_bitmasks(bitmasks, answering, step)
        for row, state in answering.items():
            if state.constraint.stop_ids:
                self._allow_stop_ids(bitmasks, state, query_len)
            if not state.matcher.is_stopped():
                continue
            self._on_complete(slots[row])
            if state.matcher.is_error():
                logger.warning("a grammar failed: %s", state.matcher.get_error()[:500])
                bitmasks[state.mask_index * query_len] = 0  # sampling fails for this row alone

        max_index = max(state.mask_index for state in states.values())
        self._host_bitmasks.send((max_index + 1) * query_len)

    def _advance_thinking(self, state: _GrammarState, tokens: np.ndarray) -> None:
        """Read the new tokens as far as the end marker, where the grammar begins."""
        markers = state.constraint.markers
        assert markers, "no sequence thinks without markers"
        thinking_end = markers.first_end(tokens, state.num_consumed)
        state.is_thinking = thinking_end is None
        state.num_consumed = len(tokens) if thinking_end is None else thinking_end

    def _fill_thinking_bitmasks(
        self, bitmasks: np.ndarray, state: _GrammarState, committed: np.ndarray, drafts: np.ndarray
    ) -> None:
        """Allow free text, but no token that ends the sequence or runs past the end marker."""
        markers = state.constraint.markers
        assert markers, "no sequence thinks without markers"
        query_len = len(drafts) + 1
        tokens = np.concatenate([committed, drafts])
        thinking_end = markers.first_end(tokens, len(committed)) if len(drafts) else None
        for draft_position in range(query_len):
            position = len(committed) + draft_position
            bitmask = bitmasks[state.mask_index * query_len + draft_position]
            if position == thinking_end:
                bitmask[:] = 0  # the step keeps nothing past the marker
                return
            forced = markers.forced_token(tokens[:position])
            if forced is not None:
                bitmask[:] = 0
                bitmask.view(np.uint8)[forced // 8] = 1 << (forced % 8)
                continue
            bitmask[:] = self._vocabulary.thinking_mask(markers.end, tokens[:position])
            for token in state.constraint.stop_ids:
                if self._vocabulary.is_special(token) and token not in markers.end_ids:
                    bitmask.view(np.uint8)[token // 8] &= 0xFF ^ (1 << (token % 8))

    def _fill_grammar_bitmasks(
        self, bitmasks: np.ndarray, states: dict[int, _GrammarState], step: Step
    ) -> None:
        """Bitmasks after a draft that the grammar forbids stay stale: that draft is rejected."""
        import llguidance.numpy as guidance

        query_len = step.decode_query_len
        without_drafts = []  # (matcher, its first row of bitmasks)
        with_drafts = {}  # by row; walking the drafts needs a matcher that can roll back
        for row, state in states.items():
            if query_len > 1 and state.constraint.grammar.supports_rollback:
                with_drafts[row] = state
            else:
                without_drafts.append((state.matcher, state.mask_index * query_len))

        if without_drafts:
            guidance.fill_next_token_bitmask_par(self._executor, without_drafts, bitmasks)
            if query_len > 1:
                for _, first_row in without_drafts:
                    bitmasks[first_row + 1] = 0  # the step keeps only its first token
        if with_drafts:
            drafts = self._drafts.wait(step)
            tasks = [
                (state.matcher, state.mask_index * query_len, drafts[row].tolist())
                for row, state in with_drafts.items()
            ]
            guidance.fill_next_token_bitmask_par_with_draft_tokens(self._executor, tasks, bitmasks)

    def _allow_stop_ids(self, bitmasks: np.ndarray, state: _GrammarState, query_len: int) -> None:
        """Allow the request's stop ids wherever the grammar allows EOS."""
        eos = self._vocabulary.eos_ids[0]
        for draft_position in range(query_len):
            bitmask = bitmasks[state.mask_index * query_len + draft_position].view(np.uint8)
            is_long_enough = state.num_consumed + draft_position >= state.constraint.min_length
            if is_long_enough and (bitmask[eos // 8] >> (eos % 8)) & 1:
                for token in state.constraint.stop_ids:
                    bitmask[token // 8] |= 1 << (token % 8)

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        self._platform.mask_tokens(logits, draws, self._bitmasks, self._mask_index.data)

    @functools.cached_property
    def _host_bitmasks(self) -> PinnedRing:
        return PinnedRing(self._bitmasks, self._steps_in_flight)

    @functools.cached_property
    def _executor(self) -> Any:
        """llguidance's thread pool."""
        import llguidance

        num_threads = max(1, min(12, torch.get_num_threads() * 3 // 4))
        return llguidance.LLExecutor(num_threads)
