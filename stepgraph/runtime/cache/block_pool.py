"""Allocating the KV cache's blocks, and prefix caching: finding a full block by its hash."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockPool:
    """Owns every block's reference count, and the prefix cache's map from hashes to blocks.

    A block that no sequence holds is free. If it is in the prefix cache, it stays there until no
    empty block is left. Such blocks are then evicted, least recently used first.
    """

    def __init__(self, num_blocks: int, on_evict: Callable[[bytes], None] | None = None) -> None:
        """`on_evict` gets the hash of each block that is evicted."""
        self.num_blocks = num_blocks
        self._on_evict = on_evict
        self._ref_counts = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}
        self.blocks_with_draft_kv: set[int] = set()
        """Blocks whose draft-model layers are filled too. The drafter adds; `allocate` removes."""

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def count_free(self, blocks: Sequence[int]) -> int:
        ref_counts = self._ref_counts
        return [ref_counts[block] for block in blocks].count(0)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        self.blocks_with_draft_kv.difference_update(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Take a reference to each block of a prefix cache hit."""
        ref_counts = self._ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self._evictable[block]
            ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Drop a reference to each block."""
        ref_counts = self._ref_counts
        for block in reversed(blocks):  # so that a prefix's tail is evicted before its head
            ref_counts[block] -= 1
            if ref_counts[block]:
                continue
            if block in self._block_to_hash:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache_blocks(self, blocks: Sequence[int], hashes: Sequence[bytes]) -> None:
        """Add held blocks to the prefix cache. One with the same hash stays only if it is held."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            cached = self._hash_to_block.setdefault(block_hash, block)
            if cached != block:
                if self._ref_counts[cached]:
                    continue
                self.forget(block_hash)  # it would be evicted early, and cut off those after it
                self._hash_to_block[block_hash] = block
            self._block_to_hash[block] = block_hash

    def find(self, block_hash: bytes) -> int | None:
        return self._hash_to_block.get(block_hash)

    def find_leading(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of `hashes`, up to the first that is not in the prefix cache."""
        blocks: list[int] = []
        with contextlib.suppress(KeyError):  # `extend` keeps what it got before the error
            blocks.extend(map(self._hash_to_block.__getitem__, hashes))
        return blocks

    def forget(self, block_hash: bytes) -> None:
        """Take a hash out of the prefix cache, if it is there."""
        block = self._hash_to_block.pop(block_hash, None)
        if block is None:
            return
        del self._block_to_hash[block]
        if not self._ref_counts[block]:
            del self._evictable[block]
            self._empty.append(block)

    def reset_prefix_cache(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._hash_to_block.clear()
        self._block_to_hash.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._block_to_hash.pop(block)
        del self._hash_to_block[block_hash]
        if self._on_evict:
            self._on_evict(block_hash)
        return block
