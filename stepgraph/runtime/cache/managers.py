"""A manager for each kind of cache: how it grows, what a prefix hit is, and how it rolls back."""

import abc
import hashlib
from typing import ClassVar

from stepgraph.runtime.cache.block_pool import BlockPool
from stepgraph.runtime.limits import STEPS_IN_FLIGHT, Limits
from stepgraph.runtime.request import Sequence

NULL_BLOCK = -1
"""In a block table, a block that has left the sliding window and was freed."""


class CacheManager(abc.ABC):
    """The rules of one cache group. It has no state: that is in the pool and in `Sequence.blocks`.

    `hashes` are a sequence's block hashes, and `table` is its block table in this group.
    """

    grows: ClassVar[bool] = True
    """Whether a sequence needs another block for every `block_size` tokens."""
    frees_blocks: ClassVar[bool] = False
    """Whether it frees blocks of a running sequence. A prefix of a hit may then be a miss."""

    def __init__(self, group: int, limits: Limits) -> None:
        self.group = group
        self.table_width = limits.max_blocks
        self._limits = limits

    @abc.abstractmethod
    def describe(self) -> str: ...

    # Growing.

    @abc.abstractmethod
    def max_blocks_held(self, num_blocks: int) -> int:
        """The most that a sequence holds at once, if its tokens fill `num_blocks`."""

    def max_blocks_held_by(self, sequence: Sequence, num_blocks: int) -> int:
        """`max_blocks_held` for this sequence, which may be less."""
        return self.max_blocks_held(num_blocks)

    @abc.abstractmethod
    def num_blocks_on_admission(
        self, sequence: Sequence, table: list[int], num_prompt_blocks: int
    ) -> int:
        """How many to allocate at once, behind the prefix hit in `table`."""

    def on_admitted(self, pool: BlockPool, sequence: Sequence, num_allocated: int) -> None:
        """The sequence has its table."""

    # Prefix caching.

    @abc.abstractmethod
    def longest_hit(self, pool: BlockPool, hashes: list[bytes], max_blocks: int) -> int:
        """The longest prefix of at most `max_blocks` blocks that this group can go on from."""

    @abc.abstractmethod
    def hit_table(self, pool: BlockPool, sequence: Sequence, hashes: list[bytes]) -> list[int]:
        """The block table for a prefix that is a hit. `hashes` end with it."""

    @abc.abstractmethod
    def cache_blocks(
        self, pool: BlockPool, table: list[int], hashes: list[bytes], first: int
    ) -> None:
        """Add the blocks from `first` to the last of `hashes` to the prefix cache."""

    # Rolling back, and freeing.

    def remove_skipped_blocks(self, pool: BlockPool, table: list[int], position: int) -> None:
        """Free what no query from `position` on will read. A rollback never goes back past it.

        Rolling back rejected drafts needs nothing else here: the next step writes over their keys
        and values, in blocks that the sequence keeps.
        """


class FullAttentionManager(CacheManager):
    """Keeps every token's entry: keys and values, or MLA's latents."""

    def describe(self) -> str:
        return "all tokens"

    def max_blocks_held(self, num_blocks: int) -> int:
        return num_blocks

    def num_blocks_on_admission(
        self, sequence: Sequence, table: list[int], num_prompt_blocks: int
    ) -> int:
        """The whole prompt's, so that a prefill that has begun never waits for memory."""
        return num_prompt_blocks - len(table)

    def longest_hit(self, pool: BlockPool, hashes: list[bytes], max_blocks: int) -> int:
        return len(pool.find_leading(self._keys(hashes[:max_blocks])))

    def hit_table(self, pool: BlockPool, sequence: Sequence, hashes: list[bytes]) -> list[int]:
        return pool.find_leading(self._keys(hashes))

    def cache_blocks(
        self, pool: BlockPool, table: list[int], hashes: list[bytes], first: int
    ) -> None:
        pool.cache_blocks(table[first : len(hashes)], self._keys(hashes[first:]))

    def _key(self, block_hash: bytes) -> bytes:
        """All groups share the pool's map, and their blocks for the same tokens differ."""
        return block_hash + bytes([self.group]) if self.group else block_hash

    def _keys(self, hashes: list[bytes]) -> list[bytes]:
        return list(map(self._key, hashes)) if self.group else hashes


