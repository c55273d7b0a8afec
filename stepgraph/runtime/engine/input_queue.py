"""New requests and aborts, on their way from any thread to the engine core."""

from collections import deque
from collections.abc import Iterable

from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.request import Request


class InputQueue:
    """Owns what callers have sent and the core has not seen yet.

    An entry is removed only after the core has taken it, so that Ctrl-C loses none.
    """

    def __init__(self) -> None:
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()

    def add(self, requests: Iterable[Request]) -> None:
        self._added.extend(requests)

    def abort(self, requests: Iterable[Request]) -> None:
        self._aborted.extend(request for request in requests if not request.finished)

    def has_aborts(self) -> bool:
        return bool(self._aborted)

    def apply_before_step(self, core: EngineCore) -> None:
        """All ranks of a replica call it at the same point."""
        self.apply_now(core)

    def apply_now(self, core: EngineCore) -> None:
        """Hand over whatever needs no agreement with other ranks. Here that is everything."""
        while self._added or self._aborted:
            # Adds go first: another thread may add a request and abort it while this loop runs.
            if self._added:
                core.add_request(self._added[0])
                self._added.popleft()
            else:
                core.abort(self._aborted[0])
                self._aborted.popleft()
