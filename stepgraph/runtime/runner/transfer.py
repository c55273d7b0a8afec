"""Copies between host and device that never make the host wait."""

import numpy as np
import torch
from torch import Tensor


def host_tensor(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Uninitialized int32 host memory, pinned if `device` is a GPU."""
    return torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def pinned(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Host tensors of one dtype, as views of one pinned allocation if `device` is a GPU."""
    if device.type != "cuda":
        return tensors
    with torch.cuda.device(device):
        flat = torch.cat([x.flatten() for x in tensors]).pin_memory()
    parts = flat.split([x.numel() for x in tensors])
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """An int32 device copy, for occasional data. Torch keeps the pinned buffer alive."""
    staged = host_tensor(array.shape, device)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def download(tensor: Tensor) -> np.ndarray:
    """Start an int32 copy to the host. It is done by the time the step's outputs arrive."""
    staged = host_tensor(tuple(tensor.shape), tensor.device)
    return staged.copy_(tensor, non_blocking=tensor.is_cuda).numpy()


class PinnedRing:
    """Owns pinned host copies of one device buffer, which steps use in turn.

    There is one more than there are steps in flight, so none is reused before its copy is done.
    """

    def __init__(self, buffer: Tensor, steps_in_flight: int) -> None:
        self.buffer = buffer
        self._index = 0
        shape = tuple(buffer.shape)
        self._tensors = [host_tensor(shape, buffer.device) for _ in range(steps_in_flight + 1)]
        self._arrays = [tensor.numpy() for tensor in self._tensors]

    def advance(self) -> np.ndarray:
        """Move on to the next host copy, and return it."""
        self._index = (self._index + 1) % len(self._arrays)
        return self._arrays[self._index]

    def send(self, num_rows: int) -> None:
        """Start copying to the device the first rows of the array that `advance` returned."""
        host = self._tensors[self._index]
        self.buffer[:num_rows].copy_(host[:num_rows], non_blocking=self.buffer.is_cuda)

    def fetch(self, num_rows: int) -> np.ndarray:
        """Start copying the buffer's first rows to the host. Returns the array that they go to."""
        array = self.advance()
        host = self._tensors[self._index]
        host[:num_rows].copy_(self.buffer[:num_rows], non_blocking=self.buffer.is_cuda)
        return array[:num_rows]


class DeviceEvent:
    """A CUDA event behind the work queued so far. On other devices, work is done when queued."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
