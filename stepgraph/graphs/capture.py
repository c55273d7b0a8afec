"""Capturing a function as CUDA graph segments, with an eager call at each graph break."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph import torch_private
from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.kernels.eager import is_eager_op
from stepgraph.kernels.graph_breaks import active_capture


class RetryCapture(Exception):
    """Raised by captured code that has failed, and will stay out of the graph the next time."""


@dataclass(frozen=True)
class CapturedGraph:
    """Owns the CUDA graphs of one function: a single graph, or segments around eager calls."""

    replay: Callable[[], None]
    num_segments: int


def capture_graph(
    function: Callable[[], None], pool: Any, breaks: Collection[str]
) -> CapturedGraph:
    """Capture on the current stream. `@eager` functions and the operations in `breaks` stay out.

    `function` must be safe to repeat: up to each break it is also run, so that the eager call
    sees real values.
    """
    capture = _SegmentedCapture(pool, breaks)
    # Collecting another engine's graph or event in the middle of a capture would break it.
    with gc_disabled(), _capturing(capture):
        try:
            capture.begin_segment()
            function()
            capture.end_segment()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error is the one to report
                _restart_invalidated_capture()
                capture.end_segment()
            raise

    actions = capture.actions

    def replay() -> None:
        for action in actions:
            action()

    if len(actions) == 1:
        return CapturedGraph(replay=actions[0], num_segments=1)
    return CapturedGraph(replay=replay, num_segments=(len(actions) + 1) // 2)


def _restart_invalidated_capture() -> None:
    """Swap the current stream's capture for an empty one, if a forbidden call has invalidated it.

    Torch fails to end such a capture before it cleans up, and its allocator and its random
    generator would go on as if capturing for the rest of the process.
    """
    from cuda.bindings import driver

    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    _, status = driver.cuStreamIsCapturing(stream)
    if status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        driver.cuStreamEndCapture(stream)  # it reports the invalidation, and ends the capture
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.cuStreamBeginCapture(stream, mode)


class _SegmentedCapture:
    """Owns a capture in progress: the open segment, and everything that a replay will call."""

    def __init__(self, pool: Any, breaks: Collection[str]) -> None:
        self._pool = pool
        self._breaks = breaks
        self._graph: torch.cuda.CUDAGraph | None = None
        self.actions: list[Callable[[], None]] = []
        """Alternately a segment's replay and an eager call."""
        self.unjoined: list[torch.cuda.Event] = []

    def begin_segment(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end_segment(self) -> None:
        graph = self._graph
        if graph is None:
            return
        while self.unjoined:  # a graph must end on one stream
            torch.cuda.current_stream().wait_event(self.unjoined.pop())
        with warnings.catch_warnings():  # two breaks in a row leave a segment empty
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
        self._graph = None
        self.actions.append(graph.replay)

    def call(self, name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if name not in self._breaks and not is_eager_op(name):
            return function(*arguments)
        self.end_segment()
        # Capturing runs nothing. Run the previous eager call and this segment to get real inputs.
        for action in self.actions[-2:]:
            action()
        with _capturing(None):
            example = function(*arguments)
        self.begin_segment()
        # The next segment reads the result from a fixed address in the pool.
        result = torch_private.map_tensors(torch.empty_like, example)
        # Non-owning views let other graphs in the pool reuse this memory, like any activation.
        inputs, outputs = torch_private.map_tensors(torch_private.unowned, (arguments, result))

        def call_eagerly() -> None:
            with _capturing(None):
                torch_private.map_tensors(Tensor.copy_, outputs, function(*inputs))

        self.actions.append(call_eagerly)
        return result


@contextlib.contextmanager
def _capturing(capture: _SegmentedCapture | None) -> Iterator[None]:
    token = active_capture.set(capture)
    try:
        yield
    finally:
        active_capture.reset(token)