class SlidingWindowManager(FullAttentionManager):
    """Frees the blocks that have left the window. A hit needs only those inside it."""

    frees_blocks = True

    def __init__(self, group: int, limits: Limits, window: int) -> None:
        super().__init__(group, limits)
        self._window = window

    def describe(self) -> str:
        return f"a window of {self._window}"

    def max_blocks_held(self, num_blocks: int) -> int:
        limits = self._limits
        max_drafts_in_flight = STEPS_IN_FLIGHT * (limits.verify_query_len - 1)
        num_tokens = self._window - 1 + limits.max_num_batched_tokens + max_drafts_in_flight
        return min(num_blocks, limits.blocks_for(num_tokens) + 1)

    def num_blocks_on_admission(
        self, sequence: Sequence, table: list[int], num_prompt_blocks: int
    ) -> int:
        """Zero: each prefill chunk takes its own, once the previous chunk's have been freed."""
        return 0

    def longest_hit(self, pool: BlockPool, hashes: list[bytes], max_blocks: int) -> int:
        # Search backwards for a whole window. A missing block ends the prefix there.
        num_blocks = max_blocks
        index = max_blocks - 1
        while index >= self._first_visible_block(num_blocks * self._limits.block_size):
            if pool.find(self._key(hashes[index])) is None:
                num_blocks = index
            index -= 1
        return num_blocks

    def hit_table(self, pool: BlockPool, sequence: Sequence, hashes: list[bytes]) -> list[int]:
        first = self._first_visible_block(len(hashes) * self._limits.block_size)
        return [NULL_BLOCK] * first + pool.find_leading(self._keys(hashes[first:]))

    def cache_blocks(
        self, pool: BlockPool, table: list[int], hashes: list[bytes], first: int
    ) -> None:
        super().cache_blocks(pool, table, hashes, max(first, table.count(NULL_BLOCK)))

    def remove_skipped_blocks(self, pool: BlockPool, table: list[int], position: int) -> None:
        """Free the blocks that are outside the window of every query from `position` on."""
        end = self._first_visible_block(position)
        begin = end
        while begin and table[begin - 1] != NULL_BLOCK:
            begin -= 1
        pool.release(table[begin:end])
        table[begin:end] = [NULL_BLOCK] * (end - begin)

    def _first_visible_block(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._limits.block_size


class CrossAttentionManager(CacheManager):
    """Holds an encoder's output: all its blocks are taken on admission, and never change.

    A request's salt covers its encoder input, so sequences with one salt share these blocks.
    """

    grows = False

    def __init__(self, group: int, limits: Limits, max_encoder_tokens: int) -> None:
        super().__init__(group, limits)
        self.table_width = limits.blocks_for(max_encoder_tokens)

    def describe(self) -> str:
        return "cross-attention"

    def max_blocks_held(self, num_blocks: int) -> int:
        return self.table_width

    def max_blocks_held_by(self, sequence: Sequence, num_blocks: int) -> int:
        return self._num_blocks(sequence)

    def num_blocks_on_admission(
        self, sequence: Sequence, table: list[int], num_prompt_blocks: int
    ) -> int:
        return self._num_blocks(sequence) - len(table)

    def on_admitted(self, pool: BlockPool, sequence: Sequence, num_allocated: int) -> None:
        """The encoder fills new blocks before this step's forward, so others may share them."""
        sequence.needs_encoder = num_allocated > 0
        if sequence.needs_encoder and (keys := self._keys(sequence)):
            pool.cache_blocks(sequence.blocks[self.group], keys)

    def longest_hit(self, pool: BlockPool, hashes: list[bytes], max_blocks: int) -> int:
        """Any: on a miss the encoder runs again, whatever the decoder's prefix."""
        return max_blocks

    def hit_table(self, pool: BlockPool, sequence: Sequence, hashes: list[bytes]) -> list[int]:
        """All of its blocks, or none."""
        blocks = pool.find_leading(self._keys(sequence))
        return blocks if len(blocks) == self._num_blocks(sequence) else []

    def cache_blocks(
        self, pool: BlockPool, table: list[int], hashes: list[bytes], first: int
    ) -> None:
        """The decoder's tokens add nothing to this group."""

    def _num_blocks(self, sequence: Sequence) -> int:
        return self._limits.blocks_for(sequence.request.num_encoder_tokens)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        salt = sequence.request.salt
        if salt is None:
            return []
        digest = hashlib.sha256(b"encoder" + salt).digest()
        return [digest + index.to_bytes(4) for index in range(self._num_blocks(sequence))]
