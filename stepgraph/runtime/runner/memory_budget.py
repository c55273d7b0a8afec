"""What takes a device's memory, and how much is left for the KV cache."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stepgraph.config import EngineConfig
from stepgraph.runtime.cache.config import KVCacheConfig

_DEFAULT_UTILIZATION = 0.9
_CPU_CACHE_BYTES = 4 * 2**30
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass
class MemoryBudget:
    """Owns the account of an engine's memory, in bytes.

    It counts only this engine's own use, so that other processes on the GPU cannot skew it.
    """

    device: torch.device
    device_bytes: int
    total: int
    """What the engine may use."""
    usage: dict[str, int] = field(default_factory=dict)
    """What it uses, by purpose."""
    _accounted_bytes: int = 0
    """How much of torch's reserved memory has been counted, or was there before the engine."""

    @classmethod
    def open(
        cls, device: torch.device, utilization: float | None, rank_free_bytes: int | None = None
    ) -> "MemoryBudget":
        """`rank_free_bytes` is this rank's part of the free memory, where ranks share a GPU."""
        if device.type != "cuda":
            host_bytes = host_memory()
            return cls(device, host_bytes, int(host_bytes * (utilization or _DEFAULT_UTILIZATION)))
        torch.cuda.empty_cache()
        free, device_bytes = torch.cuda.mem_get_info(device)
        if utilization is None:
            # A fraction of what is free leaves room for a second engine, whichever starts first.
            total = int(_DEFAULT_UTILIZATION * (rank_free_bytes or free))
        else:
            total = int(utilization * device_bytes)
        if total > free:
            raise ValueError(
                f"gpu_memory_utilization={utilization} asks for {gib(total)}, and the GPU has "
                f"{gib(free)} free; lower it, leave it out, or close what else uses the GPU"
            )
        return cls(device, device_bytes, total, _accounted_bytes=torch.cuda.memory_reserved(device))

    @property
    def remaining(self) -> int:
        return self.total - sum(self.usage.values())

    def require_room_for_weights(self, size: int, dtype: torch.dtype) -> None:
        if size > self.remaining:
            narrower = 'dtype="bfloat16", ' if dtype.itemsize > 2 else ""
            raise ValueError(
                f"the model's weights take {gib(size)}, and the budget on {self.device} is "
                f"{gib(self.total)}; use {narrower}a smaller model, a device with more free "
                "memory, or a higher gpu_memory_utilization"
            )

    def measure(self, name: str, estimate: int = 0) -> int:
        """Charge to `name` what torch has reserved on the GPU since the last measurement.

        Other devices cannot be measured, and are charged `estimate`. Returns the charge.
        """
        size = estimate
        if self.device.type == "cuda":
            reserved = torch.cuda.memory_reserved(self.device)
            size = max(0, reserved - self._accounted_bytes)
            self._accounted_bytes = reserved
        if size:
            self.usage[name] = self.usage.get(name, 0) + size
        return size

    def charge(self, name: str, size: int) -> None:
        """Charge to `name` a known allocation, which the next measurement then leaves out."""
        if size:
            self.usage[name] = size
            self._accounted_bytes += size

    @contextlib.contextmanager
    def moving_tensors(self) -> Iterator[None]:
        """Keeps the account right while counted tensors move out of torch's allocator."""
        before = self._reserved_bytes()
        yield
        self._accounted_bytes -= before - self._reserved_bytes()

    def _reserved_bytes(self) -> int:
        if self.device.type != "cuda":
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)

    def num_cache_blocks(self, config: EngineConfig, cache: KVCacheConfig, block_bytes: int) -> int:
        """The number of KV cache blocks: what the config asks for, or else what fits."""
        # Twice what running requests can fill, so that the prefix cache has room too.
        limits = cache.limits
        max_useful_blocks = max(
            1, 2 * limits.max_num_seqs * cache.peak_blocks(limits.max_model_len)
        )
        if not block_bytes:  # an encoder-only model caches nothing
            return max_useful_blocks

        override_bytes = (config.num_gpu_blocks_override or 0) * block_bytes
        requested = override_bytes or config.kv_cache_memory_bytes
        if requested:
            if requested < block_bytes:
                raise ValueError(f"kv_cache_memory_bytes must be at least a block: {block_bytes}")
            if requested > self.device_bytes:
                raise ValueError(
                    f"the KV cache would take {gib(requested)}, and {self.device} has "
                    f"{gib(self.device_bytes)}; lower kv_cache_memory_bytes or "
                    "num_gpu_blocks_override"
                )
            return requested // block_bytes

        available = self.remaining
        if self.device.type != "cuda":
            available = min(available, _CPU_CACHE_BYTES)
        if available < block_bytes:
            used = ", ".join(f"{name} {gib(size)}" for name, size in self.usage.items())
            raise ValueError(
                f"no memory is left for the KV cache in a budget of {gib(self.total)} ({used}); "
                "raise gpu_memory_utilization, or lower max_num_seqs or max_num_batched_tokens"
            )
        return min(available // block_bytes, max_useful_blocks)


def host_memory() -> int:
    """The host's physical memory in bytes, or the container's limit if that is lower."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical
