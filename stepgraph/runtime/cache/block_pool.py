"""Who holds each block of the KV cache, and which prefixes can be found in it."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.marked: set[int] = set()
        """For a feature that adds to blocks later. A block loses its mark when it is allocated."""

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        self.marked.difference_update(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is evicted before its head
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def remember(self, blocks: Sequence[int], hashes: Sequence[bytes]) -> None:
        for block, digest in zip(blocks, hashes, strict=True):
            if self._block_of.setdefault(digest, block) == block:
                self._hash_of[block] = digest

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def reset_prefix_cache(self) -> None:
        self._empty += self._evictable
        for table in (self._evictable, self._block_of, self._hash_of):
            table.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block


def extend_hashes(
    hashes: list[bytes], tokens: np.ndarray, block_size: int, lookahead: int, salt: bytes,
    contents: Sequence[bytes] = (),
) -> None:  # fmt: skip
    """Hash the full blocks of `tokens` that `hashes` lacks.

    Each hash covers all before it, `lookahead` tokens after its block, and its entry of `contents`.
    """
    step, covered = block_size * tokens.itemsize, (block_size + lookahead) * tokens.itemsize
    data = tokens[len(hashes) * block_size :].tobytes()
    digest = hashes[-1] if hashes else hashlib.sha256(b"salt" + salt).digest()
    for start in range(0, len(data) - covered + 1, step):
        content = contents[len(hashes)] if len(hashes) < len(contents) else b""
        digest = hashlib.sha256(digest + data[start : start + covered] + content).digest()
        hashes.append(digest)
