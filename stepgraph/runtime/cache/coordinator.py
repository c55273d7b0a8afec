"""Allocating a sequence's blocks in all cache groups at once, by each group's manager."""

import itertools
from typing import NamedTuple

import numpy as np

from stepgraph.runtime.cache.block_hashes import BlockHasher
from stepgraph.runtime.cache.block_pool import BlockPool
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.managers import NULL_BLOCK
from stepgraph.runtime.cache.recurrent import RecurrentStateManager
from stepgraph.runtime.request import Sequence

BlockTableUpdates = tuple[np.ndarray, np.ndarray, list[int]]
"""New entries as (slots, columns, blocks). Columns count through all groups' tables in turn."""


class PrefixHit(NamedTuple):
    """The longest prefix of a sequence from which every cache group can go on."""

    num_blocks: int
    tables: list[list[int]]  # by group
    num_matched: int = 0  # blocks in the prefix cache, with those that no snapshot covers


class KVCacheCoordinator:
    """Owns the block pool, and the block table entries that the device has yet to be sent."""

    def __init__(self, config: KVCacheConfig, num_blocks: int, num_states: int = 0) -> None:
        self.states = RecurrentStateManager(config.limits, num_states) if num_states else None
        self.pool = BlockPool(num_blocks, self.states.pool.forget if self.states else None)
        self._limits = config.limits
        self._hasher = BlockHasher(config.limits.block_size, config.hash_lookahead)
        self._managers = config.managers
        self._growing = [manager for manager in config.managers if manager.grows]
        self._freeing = [manager for manager in config.managers if manager.frees_blocks]
        self.num_growing_groups = len(self._growing)
        self.frees_blocks = bool(self._freeing)

        widths = [manager.table_width for manager in config.managers]
        self._first_columns = [0, *itertools.accumulate(widths)]
        self._column_strides = None
        if config.block_strides:
            self._column_strides = np.repeat(config.block_strides, widths)
        self._new_slots: list[int] = []
        self._new_columns: list[int] = []
        self._new_blocks: list[int] = []

    def find_prefix(self, sequence: Sequence, max_tokens: int) -> PrefixHit:
        if not self._managers:  # an encoder
            return PrefixHit(0, [])
        hashes = self._hashes(sequence, sequence.tokens)
        max_blocks = min(len(hashes), max_tokens // self._limits.block_size)
        num_matched = self._longest_hit(hashes, max_blocks)
        num_blocks = num_matched
        # With recurrent state, the hit must also end at a snapshot.
        while self.states and (shorter := self.states.longest_hit(hashes, num_blocks)) < num_blocks:
            num_blocks = self._longest_hit(hashes, shorter)

        prefix = hashes[:num_blocks]
        tables = [manager.hit_table(self.pool, sequence, prefix) for manager in self._managers]
        return PrefixHit(num_blocks, tables, num_matched)

    def _longest_hit(self, hashes: list[bytes], num_blocks: int) -> int:
        # A shorter hit needs earlier blocks of a sliding window, so check those groups again.
        managers = list(self._managers)
        while managers:
            longest = num_blocks
            for manager in managers:
                num_blocks = manager.longest_hit(self.pool, hashes, num_blocks)
            managers = self._freeing if num_blocks < longest else []
        return num_blocks

    def num_blocks_needed(self, sequence: Sequence, hit: PrefixHit) -> int:
        """The most free blocks that the sequence's prefill will take."""
        if not self._managers:
            return 0
        num_prompt_blocks = self._limits.blocks_for(sequence.prefill_length)
        needed = 0
        for manager, table in zip(self._managers, hit.tables, strict=True):
            held = _held_blocks(table)
            num_freed = len(table) - len(held)
            needed += manager.max_blocks_held_by(sequence, num_prompt_blocks - num_freed)
            needed -= len(held) - self.pool.count_free(held)  # other sequences hold those
        return needed

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Share every group's hit first, so that no allocation evicts it."""
        if not self._managers:
            return
        if self.states:
            self.states.admit(sequence, hit.num_blocks, hit.num_matched)
        sequence.blocks = hit.tables
        for group, table in enumerate(hit.tables):
            if held := _held_blocks(table):
                self.pool.share(held)
                self._queue_last_blocks(sequence, group, held)

        num_prompt_blocks = self._limits.blocks_for(sequence.prefill_length)
        for manager, table in zip(self._managers, hit.tables, strict=True):
            count = manager.num_blocks_on_admission(sequence, table, num_prompt_blocks)
            self._append(sequence, manager.group, count)
            manager.on_admitted(self.pool, sequence, count)

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Make room for so many tokens in every group, if the pool has it."""
        num_blocks = self._limits.blocks_for(num_tokens)
        missing = [max(0, num_blocks - len(sequence.blocks[x.group])) for x in self._growing]
        if sum(missing) > self.pool.num_free:
            return False
        for manager, count in zip(self._growing, missing, strict=True):
            self._append(sequence, manager.group, count)
        return True

    def append_block_to_each(self, sequences: list[Sequence]) -> None:
        """`grow`, for decoding sequences that have filled their last block."""
        for manager in self._growing:
            first_column = self._first_columns[manager.group]
            tables = [sequence.blocks[manager.group] for sequence in sequences]
            blocks = self.pool.allocate(len(sequences))
            self._new_slots += [sequence.slot for sequence in sequences]
            self._new_columns += [first_column + len(table) for table in tables]
            self._new_blocks += blocks
            for table, block in zip(tables, blocks, strict=True):
                table.append(block)

    def remove_skipped_blocks(self, sequence: Sequence, position: int) -> None:
        """The sequence will never go back to before `position`, so groups may free blocks."""
        for manager in self._freeing:
            manager.remove_skipped_blocks(self.pool, sequence.blocks[manager.group], position)

    def cache_blocks(self, sequence: Sequence, tokens: np.ndarray, start: int, end: int) -> None:
        """Add the blocks that the tokens from `start` to `end` complete to the prefix cache."""
        first = start // self._limits.block_size
        last = end // self._limits.block_size
        if first >= last or sequence.request.salt is None:
            return
        if hashes := self._hashes(sequence, tokens)[:last]:
            for manager, table in zip(self._managers, sequence.blocks, strict=True):
                manager.cache_blocks(self.pool, table, hashes, first)

    def release(self, sequence: Sequence) -> None:
        for table in sequence.blocks:
            self.pool.release(_held_blocks(table))
        sequence.blocks = []
        if self.states:
            self.states.release(sequence.slot)

    def reset_prefix_cache(self) -> None:
        self.pool.reset_prefix_cache()
        if self.states:
            self.states.pool.reset_prefix_cache()

    def take_updates(self) -> BlockTableUpdates | None:
        if not self._new_blocks:
            return None
        columns = np.array(self._new_columns)
        blocks = self._new_blocks
        if self._column_strides is not None:
            blocks = (self._column_strides[columns] * blocks).tolist()
        updates = np.array(self._new_slots), columns, blocks
        self._new_slots = []
        self._new_columns = []
        self._new_blocks = []
        return updates

    def _append(self, sequence: Sequence, group: int, count: int) -> None:
        if count:
            blocks = self.pool.allocate(count)
            sequence.blocks[group] += blocks
            self._queue_last_blocks(sequence, group, blocks)

    def _queue_last_blocks(self, sequence: Sequence, group: int, blocks: list[int]) -> None:
        end = self._first_columns[group] + len(sequence.blocks[group])
        self._new_slots += [sequence.slot] * len(blocks)
        self._new_columns += range(end - len(blocks), end)
        self._new_blocks += blocks

    def _hashes(self, sequence: Sequence, tokens: np.ndarray) -> list[bytes]:
        """The sequence's block hashes, extended to cover `tokens`. Empty without a salt."""
        salt = sequence.request.salt
        if salt is not None:
            self._hasher.extend(
                sequence.block_hashes,
                tokens,
                b"long rope:" + salt if sequence.long_rope else salt,
                sequence.request.block_extra_keys,
            )
        return sequence.block_hashes


def _held_blocks(table: list[int]) -> list[int]:
    """Freed blocks are all at a table's start."""
    if table and table[0] == NULL_BLOCK:
        return table[table.count(NULL_BLOCK) :]
    return table
