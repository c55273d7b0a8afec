"""Allocating recurrent state's entries, and choosing which snapshot to evict for one."""

from stepgraph.runtime.cache.block_pool import BlockPool

_PROBATIONARY_SHARE = 4
"""Once the pool is full, probationary snapshots keep one entry in so many."""


class StatePool(BlockPool):
    """A `BlockPool` of state entries, whose prefix cache holds the snapshots.

    Eviction is segmented LRU. A snapshot that is less likely to be used is *probationary* until
    its first hit, and those beyond their share go before any other.
    """

    def __init__(self, num_entries: int) -> None:
        super().__init__(num_entries)
        self._probationary: dict[int, None] = {}  # oldest first
        self._latest_hit: list[bytes] = []

    def allocate(self, count: int) -> list[int]:
        entries = super().allocate(count)
        for entry in entries:
            self._probationary.pop(entry, None)
        return entries

    def share_hit(self, block_hash: bytes) -> int:
        """Take a reference to the snapshot that a sequence starts from."""
        (entry,) = self.find_leading([block_hash])
        self.share([entry])
        self._probationary.pop(entry, None)
        self._latest_hit = [block_hash]
        return entry

    def allocate_snapshot(self, is_probationary: bool = False) -> int | None:
        """None if only the latest hit is left to evict: a whole job may be about to share it."""
        kept = self.find_leading(self._latest_hit)
        self.share(kept)
        entry = self.allocate(1)[0] if self.num_free else None
        self.release(kept)
        if entry is not None and is_probationary:
            self._probationary[entry] = None
        return entry

    def _evict(self) -> int:
        if len(self._probationary) > self.num_blocks // _PROBATIONARY_SHARE:
            oldest = next((x for x in self._probationary if x in self._evictable), None)
            if oldest is not None:
                self._evictable.move_to_end(oldest, last=False)
        return super()._evict()
