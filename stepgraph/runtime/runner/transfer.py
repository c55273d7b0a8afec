"""Copies between host and device that never make the host wait."""

import numpy as np
import torch
from torch import Tensor


def host_tensor(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """int32 memory that `device` can copy to and from on its own."""
    return torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """For occasional data. Torch keeps the pinned buffer until the copy is done."""
    staged = host_tensor(array.shape, device)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def download(tensor: Tensor) -> np.ndarray:
    """Start a copy. The array is filled by the time the step's outputs have arrived."""
    staged = host_tensor(tuple(tensor.shape), tensor.device)
    return staged.copy_(tensor, non_blocking=tensor.is_cuda).numpy()


class PinnedRing:
    """Pinned mirrors of one device buffer, taken in turn: one more than steps in flight."""

    def __init__(self, buffer: Tensor, steps_in_flight: int) -> None:
        self.buffer, self._turn = buffer, 0
        shape = tuple(buffer.shape)
        self._tensors = [host_tensor(shape, buffer.device) for _ in range(steps_in_flight + 1)]
        self._arrays = [tensor.numpy() for tensor in self._tensors]

    def advance(self) -> np.ndarray:
        self._turn = (self._turn + 1) % len(self._arrays)
        return self._arrays[self._turn]

    def send(self, lines: int) -> None:
        """Copy the start of the mirror that `advance` returned."""
        self.buffer[:lines].copy_(self._tensors[self._turn][:lines], self.buffer.is_cuda)

    def fetch(self, lines: int) -> np.ndarray:
        array = self.advance()
        self._tensors[self._turn][:lines].copy_(self.buffer[:lines], self.buffer.is_cuda)
        return array[:lines]


class DeviceEvent:
    """Marks the end of the work queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
