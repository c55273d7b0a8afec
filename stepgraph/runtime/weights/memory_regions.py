"""Memory that sleep mode can free, and later allocate again behind the same tensors."""

import abc
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from stepgraph import torch_private
from stepgraph.kernels.cuda_driver import call_driver
from stepgraph.kernels.host_math import round_up
from stepgraph.runtime.interrupts import uninterrupted

_ALIGNMENT = 512


class MemoryRegion(abc.ABC):
    """Owns the memory of a set of tensors, which is released and restored as a whole."""

    @abc.abstractmethod
    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Move the tensors here. Views that were taken of them before do not follow."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abc.abstractmethod
    def release(self) -> None:
        """Its tensors must not be touched until `restore`, which leaves them uninitialized."""

    @abc.abstractmethod
    def restore(self) -> None: ...

    def close(self) -> None:
        self.release()


class HostRegion(MemoryRegion):
    """For the CPU. It resizes storages, since no CUDA graph depends on their addresses."""

    def __init__(self) -> None:
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            self._storages.append((storage, storage.nbytes()))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self.adopt([tensor])
        return tensor

    def release(self) -> None:
        for storage, _ in self._storages:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size in self._storages:
            storage.resize_(size)


class CudaRegion(MemoryRegion):
    """A bump allocator on CUDA's virtual memory API, like vLLM's `CuMemAllocator`.

    `release` unmaps the physical memory. The addresses stay reserved, so CUDA graphs stay valid.
    """

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._device = device
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granularity = call_driver("cuMemGetAllocationGranularity", self._properties, minimum)
        _, total_bytes = torch.cuda.mem_get_info(device)
        self._reserved_bytes = round_up(total_bytes, self._granularity)
        self._base = int(call_driver("cuMemAddressReserve", self._reserved_bytes, 0, 0, 0))
        self._used_bytes = 0
        self._mapping_sizes: list[int] = []
        """The sizes of the mappings, which lie end to end from `_base`."""

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            old = tensor.untyped_storage()
            new = self._allocate(old.nbytes()).copy_(old)
            tensor.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        like = torch.empty(shape, dtype=dtype, device="meta")
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        return tensor.set_(self._allocate(like.nbytes), 0, shape, like.stride())

    @uninterrupted()
    def release(self) -> None:
        torch.cuda.synchronize(self._device)
        while self._mapping_sizes:
            size = self._mapping_sizes.pop()
            call_driver("cuMemUnmap", self._base + sum(self._mapping_sizes), size)

    def restore(self) -> None:
        self._map_up_to(self._used_bytes)

    def close(self) -> None:
        self.release()
        call_driver("cuMemAddressFree", self._base, self._reserved_bytes)

    def _allocate(self, size: int) -> torch.UntypedStorage:
        start = round_up(self._used_bytes, _ALIGNMENT)
        self._map_up_to(start + size)
        self._used_bytes = start + size
        return torch_private.storage_at(self._base + start, size, self._device)

    @uninterrupted()
    def _map_up_to(self, end: int) -> None:
        mapped = sum(self._mapping_sizes)
        size = round_up(end, self._granularity) - mapped
        if size <= 0:
            return
        create = functools.partial(call_driver, "cuMemCreate", size, self._properties, 0)
        try:
            handle = create()
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # free torch's cached blocks, including a trainer's
            handle = create()
        try:
            call_driver("cuMemMap", self._base + mapped, size, 0, handle, 0)
            self._mapping_sizes.append(size)
        finally:
            call_driver("cuMemRelease", handle)  # the memory now lasts as long as the mapping
        call_driver("cuMemSetAccess", self._base + mapped, size, [self._access], 1)
