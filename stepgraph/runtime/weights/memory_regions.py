"""Memory that can be given back, and later taken again behind the same tensors."""

import abc
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepgraph import torch_private
from stepgraph.runtime.interrupts import uninterrupted

_ALIGNMENT = 512


class Region(abc.ABC):
    @abc.abstractmethod
    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Move the tensors here. Views that were taken of them before do not follow."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abc.abstractmethod
    def release(self) -> None:
        """Its tensors must not be touched until `restore`, after which they hold anything."""

    @abc.abstractmethod
    def restore(self) -> None: ...

    def close(self) -> None:
        self.release()


class HostRegion(Region):
    """No graph holds addresses here, so they may change."""

    def __init__(self) -> None:
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        self._storages += [(x, x.nbytes()) for x in map(Tensor.untyped_storage, tensors)]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.adopt([tensor := torch.empty(shape, dtype=dtype, device="cpu")])
        return tensor

    def release(self) -> None:
        for storage, _ in self._storages:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size in self._storages:
            storage.resize_(size)


class CardRegion(Region):
    """A range of virtual addresses that stays reserved, so that captured graphs stay valid."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device = driver, device
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = self._call("cuMemGetAllocationGranularity", self._kind, least)
        self._span = _round_up(torch.cuda.mem_get_info(device)[1], self._page)
        self._base = int(self._call("cuMemAddressReserve", self._span, 0, 0, 0))
        self._used = 0
        self._mapped: list[int] = []
        """The sizes of the mappings, which lie end to end."""

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            old = tensor.untyped_storage()
            new = self._take(old.nbytes()).copy_(old)
            tensor.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        like = torch.empty(shape, dtype=dtype, device="meta")
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        return tensor.set_(self._take(like.nbytes), 0, shape, like.stride())

    @uninterrupted()
    def release(self) -> None:
        torch.cuda.synchronize(self._device)
        while self._mapped:
            size = self._mapped.pop()
            self._call("cuMemUnmap", self._base + sum(self._mapped), size)

    def restore(self) -> None:
        self._map_up_to(self._used)

    def close(self) -> None:
        self.release()
        self._call("cuMemAddressFree", self._base, self._span)

    def _take(self, size: int) -> torch.UntypedStorage:
        start = _round_up(self._used, _ALIGNMENT)
        self._map_up_to(start + size)
        self._used = start + size
        return torch_private.storage_at(self._base + start, size, self._device)

    @uninterrupted()
    def _map_up_to(self, end: int) -> None:
        mapped = sum(self._mapped)
        if (size := _round_up(end, self._page) - mapped) <= 0:
            return
        create = functools.partial(self._call, "cuMemCreate", size, self._kind, 0)
        try:
            handle = create()
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # what torch holds unused, a trainer's too
            handle = create()
        try:
            self._call("cuMemMap", self._base + mapped, size, 0, handle, 0)
            self._mapped.append(size)
        finally:
            self._call("cuMemRelease", handle)  # the memory now lasts as long as the mapping
        self._call("cuMemSetAccess", self._base + mapped, size, [self._access], 1)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("the card has too little free memory for the engine")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
