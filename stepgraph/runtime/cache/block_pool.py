"""Allocating the KV cache's blocks, and prefix caching: finding a full block by its hash."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np


class BlockPool:
    """Owns every block's reference count, and the prefix cache's map from hashes to blocks.

    A block that no sequence holds is free. If it is in the prefix cache, it stays there until no
    empty block is left. Such blocks are then evicted, least recently used first.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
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

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        self.blocks_with_draft_kv.difference_update(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Take a reference to each block of a prefix cache hit."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Drop a reference to each block."""
        for block in reversed(blocks):  # so that a prefix's tail is evicted before its head
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._block_to_hash:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache_blocks(self, blocks: Sequence[int], hashes: Sequence[bytes]) -> None:
        """Add full blocks to the prefix cache. Of two blocks with one hash, the first stays."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if self._hash_to_block.setdefault(block_hash, block) == block:
                self._block_to_hash[block] = block_hash

    def find(self, block_hash: bytes) -> int | None:
        return self._hash_to_block.get(block_hash)

    def reset_prefix_cache(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._hash_to_block.clear()
        self._block_to_hash.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._hash_to_block[self._block_to_hash.pop(block)]
        return block


def extend_hashes(
    hashes: list[bytes],
    tokens: np.ndarray,
    block_size: int,
    hash_lookahead: int,
    salt: bytes,
    extra_keys: Sequence[bytes] = (),
) -> None:
    """Append to `hashes` those of the full blocks of `tokens` that it lacks.

    A block's hash covers the previous block's hash, its own tokens, the `hash_lookahead` tokens
    after them, and its entry of `extra_keys` if it has one. The chain starts from `salt`.
    """
    block_bytes = block_size * tokens.itemsize
    hashed_bytes = (block_size + hash_lookahead) * tokens.itemsize
    data = tokens[len(hashes) * block_size :].tobytes()
    digest = hashes[-1] if hashes else hashlib.sha256(b"salt" + salt).digest()
    for start in range(0, len(data) - hashed_bytes + 1, block_bytes):
        extra_key = extra_keys[len(hashes)] if len(hashes) < len(extra_keys) else b""
        digest = hashlib.sha256(digest + data[start : start + hashed_bytes] + extra_key).digest()
        hashes.append(digest)
