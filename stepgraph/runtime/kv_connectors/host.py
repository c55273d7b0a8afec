"""Offloading KV blocks to pinned host memory. Copies are asynchronous, in stream order."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph.runtime.kv_connectors.connector import Connector

_SLAB_BYTES = 2**28
"""Pinning is slow, so memory is taken as it is needed. Torch rounds it up to a power of two."""


class HostConnector(Connector):
    """Owns an LRU cache of blocks in host memory. Claimed blocks are never evicted."""

    def __init__(self, max_bytes: int, block_bytes: int, device: torch.device) -> None:
        self._block_bytes = block_bytes
        self._num_unallocated = max_bytes // block_bytes
        self._pinned = device.type == "cuda"
        self._free: list[Tensor] = []
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._claimed: set[bytes] = set()

    def claim(self, keys: Sequence[bytes]) -> int:
        count = 0
        while count < len(keys) and keys[count] in self._entries:
            count += 1
        self._claimed.update(keys[:count])
        return count

    def refresh(self, key: bytes) -> bool:
        if key in self._entries:
            self._entries.move_to_end(key)
        return key in self._entries

    def load(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        for key, block in zip(keys, blocks, strict=True):
            block.copy_(self._entries[key], non_blocking=True)
            self._entries.move_to_end(key)

    def drop_claims(self) -> None:
        self._claimed.clear()

    def save(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        for key, block in zip(keys, blocks, strict=True):
            buffer = self._take_buffer()
            if buffer is not None:
                self._entries[key] = buffer.copy_(block, non_blocking=True)

    def _take_buffer(self) -> Tensor | None:
        """Memory for one block, evicting if need be. None if every stored block is claimed."""
        if not self._free and self._num_unallocated:
            count = min(self._num_unallocated, max(1, _SLAB_BYTES // self._block_bytes))
            self._num_unallocated -= count
            shape = (count, self._block_bytes)
            slab = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
            self._free += slab.unbind()
        if self._free:
            return self._free.pop()
        oldest = next((key for key in self._entries if key not in self._claimed), None)
        return self._entries.pop(oldest) if oldest else None
