"""Deciding what each step computes, without waiting to see what earlier steps sampled.

A sequence keeps one slot from admission until it finishes or is preempted. All state is in arrays
by slot, so a decode step costs the same few NumPy calls whatever its size.

While steps with drafts are in flight, lengths are those that they would reach if all were kept.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stepgraph.runtime.cache.block_pool import BlockPool
from stepgraph.runtime.cache.block_tables import BlockTables, Cells
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy


@dataclass(frozen=True, slots=True)
class ScheduledSequence:
    sequence: Sequence
    cached_tokens: int
    restored_tokens: int  # those of them that come from the store


@dataclass(frozen=True, slots=True)
class Step:
    """Arrays go by row. Decode rows come first, longest first, and prompt chunks follow."""

    slots: np.ndarray
    start_positions: (
        np.ndarray
    )  # the position of the row's first token; too high at worst, until landed
    query_lens: np.ndarray  # with room for drafts
    is_sampling: np.ndarray  # whether the row samples a token
    admission_ids: np.ndarray  # which admission to the slot the row belongs to
    num_decodes: int
    num_tokens: int
    admitted: list[ScheduledSequence]
    new_blocks: Cells | None
    decode_query_len: int = (
        1  # above 1, all rows decode, and each has so many places for a token and drafts
    )

    @property
    def shape(self) -> tuple[int, int, bool, int]:
        """Tokens, rows, whether all of them decode, and width."""
        return (
            self.num_tokens,
            len(self.slots),
            self.num_decodes == len(self.slots),
            self.decode_query_len,
        )

    def chunks(self) -> Iterator[tuple[int, int, int, int]]:
        """Of each row that does not decode: slot, first token in the step, position and count."""
        first = self.num_decodes
        columns = (x[first:].tolist() for x in (self.slots, self.start_positions, self.query_lens))
        for slot, start, count in zip(*columns, strict=True):
            yield slot, first, start, count
            first += count


class BlockStore(Protocol):
    """Keeps blocks outside the cache, which then has one group. `blocks` may be the longer list."""

    def restore(self, hashes: list[bytes], blocks: list[int]) -> int:
        """How many of the first blocks it will have filled before the step's forward."""

    def offer(self, hashes: list[bytes], blocks: list[int], by_this_step: bool) -> None:
        """They are whole: already, or once the step that is being scheduled has run."""


