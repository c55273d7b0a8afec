"""An engine's graphs, each captured when a step first needs it."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Sequence

import torch

from stepgraph.compile.counters import compilation_counter
from stepgraph.graphs.capture import CapturedGraph, RetryCapture, capture_graph
from stepgraph.graphs.keys import GraphPolicy, StepKey


class GraphDispatcher:
    """Owns an engine's captured CUDA graphs, by `StepKey`, and their memory pool.

    All graphs can share one pool because no two run at once and results go to fixed buffers.
    """

    def __init__(
        self, policy: GraphPolicy, device: torch.device, splitting_ops: Collection[str]
    ) -> None:
        self.policy = policy
        self._device = device
        self._splitting_ops = splitting_ops
        self._pool: object = None
        self._loaded_forwards: set[StepKey] = set()
        self.captured_graphs: dict[StepKey, CapturedGraph] = {}
        self.pool_bytes = 0
        """The first capture allocates this as one block, so capture order causes no growth."""
        self.capture_seconds = 0.0
        """Time spent capturing so far."""
        self.capture_bytes = 0
        """GPU memory that captures have used so far, the driver's own allocations included."""

    def find(self, key: StepKey) -> Callable[[], None] | None:
        """The function that replays this key's graph, if it has been captured."""
        captured = self.captured_graphs.get(key)
        return captured.replay if captured else None

    def replay_or_run(self, key: StepKey, run: Callable[[StepKey], None]) -> None:
        """Replay the key's graph, capturing it first if needed. A key without one runs eagerly.

        Capturing calls `run` extra times on a real step's inputs, so it must be idempotent.
        """
        if not key.graphed:
            run(key)
            return
        replay = self.find(key) or self.capture_missing([key], run)[0]
        replay()

    def capture_missing(
        self,
        keys: Sequence[StepKey],
        run: Callable[[StepKey], None],
        load_kernels: Callable[[StepKey], None] | None = None,
    ) -> list[Callable[[], None]]:
        """Capture the missing graphs, and return each key's replay function.

        `run` must have no effect on any request. `load_kernels` is a quicker way to launch each of
        its kernels once.
        """
        missing = [key for key in keys if key not in self.captured_graphs]
        if missing:
            compilation_counter.num_gpu_runner_capture_triggers += 1
            started = time.perf_counter()
            free_before, _ = torch.cuda.mem_get_info(self._device)
            for key in missing:
                while key not in self.captured_graphs:
                    with contextlib.suppress(RetryCapture):
                        self._load_kernels(key, load_kernels or run)
                        self._capture(key, run)
            self.capture_seconds += time.perf_counter() - started
            free_after, _ = torch.cuda.mem_get_info(self._device)
            self.capture_bytes += max(0, free_before - free_after)
        return [self.captured_graphs[key].replay for key in keys]

    def clear(self) -> None:
        """Drop every graph and their memory pool, as when the process groups in them change."""
        if self.captured_graphs:
            torch.cuda.synchronize(self._device)
        self.captured_graphs.clear()
        self._loaded_forwards.clear()
        self._pool = None
        self.capture_bytes = 0

    def _load_kernels(self, key: StepKey, run: Callable[[StepKey], None]) -> None:
        """Launch the key's kernels before its capture, which may not compile or load them.

        A forward that has run for another sampler level is left out.
        """
        forward = key._replace(sampler_level=None)
        may_draft = key.decode_query_len > 1  # a whole verify step is more than its two halves
        if key.sampler_level is not None and forward in self._loaded_forwards and not may_draft:
            key = key._replace(num_tokens=0)
        run(key)
        self._loaded_forwards.add(forward)

    def _capture(self, key: StepKey, run: Callable[[StepKey], None]) -> None:
        pool = self._pool or torch.cuda.graph_pool_handle()

        def step() -> None:
            if self._pool is None:  # freed at once, but the pool keeps the block
                torch.empty(self.pool_bytes, dtype=torch.uint8, device=self._device)
            run(key)

        breaks = self._splitting_ops if self.policy.is_piecewise(key) else ()
        caller_stream = torch.cuda.current_stream()
        stream = _capture_stream(self._device)
        stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(stream):
                self.captured_graphs[key] = capture_graph(step, pool, breaks)
        finally:
            caller_stream.wait_stream(stream)
        self._pool = pool
        compilation_counter.num_cudagraph_captured += self.captured_graphs[key].num_segments


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per device, because cuBLAS never frees the workspace of a stream it has used."""
    stream = torch.cuda.Stream(device)
    # Make cuBLAS allocate its workspace now, outside any graph's pool.
    with torch.cuda.stream(stream):
        square = torch.zeros((16, 16), device=device, dtype=torch.float16)
        torch.mm(square, square)
        torch.addmm(square[0], square, square)
    return stream
