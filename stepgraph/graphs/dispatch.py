"""An engine's graphs, each captured when a step first needs it."""

import functools
import time
from collections.abc import Callable, Collection, Sequence

import torch

from stepgraph.compile.counters import compilation_counter
from stepgraph.graphs.capture import Recording, record
from stepgraph.graphs.keys import GraphPolicy, StepKey


class GraphDispatcher:
    """All graphs share one memory pool: no two run at once, and results go to fixed buffers."""

    def __init__(
        self, policy: GraphPolicy, device: torch.device, splitting_ops: Collection[str]
    ) -> None:
        self.policy, self._device = policy, device
        self._splitting_ops = splitting_ops
        self.recordings: dict[StepKey, Recording] = {}
        self.pool_bytes = 0
        """Taken in one piece at first, which later graphs split whatever order they come in."""
        self._pool: object = None
        self.seconds, self.bytes_taken = 0.0, 0
        """Spent on captures so far. The bytes are the card's, so the driver's share counts too."""

    def find(self, key: StepKey) -> Callable[[], None] | None:
        recording = self.recordings.get(key)
        return recording.replay if recording else None

    def play(self, key: StepKey, run: Callable[[StepKey], None]) -> None:
        """For work that may be repeated, and so can be captured on a real step."""
        if key.graphed:
            (self.find(key) or self.prepare_all([key], run)[0])()
        else:
            run(key)

    def prepare_all(
        self, keys: Sequence[StepKey], run: Callable[[StepKey], None]
    ) -> list[Callable[[], None]]:
        """Capture those that are missing. `run` must have no effect on any request."""
        if missing := [key for key in keys if key not in self.recordings]:
            compilation_counter.num_gpu_runner_capture_triggers += 1
            started, (free, _) = time.perf_counter(), torch.cuda.mem_get_info(self._device)
            for key in missing:
                self._capture(key, run)
            self.seconds += time.perf_counter() - started
            self.bytes_taken += max(0, free - torch.cuda.mem_get_info(self._device)[0])
        return [self.recordings[key].replay for key in keys]

    def _capture(self, key: StepKey, run: Callable[[StepKey], None]) -> None:
        run(key)  # compiles and loads kernels, which a capture may not do
        pool = self._pool or torch.cuda.graph_pool_handle()

        def step() -> None:
            if self._pool is None:
                torch.empty(self.pool_bytes, dtype=torch.uint8, device=self._device)
            run(key)

        piecewise = self._splitting_ops if self.policy.is_piecewise(key) else ()
        caller, stream = torch.cuda.current_stream(), _capture_stream(self._device)
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                self.recordings[key] = record(step, pool, piecewise)
        finally:
            caller.wait_stream(stream)
        self._pool = pool
        compilation_counter.num_cudagraph_captured += self.recordings[key].num_segments


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for good on each stream it meets."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):  # have it taken now, and not from some graph's pool
        square = torch.zeros((16, 16), device=device, dtype=torch.float16)
        torch.mm(square, square)
        torch.addmm(square[0], square, square)
    return stream
