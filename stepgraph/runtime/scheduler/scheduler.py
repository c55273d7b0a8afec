"""Continuous batching: which sequences each step runs, and how many tokens of each."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from stepgraph.kernels.host_math import cdiv
from stepgraph.metrics import SharedPrefixStats
from stepgraph.runtime.cache.block_pool import BlockPool
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.coordinator import KVCacheCoordinator, PrefixHit
from stepgraph.runtime.cache.recurrent import RecurrentStateManager
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.scheduler.kv_connector import KVConnectorScheduler
from stepgraph.runtime.scheduler.prefill_gate import PrefillGate
from stepgraph.runtime.scheduler.shared_prefixes import PrefixPlan, SharedPrefixPlanner
from stepgraph.runtime.scheduler.step import AdmittedSequence, Step
from stepgraph.runtime.scheduler.waiting_queue import WaitingQueue

_EXTERNAL_TOKENS_PER_BUDGET_TOKEN = 8
"""Tokens from a KV connector use up the token budget at this rate, which bounds a step's loads."""


class SlotHooks(Protocol):
    """The hooks of a `Feature` that keeps something for each slot."""

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        """With False the sequence is deferred, until a `release` returns True."""

    def release(self, slot: int) -> bool | None: ...


class Scheduler:
    """Owns the waiting queue, the slots, the block tables and the host's copy of the tokens.

    A sequence keeps one slot from admission until it finishes or is preempted. State is kept in
    arrays indexed by slot, so a decode step costs the same few NumPy calls whatever its size.
    Each step takes the decoding sequences first, and spends the rest of its token budget on
    prefill chunks, in the order of the `WaitingQueue`.

    Running ahead of the device. `schedule` does not wait for the outputs of earlier steps. It
    needs only lengths, because the device keeps the tokens that it samples and feeds them to the
    next step itself. So it assumes that every row in flight gains a token and that every draft is
    accepted. When a step's outputs arrive, `rollback_rejected_drafts` corrects the lengths, and
    `append_tokens` records the tokens. A sequence may by then have finished or been preempted
    with rows still in flight: `active_row_mask` tells which outputs to discard.

    Preemption. When the decoding sequences need more blocks than are free, the running sequence
    of the lowest priority that started last gives up its slot and blocks, and waits again.
    Nothing is swapped out. On readmission its prompt and output are recomputed as one prefill,
    except for what is still in the prefix cache. A step that preempts admits nothing.
    """

    def __init__(
        self,
        cache_config: KVCacheConfig,
        num_blocks: int,
        slot_hooks: Iterable[SlotHooks] = (),
        draft_policy: DraftLengthPolicy | None = None,
        connector: KVConnectorScheduler | None = None,
        prefix_planner: SharedPrefixPlanner | None = None,
        num_states: int = 0,
        prefill_gate: PrefillGate | None = None,
    ) -> None:
        """`num_states` counts the entries for recurrent state."""
        limits = cache_config.limits
        self.limits = limits
        self.draft_policy = draft_policy
        self.num_preemptions = 0
        self.prefix_stats = SharedPrefixStats()
        self.token_ids = np.zeros((limits.max_num_seqs, limits.token_table_width), np.int32)
        self._cache_config = cache_config
        self._slot_hooks = list(slot_hooks)
        self._connector = connector
        self._prefix_planner = prefix_planner
        self._num_states = num_states
        self._prefill_gate = prefill_gate
        self._num_admissions = 0
        self._reset(num_blocks)

    def _reset(self, num_blocks: int) -> None:
        num_slots = self.limits.max_num_seqs
        self._cache = KVCacheCoordinator(self._cache_config, num_blocks, self._num_states)
        self.running: dict[int, Sequence] = {}
        """By slot."""
        self.lengths = np.zeros(num_slots, np.int32)
        """Tokens that the host has seen, which are those in `token_ids`."""
        self._optimistic_lengths = np.zeros(num_slots, np.int32)
        """`lengths`, plus the most tokens that the steps in flight can add."""
        self._max_lengths = np.zeros(num_slots, np.int32)
        """A slot decodes while it is shorter than this. 0 while it is free or prefilling."""
        self._num_computed = np.zeros(num_slots, np.int32)
        """Tokens in the KV cache once the steps in flight have run, if all drafts are accepted."""
        self._num_drafts_in_flight = np.zeros(num_slots, np.int32)
        self._capacity = np.zeros(num_slots, np.int32)
        """Tokens that the slot's blocks have room for."""
        self._admission_ids = np.zeros(num_slots, np.int64)
        """Unique to each admission. 0 while the slot is free."""
        self._free_slots = list(reversed(range(num_slots)))
        self._prefilling_slots: list[int] = []
        self._waiting = WaitingQueue(self.limits)
        self._deferred: list[Sequence] = []
        if self._prefix_planner:
            self._prefix_planner.reset()

    @property
    def pool(self) -> BlockPool:
        return self._cache.pool

    @property
    def states(self) -> RecurrentStateManager | None:
        return self._cache.states

    def reset_prefix_cache(self) -> None:
        self._cache.reset_prefix_cache()

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        if self._prefill_gate:
            self._prefill_gate.expect(sequence)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run now."""
        preemptions_before = self.num_preemptions
        slots = self._schedule_decodes()
        num_decodes = len(slots)
        num_tokens = num_decodes
        query_lens = np.ones(num_decodes, np.int32)
        states = self._cache.states
        if states:
            for slot in states.slots_at_output_snapshot(slots, self._num_computed[slots]):
                states.schedule_output_snapshot(slot, int(self._num_computed[slot]))
                self._cache_output_snapshot(self.running[slot])

        admitted: list[AdmittedSequence] = []
        if self._prefilling_slots or self._waiting:
            may_admit = self.num_preemptions == preemptions_before
            token_budget = self.limits.max_num_batched_tokens - num_decodes
            chunks, admitted = self._schedule_prefills(token_budget, may_admit)
            if chunks:
                slots = np.concatenate([slots, list(chunks)])
                query_lens = np.concatenate([query_lens, list(chunks.values())], dtype=np.int32)
                num_tokens += sum(chunks.values())
        if not num_tokens:
            return None

        decode_query_len = 1
        if self.draft_policy:
            only_decodes = num_decodes == len(slots)
            decode_query_len = self.draft_policy.next_query_len(len(self.running), only_decodes)
        if decode_query_len > 1:
            query_lens = self._schedule_drafts(slots, decode_query_len)
            num_tokens = int(query_lens.sum())

        # Advance as if the step had run. A row samples if it reaches its sequence's last token.
        start_positions = self._num_computed[slots]
        end_positions = start_positions + query_lens
        lengths = self._optimistic_lengths[slots]
        self._num_computed[slots] = end_positions
        self._optimistic_lengths[slots] = np.maximum(lengths, end_positions + 1)
        return Step(
            slots=slots,
            start_positions=start_positions,
            query_lens=query_lens,
            is_sampling=end_positions >= lengths,
            admission_ids=self._admission_ids[slots],
            num_decodes=num_decodes,
            num_tokens=num_tokens,
            admitted=admitted,
            new_blocks=self._cache.take_updates(),
            decode_query_len=decode_query_len,
            prefix_plan=self._plan_shared_prefixes(slots[:num_decodes], decode_query_len),
            state_updates=states.finish_step() if states else None,
        )

    def active_row_mask(self, step: Step) -> np.ndarray:
        """[num_rows] Whether the row's sequence has kept its slot since the step was scheduled."""
        return self._admission_ids[step.slots] == step.admission_ids

    def rollback_rejected_drafts(
        self, step: Step, num_sampled: np.ndarray, num_drafts: np.ndarray
    ) -> None:
        """Correct the optimistic lengths, and the step's start positions, from its outputs.

        Both arrays are [num_rows]. `num_sampled` counts a row's accepted drafts and the token
        after them. Call this before the step's tokens are appended.
        """
        active = self.active_row_mask(step)
        decode_rows = active[: step.num_decodes].nonzero()[0]
        step.start_positions[decode_rows] = self.lengths[step.slots[decode_rows]] - 1
        if self.draft_policy and step.decode_query_len > 1:
            slots = step.slots[active]
            query_lens = step.query_lens[active]
            num_unused = query_lens - num_sampled[active]
            self._optimistic_lengths[slots] -= num_unused
            self._num_computed[slots] -= num_unused
            self._num_drafts_in_flight[slots] -= query_lens - 1
            self.draft_policy.observe(num_drafts[active], num_sampled[active])

    def append_tokens(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Append one sampled token to each of `slots`."""
        lengths = self.lengths[slots]
        self.token_ids[slots, lengths] = tokens
        self.lengths[slots] = lengths + 1

    def get_token_ids(self, sequence: Sequence) -> np.ndarray:
        """The prompt and the output so far, whether or not the sequence holds a slot."""
        slot = sequence.slot
        return sequence.tokens if slot < 0 else self.token_ids[slot, : self.lengths[slot]]

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's slot and blocks. Its full blocks stay in the prefix cache.

        Steps in flight may still write to the blocks. That is safe: the device runs steps in order,
        and they write only past the tokens that the host has seen.
        """
        slot = sequence.slot
        if slot < 0:
            return  # a finished sequence is dropped when it reaches the front of the queue
        sequence.tokens = self.get_token_ids(sequence).copy()
        self._cache_output_blocks(sequence)
        self._cache_output_snapshot(sequence)
        self._cache.release(sequence)
        if self._prefix_planner:
            self._prefix_planner.remove(slot)
        self._free_slot(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        slot = sequence.slot
        sequence.slot = -1
        del self.running[slot]
        self._max_lengths[slot] = 0
        self._admission_ids[slot] = 0
        self._num_drafts_in_flight[slot] = 0
        self._free_slots.append(slot)
        if slot in self._prefilling_slots:
            self._prefilling_slots.remove(slot)
        may_fit_now = [hooks.release(slot) for hooks in self._slot_hooks]
        if any(may_fit_now):
            while self._deferred:
                self.add(self._deferred.pop())

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Drop all state but the tokens, and requeue `sequences`: a step may have been cut off."""
        for sequence in self.running.values():
            sequence.tokens = self.get_token_ids(sequence).copy()
        for slot in range(self.limits.max_num_seqs):
            for hooks in self._slot_hooks:
                hooks.release(slot)
        self._reset(self.pool.num_blocks)
        for sequence in sequences:
            sequence.slot = -1
            sequence.blocks = []
            self.add(sequence)

    def _schedule_decodes(self) -> np.ndarray:
        """The slots that decode. Each gets room for one more token, by preemption if need be."""
        if not self.running:
            return np.zeros(0, np.intp)
        num_groups = self._cache.num_growing_groups
        num_stages = self.limits.num_pipeline_stages
        while True:
            (slots,) = (self._optimistic_lengths < self._max_lengths).nonzero()
            if num_stages > 1:
                # In a pipeline, a sequence waits for its token to come back from the last stage.
                has_last_token = self.lengths[slots] == self._optimistic_lengths[slots]
                microbatch_size = cdiv(len(self.running), num_stages)
                slots = slots[has_last_token][:microbatch_size]
            num_computed = self._num_computed[slots]
            full_slots = slots[num_computed == self._capacity[slots]]
            growing = [self.running[slot] for slot in full_slots.tolist()]
            if self._cache.frees_blocks:
                for sequence in growing:
                    self._free_blocks_outside_window(sequence)
            if len(growing) * num_groups <= self.pool.num_free:
                break
            self._preempt(max(self.running.values(), key=lambda sequence: sequence.order))

        if growing:
            self._cache.append_block_to_each(growing)
            self._capacity[full_slots] += self.limits.block_size
        # Longest first: attention starts rows in this order, and would wait for a late long one.
        return slots[(-num_computed).argsort(kind="stable")]

    def _schedule_drafts(self, slots: np.ndarray, decode_query_len: int) -> np.ndarray:
        """Allocate room for drafts, and return each row's query length.

        Drafts stop at a sequence's maximum length, and never cause a preemption.
        """
        block_size = self.limits.block_size
        num_computed = self._num_computed[slots]
        tokens_left = self._max_lengths[slots] - self._optimistic_lengths[slots]
        ends = num_computed + np.minimum(decode_query_len, tokens_left)
        for row in (ends > self._capacity[slots]).nonzero()[0].tolist():
            sequence = self.running[slots[row]]
            end = int(ends[row])
            if self._cache.frees_blocks:
                self._free_blocks_outside_window(sequence)
            if self._cache.grow(sequence, end):
                self._capacity[sequence.slot] = self.limits.blocks_for(end) * block_size
        query_lens = np.minimum(ends, self._capacity[slots]) - num_computed
        self._num_drafts_in_flight[slots] += query_lens - 1
        return query_lens

    def _plan_shared_prefixes(self, slots: np.ndarray, query_len: int) -> PrefixPlan | None:
        """`slots` are the step's decode rows, which have been advanced past it."""
        if not len(slots):
            return None
        plan = self._prefix_planner.plan(slots, query_len) if self._prefix_planner else None
        self.prefix_stats.decode_kv_tokens += int(self._num_computed[slots].sum())
        if plan:
            self.prefix_stats.saved_tokens += plan.saved_tokens
        return plan

    def _free_blocks_outside_window(self, sequence: Sequence) -> None:
        """Let the cache free the blocks that are not needed even if all drafts are rejected."""
        self._cache_output_blocks(sequence)  # now, since they are gone when the sequence ends
        slot = sequence.slot
        position = int(self._num_computed[slot] - self._num_drafts_in_flight[slot])
        self._cache.remove_skipped_blocks(sequence, position)

    def _cache_output_blocks(self, sequence: Sequence) -> None:
        """Add the output's full blocks to the prefix cache. The prompt's were added in prefill."""
        if sequence.request.salt is None:
            return
        tokens = self.get_token_ids(sequence)
        tokens = tokens[: max(1, len(tokens) - self._cache_config.output_lag)]
        num_hashed = len(sequence.block_hashes) * self.limits.block_size
        end = len(tokens)
        if self._num_drafts_in_flight[sequence.slot]:
            end -= 1  # a draft's NaN can still spread to the last token's keys and values
        end = min(end, int(self._num_computed[sequence.slot]))
        hashed_tokens = tokens[: end + self._cache_config.hash_lookahead]
        self._cache.cache_blocks(sequence, hashed_tokens, num_hashed, end)
        # The step that computes the last token may not have been launched yet.
        self._save_to_connector(sequence, num_hashed, min(end, len(tokens) - 1), after_step=False)

    def _cache_output_snapshot(self, sequence: Sequence) -> None:
        """Add the output's snapshot to the prefix cache, if the device has written one."""
        states = self._cache.states
        slot = sequence.slot
        if states and states.has_written_output_snapshot(slot, int(self.lengths[slot])):
            self._cache_output_blocks(sequence)
            states.cache_output_snapshot(sequence, int(self._num_computed[slot]))

    def _save_to_connector(
        self, sequence: Sequence, start: int, end: int, after_step: bool
    ) -> None:
        """Offer the connector the blocks that the tokens from `start` to `end` complete."""
        if self._connector:
            full = slice(start // self.limits.block_size, end // self.limits.block_size)
            hashes = sequence.block_hashes[full]
            self._connector.schedule_saves(hashes, sequence.blocks[0][full], after_step)

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        self.add(sequence)
        self.num_preemptions += 1
        sequence.request.metrics.num_preemptions += 1

    def _schedule_prefills(
        self, token_budget: int, may_admit: bool
    ) -> tuple[dict[int, int], list[AdmittedSequence]]:
        """Chunked prefill. Returns each chunk's length by slot, and the sequences admitted."""
        chunks: dict[int, int] = {}
        admitted: list[AdmittedSequence] = []
        postponed: list[Sequence] = []
        while token_budget:
            must_advance = token_budget == self.limits.max_num_batched_tokens  # the step is empty
            if not self._prefilling_slots:
                if not may_admit:
                    break
                scheduled = self._admit_next(token_budget, postponed, must_advance)
                if scheduled is None:
                    break
                must_advance = True
                admitted.append(scheduled)
                # Loading from the connector takes budget, but none that this prompt itself needs.
                num_uncached = scheduled.sequence.prefill_length - scheduled.cached_tokens
                load_cost = scheduled.num_external_tokens // _EXTERNAL_TOKENS_PER_BUDGET_TOKEN
                token_budget = max(token_budget - load_cost, min(token_budget, num_uncached))

            slot = self._prefilling_slots[0]
            sequence = self.running[slot]
            start = int(self._num_computed[slot])
            end = min(start + token_budget, sequence.prefill_length)
            if self._prefill_gate and self.limits.chunked_prefill:
                required_end = start + 1 if must_advance else 0
                end = self._prefill_gate.limit_chunk(sequence, start, end, required_end)
                if end == start:
                    break
            if self._cache.frees_blocks:  # otherwise all blocks were allocated on admission
                self._cache.remove_skipped_blocks(sequence, start)
                if not self._cache.grow(sequence, end):
                    break  # wait until a decoding sequence ends, or preempts this one
            chunks[slot] = end - start
            token_budget -= end - start
            # Other rows of this step may share these blocks: a layer writes the keys and values of
            # the whole step before it reads any.
            self._cache.cache_blocks(sequence, sequence.tokens, start, end)
            self._save_to_connector(sequence, start, end, after_step=True)
            if self._cache.states:
                self._cache.states.schedule_prefill(sequence, start, end)
            if end == sequence.prefill_length:
                self._prefilling_slots.pop(0)
                self._max_lengths[slot] = sequence.max_length
            else:
                break  # a step has one row for each sequence
        for sequence in postponed:
            self.add(sequence)
        return chunks, admitted

    def _admit_next(
        self, token_budget: int, postponed: list[Sequence], must_advance: bool
    ) -> AdmittedSequence | None:
        """Admit the next waiting sequence. If it does not fit, no other may go first.

        One that can start from a snapshot in the next step goes to `postponed`, and has a slot
        kept for it.
        """
        states = self._cache.states
        max_running = states.max_running if states else self.limits.max_num_seqs
        while self._waiting and len(self.running) + len(postponed) < max_running:
            sequence = self._waiting.peek()
            if sequence.finish_reason:
                self._waiting.remove(sequence, is_admitted=False)
                continue
            # The last token is always computed: its logits are needed.
            max_cached_tokens = min(sequence.prefill_length - 1, sequence.max_cached_tokens)
            hit = self._cache.find_prefix(sequence, max_cached_tokens)
            if states and states.should_wait(
                sequence.block_hashes, hit.num_blocks, hit.num_matched
            ):
                if not sequence.order.is_new:  # nothing overtakes a preempted sequence
                    return None
                self._waiting.remove(sequence, is_admitted=False)
                postponed.append(sequence)
                continue
            if not self._fits(sequence, hit, token_budget):
                return None
            if self._is_gated(sequence, hit, token_budget, must_advance):
                return None
            if self._connector and self.running:  # with nothing to run, waiting costs nothing
                hashes = self._hashes_to_load(sequence, hit, max_cached_tokens)
                if not self._connector.can_load(hashes):
                    return None
            if self._reserve_slot(sequence):
                return self._admit(sequence, hit, max_cached_tokens)
        return None

    def _is_gated(
        self, sequence: Sequence, hit: PrefixHit, token_budget: int, must_advance: bool
    ) -> bool:
        """Whether the prefill gate leaves this step no first chunk of the sequence."""
        if self._prefill_gate is None:
            return False
        start = hit.num_blocks * self.limits.block_size
        end = min(start + token_budget, sequence.prefill_length)
        min_end = start + 1 if self.limits.chunked_prefill else end
        required_end = min_end if must_advance else 0
        return self._prefill_gate.limit_chunk(sequence, start, end, required_end) < min_end

    def _reserve_slot(self, sequence: Sequence) -> bool:
        """Take it off the waiting queue. If a feature has no room for it yet, it is deferred."""
        slot = self._free_slots[-1]
        is_reserved = all(hooks.reserve(sequence, slot) for hooks in self._slot_hooks)
        self._waiting.remove(sequence, is_admitted=is_reserved)
        if not is_reserved:
            self._deferred.append(sequence)
        return is_reserved

    def _hashes_to_load(self, sequence: Sequence, hit: PrefixHit, max_tokens: int) -> list[bytes]:
        return sequence.block_hashes[hit.num_blocks : max_tokens // self.limits.block_size]

    def _fits(self, sequence: Sequence, hit: PrefixHit, token_budget: int) -> bool:
        # Blocks to leave free, so that the next step need not preempt.
        watermark = len(self.running) // 4 if self._cache.num_growing_groups else 0
        if self._cache.num_blocks_needed(sequence, hit) + watermark > self.pool.num_free:
            return False
        states = self._cache.states
        if states and not states.has_room(sequence.block_hashes, hit.num_blocks):
            return False
        num_cached = hit.num_blocks * self.limits.block_size
        return self.limits.chunked_prefill or sequence.prefill_length - num_cached <= token_budget

    def _admit(
        self, sequence: Sequence, hit: PrefixHit, max_cached_tokens: int
    ) -> AdmittedSequence:
        """Give a sequence its slot and blocks."""
        if self.draft_policy and not self.running:
            self.draft_policy.reset_backoff()
        block_size = self.limits.block_size
        length = len(sequence.tokens)
        num_hit_blocks = hit.num_blocks
        num_hit_tokens = num_hit_blocks * block_size

        slot = self._free_slots.pop()
        self.token_ids[slot, :length] = sequence.tokens
        self.lengths[slot] = length
        self._optimistic_lengths[slot] = length
        self._capacity[slot] = self.limits.blocks_for(length) * block_size
        self._num_admissions += 1
        self._admission_ids[slot] = self._num_admissions
        sequence.mark_started(self._num_admissions)
        self._prefilling_slots.append(slot)
        sequence.slot = slot
        self.running[slot] = sequence
        self._cache.admit(sequence, hit)
        if self._prefix_planner:
            self._prefix_planner.add(sequence)

        num_cached = num_hit_tokens
        if self._connector:
            hashes = self._hashes_to_load(sequence, hit, max_cached_tokens)
            num_loaded = self._connector.schedule_loads(hashes, sequence.blocks[0][num_hit_blocks:])
            num_cached += num_loaded * block_size
            self._cache.cache_blocks(sequence, sequence.tokens, num_hit_tokens, num_cached)
            self._save_to_connector(sequence, 0, num_cached, after_step=True)
        self._num_computed[slot] = num_cached
        return AdmittedSequence(
            sequence, cached_tokens=num_cached, num_external_tokens=num_cached - num_hit_tokens
        )
