"""Recurrent state: each sequence's entry, and the snapshots that make a prefix cache hit possible.

A state is valid at one position only, so a hit needs a *snapshot*: a copy of the state at the end
of the cached blocks. Kernels write one as they pass a position that the host has named. It is
found by the hash of its last block, and is evicted with that block, or when entries run out.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stepgraph.kernels.recurrent.work import CHUNK_SIZE, MAX_SNAPSHOTS, NO_ENTRY, SlotEntries
from stepgraph.runtime.cache.state_pool import StatePool
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence

MIN_ENTRIES = 2
"""One for a sequence, and one for the snapshot that it starts from."""

_TEMPLATE_TOKENS = 16
"""A prompt's last snapshot is before so many tokens, which a chat's next turn may drop."""
_QUESTION_LENGTHS = (256, 512, 1024)
"""For another question on the same document, since nothing says where the first one starts."""
_OUTPUT_INTERVAL = 256
"""Tokens between an output's snapshots. Only the latest is kept."""
_MIN_GAIN_FOR_WAITING = 256
"""A sequence waits a step for a snapshot that saves it this many tokens."""
_SNAPSHOT_SHARE = 8
"""Running sequences leave one entry in so many to snapshots."""
_NEVER = 2**31 - 1

StateUpdates = dict[int, list[int]]
"""By slot, its new `SlotEntries` and snapshots."""


def entries_to_run(num_sequences: int) -> int:
    """Enough for so many to run at once."""
    return num_sequences + num_sequences // (_SNAPSHOT_SHARE - 1) + 1


class _PromptSnapshots(NamedTuple):
    """The positions at which a prefill takes snapshots, in the order that they get entries."""

    divergence: int = 0
    end: int = 0
    before_question: tuple[int, ...] = ()


class _OutputSnapshot(NamedTuple):
    position: int
    entry: int


