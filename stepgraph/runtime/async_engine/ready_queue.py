"""Waking the readers of many streams a few at a time."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

_READERS_PER_ITERATION = 8


class ReadyQueue:
    """Owns the wake-ups that one event loop's readers are due, and gives them in turn.

    A new request needs several iterations of the loop before its first token is out. If each of
    them served every stream, a few hundred streams would hold it up for 0.2 s.
    """

    def __init__(self) -> None:
        self._due: OrderedDict[Callable[[], None], None] = OrderedDict()

    def add(self, wake: Callable[[], None]) -> None:
        """Call it in the loop. A reader that is already due is not queued twice."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
        self._due[wake] = None

    def _wake_some(self) -> None:
        for _ in range(min(len(self._due), _READERS_PER_ITERATION)):
            self._due.popitem(last=False)[0]()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
