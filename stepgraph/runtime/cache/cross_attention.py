"""The cross-attention cache: keys and values of a request's encoder output, written once."""

import hashlib

from stepgraph.runtime.cache.block_pool import BlockPool
from stepgraph.runtime.request import Sequence


class CrossAttentionBlocks:
    """A request's salt covers its encoder input, so sequences with one salt share these blocks."""

    def __init__(self, pool: BlockPool, count: int) -> None:
        self._pool, self._count = pool, count

    def num_blocks_needed(self, sequence: Sequence) -> int:
        return self._count - sum(map(bool, map(self._pool.ref_count, self._cached(sequence))))

    def take(self, sequence: Sequence) -> None:
        cached = self._cached(sequence)
        self._pool.share(cached)
        sequence.cross_attention_blocks = cached or self._pool.allocate(self._count)
        sequence.needs_encoder = not cached
        if not cached and (keys := self._keys(sequence)):
            self._pool.cache_blocks(sequence.cross_attention_blocks, keys)

    def _cached(self, sequence: Sequence) -> list[int]:
        """The sequence's blocks if all of them are in the prefix cache, and otherwise none."""
        found = [x for x in map(self._pool.find, self._keys(sequence)) if x is not None]
        return found if len(found) == self._count else []

    def _keys(self, sequence: Sequence) -> list[bytes]:
        if (salt := sequence.request.salt) is None:
            return []
        digest = hashlib.sha256(b"source" + salt).digest()
        return [digest + index.to_bytes(4) for index in range(self._count)]
