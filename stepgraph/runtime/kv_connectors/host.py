"""Blocks in pinned host memory. The device copies them in its own order, so no one waits."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph.runtime.kv_connectors.connector import Connector

_SLAB_BYTES = 2**28
"""Pinning is slow, so memory is taken as it is needed. Torch rounds it up to a power of two."""


class HostConnector(Connector):
    def __init__(self, max_bytes: int, block_bytes: int, device: torch.device) -> None:
        self._unallocated, self._block_bytes = max_bytes // block_bytes, block_bytes
        self._pinned = device.type == "cuda"
        self._free: list[Tensor] = []
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._claimed: set[bytes] = set()

    def claim(self, keys: Sequence[bytes]) -> int:
        count = next((i for i, key in enumerate(keys) if key not in self._entries), len(keys))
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
            if (room := self._room()) is not None:
                self._entries[key] = room.copy_(block, non_blocking=True)

    def _room(self) -> Tensor | None:
        if not self._free and self._unallocated:
            count = min(self._unallocated, max(1, _SLAB_BYTES // self._block_bytes))
            shape, self._unallocated = (count, self._block_bytes), self._unallocated - count
            slab = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
            self._free += slab.unbind()
        if self._free:
            return self._free.pop()
        oldest = next((key for key in self._entries if key not in self._claimed), None)
        return self._entries.pop(oldest) if oldest else None
