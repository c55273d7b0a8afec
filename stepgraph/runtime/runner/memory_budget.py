"""What takes a device's memory, and how much is left."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

_DEFAULT_UTILIZATION = 0.9
_CGROUP = Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")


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
        free, device_bytes = device_memory(device)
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


def device_memory(device: torch.device) -> tuple[int, int]:
    """A GPU's free and total bytes.

    An integrated GPU, such as the GB10, shares the host's memory. CUDA counts the host's page cache
    as used, though Linux gives that up on demand, so there the host's own figures count.
    """
    if torch.cuda.get_device_properties(device).is_integrated:
        return available_host_memory(), host_memory()
    return torch.cuda.mem_get_info(device)


def host_memory() -> int:
    """The host's physical memory in bytes, or the container's limit if that is lower."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, _container_limit() or physical)


def available_host_memory() -> int:
    """What this process can take without swapping, within its container's limit."""
    available = _read_counters(_MEMINFO)["MemAvailable:"] * 1024
    if limit := _container_limit():
        used = int((_CGROUP / "memory.current").read_text())
        page_cache = _read_counters(_CGROUP / "memory.stat")
        reclaimable = page_cache["active_file"] + page_cache["inactive_file"]
        available = min(available, max(0, limit - used + reclaimable))
    return available


def _container_limit() -> int | None:
    path = _CGROUP / "memory.max"
    limit = path.read_text().strip() if path.exists() else ""
    return int(limit) if limit.isdigit() else None


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