_RESTORED_FOR_A_TOKEN = 8
"""So many restored tokens count as one of a step's, which bounds what a step loads."""


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        num_blocks: int,
        on_release: Callable[[int], bool] = lambda slot: False,
        draft_policy: DraftLengthPolicy | None = None,
        reserve: Callable[[Sequence, int], bool] = lambda sequence, slot: True,
        store: BlockStore | None = None,
    ) -> None:
        """Sequences that `reserve` turns away wait until `on_release` returns True."""
        self.limits, self._on_release, self.draft_policy = limits, on_release, draft_policy
        self._reserve, self._store = reserve, store
        self._slides = any(limits.windows)
        self.num_preemptions = self._num_admissions = 0
        self.token_ids = np.zeros((limits.max_num_seqs, limits.token_table_width), np.int32)
        self._start_empty(num_blocks)

    def _start_empty(self, num_blocks: int) -> None:
        slots = self.limits.max_num_seqs
        self._tables = BlockTables(self.limits, num_blocks)
        self.running: dict[int, Sequence] = {}
        self.lengths = np.zeros(slots, np.int32)  # tokens in `history`
        self._length = np.zeros(slots, np.int32)  # those, and the ones in flight
        self._limit = np.zeros(slots, np.int32)  # 0 while the slot is free or prefilling
        self._computed = np.zeros(slots, np.int32)
        self._unsure = np.zeros(slots, np.int32)  # drafts in flight
        self._capacity = np.zeros(slots, np.int32)  # tokens that its blocks hold
        self._admission_ids = np.zeros(slots, np.int64)
        self._free_slots = list(reversed(range(slots)))
        self._prefilling: list[int] = []
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []
        self._set_aside: list[Sequence] = []

    @property
    def pool(self) -> BlockPool:
        return self._tables.pool

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (sequence.order, sequence))

    def schedule(self) -> Step | None:
        preemptions = self.num_preemptions
        slots = self._schedule_decodes()
        num_decodes = num_tokens = len(slots)
        counts = np.ones(num_decodes, np.int32)
        admitted: list[ScheduledSequence] = []
        if self._prefilling or self._waiting:
            may_admit = preemptions == self.num_preemptions
            budget = self.limits.max_num_batched_tokens - num_decodes
            if chunks := self._schedule_prefills(budget, may_admit, admitted):
                slots = np.concatenate([slots, list(chunks)])
                counts = np.concatenate([counts, list(chunks.values())], dtype=np.int32)
                num_tokens += sum(chunks.values())
        if not num_tokens:
            return None
        width = (
            self.draft_policy.width_for(len(self.running), num_decodes == len(slots))
            if self.draft_policy
            else 1
        )
        if width > 1:
            counts = self._make_room_for_drafts(slots, width)
            num_tokens = int(counts.sum())

        starts = self._computed[slots]
        self._computed[slots] = ends = starts + counts
        lengths = self._length[slots]
        draws = ends >= lengths
        self._length[slots] = np.maximum(lengths, ends + 1)
        admission_ids, new_blocks = self._admission_ids[slots], self._tables.take_changes()
        return Step(
            slots,
            starts,
            counts,
            draws,
            admission_ids,
            num_decodes,
            num_tokens,
            admitted,
            new_blocks,
            width,
        )

    def still_running(self, step: Step) -> np.ndarray:
        """Which of a step's rows have kept their slot since it was scheduled."""
        return self._admission_ids[step.slots] == step.admission_ids

    def land(self, step: Step, kept: np.ndarray, drafted: np.ndarray) -> None:
        """Learn how many of its places each row has `kept`, before their tokens are recorded."""
        live = self.still_running(step)
        decodes = live[: step.num_decodes].nonzero()[0]
        step.start_positions[decodes] = self.lengths[step.slots[decodes]] - 1
        if self.draft_policy and step.decode_query_len > 1:
            slots, counts = step.slots[live], step.query_lens[live]
            self._length[slots] -= counts - kept[live]
            self._computed[slots] -= counts - kept[live]
            self._unsure[slots] -= counts - 1
            self.draft_policy.observe(drafted[live], kept[live])

    def record(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        known = self.lengths[slots]
        self.token_ids[slots, known] = tokens
        self.lengths[slots] = known + 1

    def tokens_of(self, sequence: Sequence) -> np.ndarray:
        slot = sequence.slot
        return sequence.tokens if slot < 0 else self.token_ids[slot, : self.lengths[slot]]

    def release(self, sequence: Sequence) -> None:
        """Free what a sequence holds, keeping its prefix findable.

        Steps in flight may still write to its blocks. That is safe: the device runs steps in order,
        and they write past the tokens that are known.
        """
        slot = sequence.slot
        if slot < 0:
            return  # once finished, it is skipped when it reaches the front of the queue
        sequence.tokens = self.tokens_of(sequence).copy()
        self._remember_output(sequence)
        self._tables.release(sequence)
        sequence.slot = -1
        del self.running[slot]
        self._limit[slot] = self._admission_ids[slot] = self._unsure[slot] = 0
        self._free_slots.append(slot)
        if slot in self._prefilling:
            self._prefilling.remove(slot)
        if self._on_release(slot):
            while self._set_aside:
                self.add(self._set_aside.pop())

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Queue `sequences` anew, trusting nothing but their tokens: a step was cut short."""
        for slot, sequence in self.running.items():
            sequence.tokens = self.token_ids[slot, : self.lengths[slot]].copy()
        for slot in range(self.limits.max_num_seqs):
            self._on_release(slot)
        self._start_empty(self.pool.num_blocks)
        for sequence in sequences:
            sequence.slot, sequence.blocks, sequence.cross_attention_blocks = -1, [], ()
            self.add(sequence)

    def _schedule_decodes(self) -> np.ndarray:
        if not self.running:
            return np.zeros(0, np.intp)
        windows = self.limits.windows
        while True:
            (slots,) = (self._length < self._limit).nonzero()
            if self.limits.stages > 1:  # its token must have come back from the last stage
                share = -(-len(self.running) // self.limits.stages)
                slots = slots[self.lengths[slots] == self._length[slots]][:share]
            computed = self._computed[slots]
            full = slots[computed == self._capacity[slots]]
            growing = [self.running[slot] for slot in full.tolist()]
            for sequence in growing if self._slides else ():
                self._slide(sequence)
            if len(full) * len(windows) <= self.pool.num_free:
                break
            self._preempt(max(self.running.values(), key=lambda sequence: sequence.order))

        if growing:
            self._tables.add_a_block_each(growing)
            self._capacity[full] += self.limits.block_size
        # Attention starts rows in this order, and a long row that starts last would hold it up.
        return slots[(-computed).argsort(kind="stable")]

    def _make_room_for_drafts(self, slots: np.ndarray, width: int) -> np.ndarray:
        """Each row's count. Drafts stop at a sequence's limit, and never cause a preemption."""
        computed, block_size = self._computed[slots], self.limits.block_size
        ends = computed + np.minimum(width, self._limit[slots] - self._length[slots])
        for row in (ends > self._capacity[slots]).nonzero()[0].tolist():
            sequence, end = self.running[slots[row]], int(ends[row])
            if self._slides:
                self._slide(sequence)
            if self._tables.grow(sequence, end):
                self._capacity[sequence.slot] = self.limits.blocks_for(end) * block_size
        counts = np.minimum(ends, self._capacity[slots]) - computed
        self._unsure[slots] += counts - 1
        return counts

    def _slide(self, sequence: Sequence) -> None:
        self._remember_output(sequence)  # its blocks may be gone when the sequence ends
        slot = sequence.slot
        self._tables.slide(sequence, int(self._computed[slot] - self._unsure[slot]))

    def _remember_output(self, sequence: Sequence) -> None:
        """The prompt's blocks were made findable as they were scheduled."""
        if sequence.request.salt is None:
            return
        tokens, computed = self.tokens_of(sequence), int(self._computed[sequence.slot])
        hashed = len(sequence.block_hashes) * self.limits.block_size
        settled = len(tokens) - bool(self._unsure[sequence.slot])  # drafts may yet spoil the last
        end = min(computed, settled)
        self._tables.remember(sequence, tokens[: end + self.limits.lookahead], hashed, end)
        # The step for the last token may not have been queued yet.
        self._offer(sequence, hashed, min(end, len(tokens) - 1), by_this_step=False)

    def _offer(self, sequence: Sequence, start: int, end: int, by_this_step: bool) -> None:
        if self._store:
            span = slice(start // self.limits.block_size, end // self.limits.block_size)
            self._store.offer(sequence.block_hashes[span], sequence.blocks[0][span], by_this_step)

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        self.add(sequence)
        self.num_preemptions += 1
        sequence.request.metrics.num_preemptions += 1

    def _schedule_prefills(
        self, budget: int, may_admit: bool, admitted: list[ScheduledSequence]
    ) -> dict[int, int]:
        """The number of tokens for each slot that gets a chunk."""
        chunks: dict[int, int] = {}
        while budget:
            if not self._prefilling:
                admission = self._admit_next(budget) if may_admit else None
                if admission is None:
                    break
                admitted.append(admission)
                needed = admission.sequence.prefill_length - admission.cached_tokens
                charge = admission.restored_tokens // _RESTORED_FOR_A_TOKEN
                budget = max(budget - charge, min(budget, needed))
            slot = self._prefilling[0]
            sequence, start = self.running[slot], int(self._computed[slot])
            remaining = sequence.prefill_length - start
            count = min(budget, remaining)
            if self._slides:  # or its blocks were all taken on admission
                self._tables.slide(sequence, start)
                if not self._tables.grow(sequence, start + count):
                    break  # until a decoding sequence ends, or preempts this one
            chunks[slot], budget = count, budget - count
            # Findable at once: a layer writes the whole step's keys before anything reads them.
            self._tables.remember(sequence, sequence.tokens, start, start + count)
            self._offer(sequence, start, start + count, by_this_step=True)
            if count == remaining:
                self._limit[self._prefilling.pop(0)] = sequence.max_length
        return chunks

    def _admit_next(self, budget: int) -> ScheduledSequence | None:
        while self._waiting and self._free_slots:
            sequence = self._waiting[0][1]
            if sequence.finish_reason:
                heapq.heappop(self._waiting)
                continue
            # The last token is always computed: its logits are needed.
            max_cached_tokens = min(sequence.prefill_length - 1, sequence.max_cached_tokens)
            prefix = self._tables.cached_prefix(sequence, max_cached_tokens)
            if not self._fits(sequence, prefix, budget):
                return None
            heapq.heappop(self._waiting)
            if self._reserve(sequence, self._free_slots[-1]):
                return self._admit(sequence, prefix, max_cached_tokens)
            self._set_aside.append(sequence)
        return None

    def _fits(self, sequence: Sequence, prefix: list[list[int]], budget: int) -> bool:
        headroom = len(self.running) // 4  # so that the next decode step need not preempt
        if self._tables.cost(sequence, prefix) + headroom > self.pool.num_free:
            return False
        cached = len(prefix[0]) * self.limits.block_size
        return self.limits.chunked_prefill or sequence.prefill_length - cached <= budget

    def _admit(
        self, sequence: Sequence, prefix: list[list[int]], max_cached_tokens: int
    ) -> ScheduledSequence:
        if self.draft_policy and not self.running:
            self.draft_policy.start_afresh()
        length, block_size, found = len(sequence.tokens), self.limits.block_size, len(prefix[0])
        slot, cached = self._free_slots.pop(), found * block_size
        self.token_ids[slot, :length] = sequence.tokens
        self.lengths[slot] = self._length[slot] = length
        self._capacity[slot] = self.limits.blocks_for(length) * block_size
        self._admission_ids[slot] = self._num_admissions = self._num_admissions + 1
        self._prefilling.append(slot)
        sequence.slot, self.running[slot] = slot, sequence
        self._tables.admit(sequence, prefix)
        if self._store:
            hashes = sequence.block_hashes[found : max_cached_tokens // block_size]
            cached += self._store.restore(hashes, sequence.blocks[0][found:]) * block_size
            self._tables.remember(sequence, sequence.tokens, found * block_size, cached)
            self._offer(sequence, 0, cached, by_this_step=True)
        self._computed[slot] = cached
        return ScheduledSequence(sequence, cached, cached - found * block_size)
