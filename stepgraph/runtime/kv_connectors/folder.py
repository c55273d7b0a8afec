"""Blocks in a folder. A thread reads and writes them, so that steps do not wait for the disk."""

import collections
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepgraph.compile.thread_pool import ThreadPool
from stepgraph.runtime.kv_connectors.block_files import BlockFiles
from stepgraph.runtime.kv_connectors.connector import Connector
from stepgraph.runtime.runner.transfer import DeviceEvent

_MAX_UNWRITTEN_BYTES = 2**30
"""Past this, steps wait for the disk after all, or memory would grow with the job."""
_MAX_INLINE_BYTES = 2**22
"""So little is read sooner than the next step would begin."""


class _Write(NamedTuple):
    keys: Sequence[bytes]
    done: Future[None]


class FolderConnector(Connector):
    """Owns the thread, and the blocks that are on their way to or from the files."""

    def __init__(self, folder: Path, max_bytes: int, block_bytes: int) -> None:
        self._files = BlockFiles(folder, max_bytes, block_bytes)
        self._block_bytes = block_bytes
        # One thread, so that a read sees every write before it.
        self._thread = ThreadPool(1, "stepgraph KV connector")
        self._writes: collections.deque[_Write] = collections.deque()
        self._unwritten: dict[bytes, Future[None]] = {}
        self._prefetched: Future[dict[bytes, bytearray]] | None = None
        self._claimed: dict[bytes, bytearray] = {}

    def prefetch(self, keys: Sequence[bytes]) -> Future[Any] | None:
        is_large = len(keys) * self._block_bytes > _MAX_INLINE_BYTES
        if not (is_large and (keys[0] in self._unwritten or self._files.exists(keys[0]))):
            return None
        self._prefetched = self._thread.submit(self._read_leading, keys)
        return self._prefetched

    def claim(self, keys: Sequence[bytes]) -> int:
        """Files are read by now, so that one that vanishes or is damaged is a plain miss."""
        prefetched, self._prefetched = self._prefetched, None
        found = prefetched.result() if prefetched else {}
        for count, key in enumerate(keys):
            data = self._claimed.get(key) or found.get(key) or self._read_once_written(key)
            if data is None:
                return count
            self._claimed[key] = data
        return len(keys)

    def refresh(self, key: bytes) -> bool:
        self._forget_written()
        return key in self._unwritten or self._files.refresh(key)

    def load(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        staged = _host_like(blocks)
        for key, block in zip(keys, staged.numpy(), strict=True):
            block[:] = np.frombuffer(self._claimed[key], np.uint8)
        blocks.copy_(staged, non_blocking=blocks.is_cuda)

    def drop_claims(self) -> None:
        self._claimed.clear()

    def save(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        while len(self._unwritten) * self._block_bytes > _MAX_UNWRITTEN_BYTES and self._writes:
            self._writes[0].done.result()
            self._forget_written()
        staged = _host_like(blocks).copy_(blocks, non_blocking=blocks.is_cuda)
        done = self._thread.submit(self._write, keys, staged, DeviceEvent(blocks.device))
        self._writes.append(_Write(keys, done))
        self._unwritten |= dict.fromkeys(keys, done)

    def last_save(self) -> Future[None] | None:
        return self._writes[-1].done if self._writes else None

    def close(self) -> None:
        self._thread.shutdown()

    def _forget_written(self) -> None:
        while self._writes and self._writes[0].done.done():
            keys, done = self._writes.popleft()
            for key in keys:
                self._unwritten.pop(key, None)
            done.result()

    def _read_once_written(self, key: bytes) -> bytearray | None:
        if written := self._unwritten.get(key):
            written.result()
        return self._files.read(key)

    def _read_leading(self, keys: Sequence[bytes]) -> dict[bytes, bytearray]:
        found = {}
        for key in keys:
            data = self._files.read(key)
            if data is None:
                break
            found[key] = data
        return found

    def _write(self, keys: Sequence[bytes], blocks: Tensor, copied: DeviceEvent) -> None:
        copied.wait()
        for key, block in zip(keys, blocks.numpy(), strict=True):
            self._files.write(key, block.data)


def _host_like(blocks: Tensor) -> Tensor:
    return torch.empty(blocks.shape, dtype=blocks.dtype, device="cpu", pin_memory=blocks.is_cuda)
