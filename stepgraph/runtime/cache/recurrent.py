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
from stepgraph.runtime.cache.block_pool import BlockPool
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence

MIN_ENTRIES = 2
"""One for a sequence, and one for the snapshot that it starts from."""

_DISTANCES_FROM_PROMPT_END = (16, 256, 512, 1024)
"""The first is for a chat's next turn, which may drop the template's last tokens. The others are
for another question on the same document, since nothing says where the first question starts."""
_OUTPUT_INTERVAL = 256
"""Tokens between an output's snapshots. Only the latest is kept."""
_MIN_GAIN_FOR_WAITING = 256
"""A sequence waits a step for a snapshot that saves it this many tokens."""
_SNAPSHOT_SHARE = 8
"""Running sequences leave one entry in so many to snapshots."""
_NEVER = 2**31 - 1

StateUpdates = dict[int, list[int]]
"""By slot, its new `SlotEntries` and snapshots."""


class _OutputSnapshot(NamedTuple):
    position: int
    entry: int


class RecurrentStateManager:
    """Owns the pool of state entries, and the orders that the device has yet to be sent.

    Entries that a step reads or writes are held until it is scheduled. After that they may be
    evicted, since the device runs steps in order.
    """

    def __init__(self, limits: Limits, num_entries: int) -> None:
        self.pool = BlockPool(num_entries)
        self.max_running = num_entries - max(1, num_entries // _SNAPSHOT_SHARE)
        self._limits = limits
        self._alignment = math.lcm(CHUNK_SIZE, limits.block_size)
        self._entries: dict[int, SlotEntries] = {}
        self._updates: StateUpdates = {}
        self._prompt_positions: dict[int, set[int]] = {}
        """By slot, where its prefill takes snapshots."""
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

    def can_admit(self, hashes: list[bytes], num_hit: int, num_matched: int) -> bool:
        """Of `num_matched` cached blocks, a snapshot covers `num_hit`."""
        min_gain = self._limits.blocks_for(_MIN_GAIN_FOR_WAITING)
        better_ends = self._snapshot_ends(num_hit + min_gain - 1, num_matched)
        if any(hashes[end - 1] in self._written_in_step for end in better_ends):
            return False
        source = self.pool.find_leading(hashes[num_hit - 1 : num_hit]) if num_hit else []
        has_room = self.pool.num_free > self.pool.count_free(source)
        return has_room and len(self._entries) < self.max_running

    def admit(self, sequence: Sequence, num_hit: int, num_matched: int) -> None:
        slot = sequence.slot
        source = NO_ENTRY
        if num_hit:
            (source,) = self.pool.find_leading([sequence.block_hashes[num_hit - 1]])
            self.pool.share([source])
        (entry,) = self.pool.allocate(1)
        length = sequence.prefill_length
        self._entries[slot] = SlotEntries(entry, source, length)
        self._prompt_positions[slot] = set()
        if sequence.request.salt is not None:
            divergence = num_matched * self._limits.block_size
            wanted = [divergence, *(length - x for x in _DISTANCES_FROM_PROMPT_END)]
            self._prompt_positions[slot] = {x - x % self._alignment for x in wanted}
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
        snapshots = {}
        for position in sorted(self._prompt_positions[slot], reverse=True):
            if not start < position <= end:
                continue
            block_hash = self._hash_at(sequence, position)
            is_known = self.pool.find(block_hash) is not None or block_hash in self._written_in_step
            if self.pool.num_free and not is_known:
                (snapshots[position],) = self.pool.allocate(1)
                self._written_in_step[block_hash] = snapshots[position]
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
        if not self.pool.num_free:
            self._output_due[slot] = self._next_output_position(max_position)
            return
        (entry,) = self.pool.allocate(1)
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
