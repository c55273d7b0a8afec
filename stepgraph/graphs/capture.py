"""Recording a function as CUDA graph segments, with eager calls between them where it breaks."""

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


@dataclass(frozen=True)
class Recording:
    replay: Callable[[], None]
    num_segments: int


def record(function: Callable[[], None], pool: Any, breaks: Collection[str]) -> Recording:
    """Capture on the current stream. `@eager` functions and the operations in `breaks` stay out.

    `function` must be safe to repeat: up to each break it is also run, so that the eager call
    sees real values.
    """
    recorder = _Recorder(pool, breaks)
    # Collecting another engine's graph or event in the middle of a capture would break it.
    with gc_disabled(), _capturing(recorder):
        try:
            recorder.open()
            function()
            recorder.close()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error is the one to report
                recorder.close()
            raise

    actions = recorder.actions

    def replay() -> None:
        for action in actions:
            action()

    return Recording(actions[0] if len(actions) == 1 else replay, (len(actions) + 1) // 2)


class _Recorder:
    def __init__(self, pool: Any, breaks: Collection[str]) -> None:
        self._pool, self._breaks = pool, breaks
        self._graph: torch.cuda.CUDAGraph | None = None
        self.actions: list[Callable[[], None]] = []

    def open(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def close(self) -> None:
        if (graph := self._graph) is not None:
            with warnings.catch_warnings():  # two breaks in a row leave a segment empty
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
            self._graph = None
            self.actions.append(graph.replay)

    def call(self, name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if name not in self._breaks and not is_eager_op(name):
            return function(*arguments)
        self.close()
        for action in self.actions[-2:]:
            action()
        with _capturing(None):
            example = function(*arguments)
        self.open()
        # The next segment reads the result from a fixed address in the pool.
        result = torch_private.map_tensors(torch.empty_like, example)
        # Views that own nothing let other graphs reuse this memory, as they do any activation's.
        inputs, outputs = torch_private.map_tensors(torch_private.unowned, (arguments, result))

        def call_eagerly() -> None:
            with _capturing(None):
                torch_private.map_tensors(Tensor.copy_, outputs, function(*inputs))

        self.actions.append(call_eagerly)
        return result


@contextlib.contextmanager
def _capturing(recorder: _Recorder | None) -> Iterator[None]:
    token = active_capture.set(recorder)
    try:
        yield
    finally:
        active_capture.reset(token)
