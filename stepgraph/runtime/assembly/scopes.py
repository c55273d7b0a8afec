"""The contexts that an engine is built and driven in."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from stepgraph.compile import folders


@dataclass(frozen=True)
class DeviceScope:
    """Shields the engine's work from the caller's torch settings, and restores them afterwards."""

    device: torch.device
    stream: torch.cuda.Stream | None
    """Steps may still be running when a call returns, so all calls must share one stream."""
    kernel_cache: Path | None

    @classmethod
    def on_current_stream(cls, device: torch.device, kernel_cache: Path | None) -> "DeviceScope":
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        return cls(device, stream, kernel_cache)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if torch.is_autocast_enabled(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self.stream))
                kernel_cache = self.kernel_cache or folders.scratch_folder()
                stack.enter_context(folders.kernel_folder(kernel_cache))
            yield


@contextlib.contextmanager
def out_of_memory_as_value_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the engine does not fit in the device's memory; lower max_num_seqs, "
            "max_num_batched_tokens, max_model_len or the size you set for the KV cache"
        ) from error


class Stopwatch:
    """Owns the time that each phase of the start-up took."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self.laps[name] = self.laps.get(name, 0) + now - self._last
        self._last = now
