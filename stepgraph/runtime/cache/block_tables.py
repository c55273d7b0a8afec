"""Which blocks each sequence holds in each cache group, and the diffs that tell the device.

All groups allocate from one pool. A sliding-window group frees the blocks that leave its window.
"""

from collections.abc import Sequence as Many

import numpy as np

from stepgraph.runtime.cache.block_pool import BlockPool, extend_hashes
from stepgraph.runtime.cache.cross_attention import CrossAttentionBlocks
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence

NULL_BLOCK = -1
"""In a block table, a block that has left the sliding window and was freed."""

BlockTableUpdates = tuple[np.ndarray, np.ndarray, list[int]]
"""New entries as (slots, columns, blocks). Columns count through all groups' tables in turn."""


class BlockTables:
    """Owns the block pool, and the block table entries that the device has yet to be sent."""

    def __init__(self, limits: Limits, num_blocks: int) -> None:
        self._limits, self.pool = limits, BlockPool(num_blocks)
        count = limits.cross_attention_blocks
        self._cross_attention = CrossAttentionBlocks(self.pool, count) if count else None
        self._slots: list[int] = []
        self._columns: list[int] = []
        self._blocks: list[int] = []

    def cached_prefix(self, sequence: Sequence, max_tokens: int) -> list[list[int]]:
        """Each group's blocks for the longest prefix that is a cache hit in every group."""
        limits, find = self._limits, self.pool.find
        hashes = self._hashes(sequence, sequence.tokens)[: max_tokens // limits.block_size]
        if not hashes or (not limits.windows[0] and find(hashes[0]) is None):  # the usual miss
            return [[] for _ in limits.windows]
        keys, count, sliding = [], len(hashes), []
        for group, window in enumerate(limits.windows):
            keys.append(_keys(hashes, group))
            if window:
                sliding.append((group, window))
            else:
                count = next((i for i in range(count) if find(keys[group][i]) is None), count)
        # Backwards, until the windows before `count` are whole. A gap in one ends the prefix there.
        for index in reversed(range(count if sliding else 0)):
            end = count * limits.block_size
            groups = [
                group
                for group, window in sliding
                if index >= self._first_visible_block(end, window)
            ]
            if not groups:
                break
            if any(find(keys[group][index]) is None for group in groups):
                count = index
        tables = []
        for group, window in enumerate(limits.windows):
            gone = self._first_visible_block(count * limits.block_size, window)
            found = map(find, keys[group][gone:count])
            tables.append([NULL_BLOCK] * gone + [block for block in found if block is not None])
        return tables

    def num_blocks_needed(self, sequence: Sequence, prefix: list[list[int]]) -> int:
        """The most free blocks that the sequence's prefill will take."""
        if not self._limits.keeps_keys:
            return 0
        whole, cost = self._limits.blocks_for(sequence.prefill_length), 0
        for table, window in zip(prefix, self._limits.windows, strict=True):
            kept = _held_blocks(table)
            cost += self._limits.max_blocks_held(whole - len(table) + len(kept), window)
            cost -= sum(map(bool, map(self.pool.ref_count, kept)))
        return cost + (
            self._cross_attention.num_blocks_needed(sequence) if self._cross_attention else 0
        )

    def admit(self, sequence: Sequence, prefix: list[list[int]]) -> None:
        """Share the cached prefix. Full-attention groups allocate the whole prompt at once."""
        sequence.blocks = prefix
        if not self._limits.keeps_keys:
            return
        for group, table in enumerate(prefix):
            if kept := _held_blocks(table):
                self.pool.share(kept)
                self._queue_update(sequence, group, kept, len(table))
        if self._cross_attention:
            self._cross_attention.take(sequence)
            self._queue_update(
                sequence,
                len(prefix),
                sequence.cross_attention_blocks,
                self._limits.cross_attention_blocks,
            )
        whole = self._limits.blocks_for(sequence.prefill_length)
        for group, window in enumerate(self._limits.windows):
            if not window:
                self._append(sequence, group, whole - len(prefix[group]))

    def slide(self, sequence: Sequence, position: int) -> None:
        """Free the blocks that are outside the window of every query from `position` on."""
        for table, window in zip(sequence.blocks, self._limits.windows, strict=True):
            end = begin = self._first_visible_block(position, window)
            while begin and table[begin - 1] != NULL_BLOCK:
                begin -= 1
            self.pool.release(table[begin:end])
            table[begin:end] = [NULL_BLOCK] * (end - begin)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for so many tokens in every group, if the pool has it."""
        whole = self._limits.blocks_for(tokens)
        missing = [max(0, whole - len(table)) for table in sequence.blocks]
        if sum(missing) > self.pool.num_free:
            return False
        for group, count in enumerate(missing):
            if count:
                self._append(sequence, group, count)
        return True

    def append_block_to_each(self, sequences: list[Sequence]) -> None:
        """`grow`, for decoding sequences that have filled their last block."""
        for group in range(len(self._limits.windows)):
            blocks, first = self.pool.allocate(len(sequences)), group * self._limits.max_blocks
            self._slots += [sequence.slot for sequence in sequences]
            self._columns += [first + len(sequence.blocks[group]) for sequence in sequences]
            self._blocks += blocks
            for sequence, block in zip(sequences, blocks, strict=True):
                sequence.blocks[group].append(block)

    def cache_blocks(self, sequence: Sequence, tokens: np.ndarray, start: int, end: int) -> None:
        """Add the blocks that the tokens from `start` to `end` complete to the prefix cache."""
        first, last = start // self._limits.block_size, end // self._limits.block_size
        if first < last and (hashes := self._hashes(sequence, tokens)[:last]):
            for group, table in enumerate(sequence.blocks):
                kept = slice(max(first, table.count(NULL_BLOCK)), len(hashes))
                self.pool.cache_blocks(table[kept], _keys(hashes[kept], group))

    def release(self, sequence: Sequence) -> None:
        for table in sequence.blocks:
            self.pool.release(_held_blocks(table))
        self.pool.release(sequence.cross_attention_blocks)
        sequence.blocks, sequence.cross_attention_blocks = [], ()

    def take_updates(self) -> BlockTableUpdates | None:
        if not self._blocks:
            return None
        changes = np.array(self._slots), np.array(self._columns), self._blocks
        self._slots, self._columns, self._blocks = [], [], []
        return changes

    def _first_visible_block(self, position: int, window: int) -> int:
        return max(0, position + 1 - window) // self._limits.block_size if window else 0

    def _append(self, sequence: Sequence, group: int, count: int) -> None:
        sequence.blocks[group] += (blocks := self.pool.allocate(count))
        self._queue_update(sequence, group, blocks, len(sequence.blocks[group]))

    def _queue_update(
        self, sequence: Sequence, group: int, last_blocks: Many[int], held: int
    ) -> None:
        end = group * self._limits.max_blocks + held
        self._slots += [sequence.slot] * len(last_blocks)
        self._columns += range(end - len(last_blocks), end)
        self._blocks += last_blocks

    def _hashes(self, sequence: Sequence, tokens: np.ndarray) -> list[bytes]:
        if (salt := sequence.request.salt) is not None:
            if sequence.long_rope:
                salt = b"long rope:" + salt
            limits, contents = self._limits, sequence.request.block_contents
            sizes = limits.block_size, limits.lookahead
            extend_hashes(sequence.block_hashes, tokens, *sizes, salt, contents)
        return sequence.block_hashes


def _held_blocks(table: list[int]) -> list[int]:
    return table[table.count(NULL_BLOCK) :]


def _keys(hashes: list[bytes], group: int) -> list[bytes]:
    return [digest + bytes([group]) for digest in hashes] if group else hashes
