"""A second CUDA stream, whose work overlaps the current stream's, also inside a CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

from stepgraph.kernels.graph_breaks import active_capture

_Result = TypeVar("_Result")


class SideStream:
    """Owns the stream. Its work runs in the order in which it was started."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    def start(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """Queue `work` behind the current stream's. It must have no graph break.

        The returned function makes the current stream wait for it, and gives its result. Keep what
        `work` reads until then, or the allocator would hand that memory out again.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work()
        done = self._stream.record_event()
        capture = active_capture.get()
        unjoined = capture.unjoined if capture else []
        unjoined.append(done)

        def wait() -> _Result:
            if done in unjoined:  # or a graph break has waited for it
                unjoined.remove(done)
                torch.cuda.current_stream().wait_event(done)
            return result

        return wait
