"""An LRU cache of LoRA adapters in host memory."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path

from stepgraph.config.hub import HubAccess
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.lora.files import Adapter, AdapterReader, adapter_files


class AdapterCache:
    """Owns the most recently used adapters, and weak references to any that requests hold.

    So there is one copy of an adapter's weights, however many requests use it.
    """

    def __init__(self, reader: AdapterReader, capacity: int, access: HubAccess) -> None:
        self._reader = reader
        self._capacity = capacity
        self._access = access
        self._lock = threading.Lock()
        self._alive = weakref.WeakValueDictionary[Hashable, Adapter]()
        self._recent: OrderedDict[Hashable, Adapter] = OrderedDict()
        self._hub_files: dict[str, tuple[Path, Path]] = {}

    def get(self, name: str) -> Adapter:
        """`name` is a folder, or a name on the Hugging Face Hub."""
        files = self._files(name)
        # A trainer may overwrite the files, so their versions are part of the key.
        key = (files, *map(_file_version, files))
        adapter = self._alive.get(key)
        if adapter is None:
            adapter = self._reader.read(*files)
        with self._lock:
            adapter = self._alive.setdefault(key, adapter)
            self._recent[key] = adapter
            self._recent.move_to_end(key)
            if len(self._recent) > self._capacity:
                self._recent.popitem(last=False)
        return adapter

    def evict_base_weight_copies(self) -> None:
        """Evict adapters that copy base weights, so that they are checked against the new ones."""
        with self._lock:
            for key, adapter in list(self._alive.items()):
                if adapter.copies_base_weights:
                    del self._alive[key]
                    self._recent.pop(key, None)

    def _files(self, name: str) -> tuple[Path, Path]:
        checkpoint = Checkpoint(name, access=self._access)
        if checkpoint.folder:
            return adapter_files(checkpoint)
        if name not in self._hub_files:
            self._hub_files[name] = adapter_files(checkpoint)
        return self._hub_files[name]


def _file_version(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns, status.st_size
