"""Tensors that are mapped from a file, and which of their pages are read and stay in the process.

Left to itself, the kernel reads ahead into other ranks' parts, and counts every page that was ever
touched as the process's memory. Both functions here do nothing for a tensor that is not mapped.
"""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Iterable, Iterator

from torch import Tensor

_MAPPING = "stepgraph_mapping"
"""An attribute of a mapped storage, and so of every view of it: its file's range of addresses."""
_PREFETCH_BYTES = 2**17
"""Linux reads no more than the device's readahead for one call, which by default is this."""
_FAULT_AROUND_BYTES = 2**21
"""A page fault may map cached pages this far from it."""


def mark_mapped(tensors: Iterable[Tensor]) -> None:
    """They must all lie in one mapping of a file, and never be written to."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.numel()]
    if not storages:
        return
    start = min(storage.data_ptr() for storage in storages)
    end = max(storage.data_ptr() + storage.nbytes() for storage in storages)
    for storage in storages:
        setattr(storage, _MAPPING, range(start, end))


def prefetch(tensor: Tensor) -> None:
    """Start to read the pages that hold this view's elements, so that using it reads no others."""
    if _mapping(tensor) is None:
        return
    if not tensor.is_contiguous() and _is_cached(tensor):  # spare a call for each of its rows
        return
    for start, end in _runs(tensor):
        for address in range(start, end, _PREFETCH_BYTES):
            _advise(address, min(address + _PREFETCH_BYTES, end), mmap.MADV_WILLNEED)


def release(tensor: Tensor) -> None:
    """Leave its pages to the page cache. It stays valid, and using it again maps them again."""
    mapping = _mapping(tensor)
    if mapping is None:
        return
    start = max(mapping.start, tensor.data_ptr() - _FAULT_AROUND_BYTES)
    end = min(mapping.stop, _last_address(tensor) + _FAULT_AROUND_BYTES)
    _advise(start, end, mmap.MADV_DONTNEED)


def _mapping(tensor: Tensor) -> range | None:
    return getattr(tensor.untyped_storage(), _MAPPING, None) if tensor.numel() else None


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Sizes and strides in bytes, from the innermost axis in memory."""
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return sorted(zip(tensor.shape, strides, strict=True), key=lambda axis: axis[1])


def _last_address(tensor: Tensor) -> int:
    return tensor.data_ptr() + sum((size - 1) * stride for size, stride in _axes(tensor))


def _is_cached(tensor: Tensor) -> bool:
    """Whether the page cache has all from its first element to its last.

    Linux always says so of a file that the process neither owns nor may write.
    """
    start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
    num_pages = (_last_address(tensor) - start) // mmap.PAGESIZE + 1
    flags = ctypes.create_string_buffer(num_pages)
    failed = _libc().mincore(start, num_pages * mmap.PAGESIZE, flags)
    return not failed and 0 not in flags.raw


def _runs(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """The ranges of addresses that a view covers. A gap of less than a page is part of one."""
    length = tensor.itemsize
    outer_offsets = []
    for size, stride in _axes(tensor):
        if stride < length + mmap.PAGESIZE:
            length += (size - 1) * stride
        else:
            outer_offsets.append(range(0, size * stride, stride))
    first = tensor.data_ptr()
    for offsets in itertools.product(*reversed(outer_offsets)):
        start = first + sum(offsets)
        yield start, start + length


def _advise(start: int, end: int, advice: int) -> None:
    """If it fails, loading only reads or keeps more."""
    aligned = start - start % mmap.PAGESIZE
    _libc().madvise(aligned, end - aligned, advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return libc
