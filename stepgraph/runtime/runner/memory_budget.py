"""How a device's memory is shared out, and how much is left for the KV cache."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stepgraph.config import EngineConfig
from stepgraph.runtime.limits import Limits

_DEFAULT_SHARE = 0.9
_CPU_CACHE_BYTES = 4 * 2**30
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass
class MemoryBudget:
    """Counts only this engine's own use, so that neighbours on the card cannot skew it."""

    device: torch.device
    whole: int
    total: int
    shares: dict[str, int] = field(default_factory=dict)
    _held: int = 0

    @classmethod
    def open(
        cls, device: torch.device, utilization: float | None, own_part: int | None = None
    ) -> "MemoryBudget":
        """`own_part` stands for the free memory on a card that ranks share."""
        if device.type != "cuda":
            whole = host_memory()
            return cls(device, whole, int(whole * (utilization or _DEFAULT_SHARE)))
        torch.cuda.empty_cache()
        free, whole = torch.cuda.mem_get_info(device)
        # A share of what is free leaves room for a second engine, whoever comes first.
        total = int(
            _DEFAULT_SHARE * (own_part or free) if utilization is None else utilization * whole
        )
        if total > free:
            raise ValueError(
                f"gpu_memory_utilization={utilization} asks for {gib(total)}, and the card has "
                f"{gib(free)} free; lower it, leave it out, or close what else uses the card"
            )
        return cls(device, whole, total, _held=torch.cuda.memory_reserved(device))

    @property
    def left(self) -> int:
        return self.total - sum(self.shares.values())

    def require_room_for_weights(self, size: int, dtype: torch.dtype) -> None:
        if size > self.left:
            narrower = 'dtype="bfloat16", ' if dtype.itemsize > 2 else ""
            raise ValueError(
                f"the model's weights take {gib(size)}, and the budget on {self.device} is "
                f"{gib(self.total)}; use {narrower}a smaller model, a device with more free "
                "memory, or a higher gpu_memory_utilization"
            )

    def count(self, name: str, unmeasured: int = 0) -> int:
        """Book what torch has taken on the card since the last count. Elsewhere, `unmeasured`."""
        size = unmeasured
        if self.device.type == "cuda":
            held = torch.cuda.memory_reserved(self.device)
            size, self._held = max(0, held - self._held), held
        if size:
            self.shares[name] = self.shares.get(name, 0) + size
        return size

    def book(self, name: str, size: int) -> None:
        """A known part of what torch has taken since the last count."""
        if size:
            self.shares[name], self._held = size, self._held + size

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around moving tensors that are counted into memory that torch does not know of."""
        before = self._reserved()
        yield
        self._held -= before - self._reserved()

    def _reserved(self) -> int:
        if self.device.type != "cuda":
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)

    def cache_blocks(self, config: EngineConfig, limits: Limits, block_bytes: int) -> int:
        # Twice what running requests can fill, so that finished prefixes have room too.
        ample = 2 * limits.max_num_seqs * limits.peak_blocks(limits.max_model_len)
        if not block_bytes:  # an encoder's hold nothing
            return ample
        if (
            asked := (config.num_gpu_blocks_override or 0) * block_bytes
            or config.kv_cache_memory_bytes
        ):
            if asked < block_bytes:
                raise ValueError(f"kv_cache_memory_bytes must be at least a block: {block_bytes}")
            if asked > self.whole:
                raise ValueError(
                    f"the KV cache would take {gib(asked)}, and {self.device} has "
                    f"{gib(self.whole)}; lower kv_cache_memory_bytes or num_gpu_blocks_override"
                )
            return asked // block_bytes
        room = self.left if self.device.type == "cuda" else min(self.left, _CPU_CACHE_BYTES)
        if room < block_bytes:
            used = ", ".join(f"{name} {gib(size)}" for name, size in self.shares.items())
            raise ValueError(
                f"no memory is left for the KV cache in a budget of {gib(self.total)} ({used}); "
                "raise gpu_memory_utilization, or lower max_num_seqs or max_num_batched_tokens"
            )
        return min(room // block_bytes, ample)


def host_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical
