"""Mapping a file of weights into memory, without reading any of its tensors."""

import math
import pickle
import sys
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from stepgraph.models.loading.mapped import mark_mapped

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def read_weights(path: Path) -> Iterable[tuple[str, Tensor]]:
    """The file's tensors, memory-mapped, so that they are copied straight to the device."""
    try:
        tensors = _map_safetensors(path) if path.suffix == ".safetensors" else _map_pickle(path)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged or holds more than tensors, and was not run; download it again, "
            "or convert it to safetensors"
        ) from error
    except (
        safetensors.SafetensorError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        OSError,
    ) as error:
        raise ValueError(
            f"{path} is cut off or damaged ({error}); download or copy it again"
        ) from error
    return tensors.items()


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    """The library's `get_tensor` reads each tensor's first page, and the kernel many after it.

    The library has checked that the tensors follow one another, up to the file's end.
    """
    with safetensors.safe_open(path, framework="pt") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        layouts = {name: (x.get_dtype(), x.get_shape()) for name, x in slices.items()}
    with path.open("rb") as raw_file:
        start = 8 + int.from_bytes(raw_file.read(8), "little")  # after the header
    whole = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
    tensors = {}
    for name, (kind, shape) in layouts.items():
        if kind not in _DTYPES:
            raise ValueError(f"{name} in {path} has the type {kind}, which is not supported")
        dtype = _DTYPES[kind]
        if kind == "F4":  # torch counts pairs of values
            if shape[-1] % 2:
                raise ValueError(f"{name} in {path} has rows of an odd number of FP4 values")
            shape[-1] //= 2
        end = start + math.prod(shape) * dtype.itemsize
        flat = torch.empty(0, dtype=dtype, device="cpu").set_(whole[start:end])
        tensors[name] = flat.view(shape)
        start = end
    mark_mapped(tensors.values())
    return tensors


def _map_pickle(path: Path) -> Mapping[str, Tensor]:
    with path.open("rb") as raw_file:
        zipped = raw_file.read(2) == b"PK"  # files from before torch 1.6 cannot be mapped
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipped)
    if not isinstance(tensors, Mapping):
        raise ValueError(f"{path} holds a {type(tensors).__name__}, and not tensors by name")
    if zipped and _byte_order(path) == sys.byteorder:  # else torch has written to the mapping
        # A pickle can also make a tensor in memory, whose storage is then resizable.
        stored = [x for x in tensors.values() if isinstance(x, Tensor)]
        mark_mapped(x for x in stored if not x.untyped_storage().resizable())
    return tensors


def _byte_order(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        records = [name for name in archive.namelist() if name.endswith("/byteorder")]
        return archive.read(records[0]).decode() if records else "little"