class RecurrentStateManager:
    """Owns the pool of state entries, and the updates that the device has yet to be sent.

    Entries that a step reads or writes are held until it is scheduled. After that they may be
    evicted, since the device runs steps in order.
    """

    def __init__(self, limits: Limits, num_entries: int) -> None:
        self.pool = StatePool(num_entries)
        for_snapshots = max(1, num_entries // _SNAPSHOT_SHARE)
        self.max_running = min(limits.max_num_seqs, num_entries - for_snapshots)
        self._limits = limits
        self._alignment = math.lcm(CHUNK_SIZE, limits.block_size)
        self._entries: dict[int, SlotEntries] = {}
        self._updates: StateUpdates = {}
        self._prompt_snapshots: dict[int, _PromptSnapshots] = {}
        self._read_in_step: list[int] = []
        self._written_in_step: dict[bytes, int] = {}
        self._output_due = np.full(limits.max_num_seqs, _NEVER, np.int32)
        """By slot, the position of its output's next snapshot."""
        self._output_pending: dict[int, _OutputSnapshot] = {}
        self._output_hashes: dict[int, bytes] = {}
        """By slot, its output's latest snapshot."""

    # Admitting and releasing.

    def longest_hit(self, hashes: list[bytes], max_blocks: int) -> int:
        """The most blocks, up to `max_blocks`, that end at a snapshot."""
        ends = self._snapshot_ends(0, max_blocks)
        return next((end for end in ends if self.pool.find(hashes[end - 1]) is not None), 0)

    def should_wait(self, hashes: list[bytes], num_hit: int, num_matched: int) -> bool:
        """Whether this step writes a much later snapshot than the one at `num_hit` blocks."""
        min_gain = self._limits.blocks_for(_MIN_GAIN_FOR_WAITING)
        better_ends = self._snapshot_ends(num_hit + min_gain - 1, num_matched)
        return any(hashes[end - 1] in self._written_in_step for end in better_ends)

    def has_room(self, hashes: list[bytes], num_hit: int) -> bool:
        source = self.pool.find_leading(hashes[num_hit - 1 : num_hit]) if num_hit else []
        return self.pool.num_free > self.pool.count_free(source)

    def admit(self, sequence: Sequence, num_hit: int, num_matched: int) -> None:
        """Of `num_matched` cached blocks, a snapshot covers `num_hit`."""
        slot = sequence.slot
        source = self.pool.share_hit(sequence.block_hashes[num_hit - 1]) if num_hit else NO_ENTRY
        (entry,) = self.pool.allocate(1)
        length = sequence.prefill_length
        self._entries[slot] = SlotEntries(entry, source, length)
        self._prompt_snapshots[slot] = _PromptSnapshots()
        if sequence.request.salt is not None:
            self._prompt_snapshots[slot] = _PromptSnapshots(
                divergence=self._align(num_matched * self._limits.block_size),
                end=self._align(length - _TEMPLATE_TOKENS),
                before_question=tuple(self._align(length - x) for x in _QUESTION_LENGTHS),
            )
            self._output_due[slot] = self._next_output_position(length)

    def release(self, slot: int) -> None:
        entries = self._entries.pop(slot)
        held = list({entries.entry, entries.source})
        if pending := self._output_pending.pop(slot, None):
            held.append(pending.entry)
        self.pool.release([entry for entry in held if entry != NO_ENTRY])
        self._updates.pop(slot, None)
        self._output_hashes.pop(slot, None)
        self._output_due[slot] = _NEVER

    # Scheduling a step.

    def schedule_prefill(self, sequence: Sequence, start: int, end: int) -> None:
        """The step computes the sequence's tokens from `start` to `end`."""
        slot = sequence.slot
        wanted = self._prompt_snapshots[slot]
        snapshots = {}
        for position in (wanted.divergence, wanted.end, *wanted.before_question):
            if not start < position <= end:
                continue
            block_hash = self._hash_at(sequence, position)
            if self.pool.find(block_hash) is not None or block_hash in self._written_in_step:
                continue
            if position == wanted.divergence:  # two prompts have shared it, so it may evict any
                entry = self.pool.allocate(1)[0] if self.pool.num_free else None
            else:
                entry = self.pool.allocate_snapshot(is_probationary=position != wanted.end)
            if entry is not None:
                snapshots[position] = entry
                self._written_in_step[block_hash] = entry
        self._queue_update(slot, snapshots)

        # A later chunk goes on from the sequence's own entry.
        entries = self._entries[slot]
        if entries.source not in (NO_ENTRY, entries.entry):
            self._read_in_step.append(entries.source)
        self._entries[slot] = entries._replace(source=entries.entry)

    def slots_at_output_snapshot(self, slots: np.ndarray, positions: np.ndarray) -> list[int]:
        """Those of the decoding `slots` to pass to `schedule_output_snapshot`."""
        return slots[positions >= self._output_due[slots]].tolist()

    def schedule_output_snapshot(self, slot: int, max_position: int) -> None:
        """The slot's row may be the first at or past the snapshot's position. Drafts decide."""
        if slot in self._output_pending:
            return
        entry = self.pool.allocate_snapshot()
        if entry is None:
            self._output_due[slot] = self._next_output_position(max_position)
            return
        position = int(self._output_due[slot])
        self._output_pending[slot] = _OutputSnapshot(position, entry)
        self._queue_update(slot, {position: entry})

    def has_written_output_snapshot(self, slot: int, length: int) -> bool:
        """Whether a step that started past it has run, given the tokens that the host has seen."""
        pending = self._output_pending.get(slot)
        return pending is not None and length > pending.position + self._limits.verify_query_len

    def cache_output_snapshot(self, sequence: Sequence, max_position: int) -> None:
        """Call it once the snapshot is written, and the blocks before it are hashed."""
        slot = sequence.slot
        position, entry = self._output_pending.pop(slot)
        block_hash = self._hash_at(sequence, position)
        if previous := self._output_hashes.pop(slot, None):
            self.pool.forget(previous)
        if self.pool.find(block_hash) is None:
            self._output_hashes[slot] = block_hash
        self.pool.cache_blocks([entry], [block_hash])
        self.pool.release([entry])
        self._output_due[slot] = self._next_output_position(max_position)

    def finish_step(self) -> StateUpdates:
        """Later steps may start from this one's snapshots. Returns what to tell the device."""
        if self._written_in_step or self._read_in_step:
            written = list(self._written_in_step.values())
            self.pool.cache_blocks(written, list(self._written_in_step))
            self.pool.release([*self._read_in_step, *written])
            self._read_in_step = []
            self._written_in_step = {}
        updates = self._updates
        self._updates = {}
        return updates

    def _snapshot_ends(self, above: int, up_to: int) -> range:
        """The numbers of blocks at which a snapshot may be, largest first."""
        spacing = self._alignment // self._limits.block_size
        return range(up_to - up_to % spacing, above, -spacing)

    def _align(self, position: int) -> int:
        return position - position % self._alignment

    def _next_output_position(self, after: int) -> int:
        interval = max(1, _OUTPUT_INTERVAL // self._alignment) * self._alignment
        return (after // interval + 1) * interval

    def _hash_at(self, sequence: Sequence, position: int) -> bytes:
        return sequence.block_hashes[position // self._limits.block_size - 1]

    def _queue_update(self, slot: int, snapshots: Mapping[int, int]) -> None:
        num_unused = MAX_SNAPSHOTS - len(snapshots)
        positions = [*snapshots, *[0] * num_unused]
        entries = [*snapshots.values(), *[NO_ENTRY] * num_unused]
        self._updates[slot] = [*self._entries[slot], *positions, *entries]
