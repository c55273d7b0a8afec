"""Closing an engine safely while a call is using it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

CLOSED = "this LLM is closed"


class ClosableLock:
    """Guards an engine's resources, and frees them only once no call holds it.

    A holder that runs for long calls `require_open` now and then, and so lets go with an error.
    """

    def __init__(self) -> None:
        self.closed = False
        self.mutex = threading.Lock()
        self._process = os.getpid()
        self._holder: int | None = None
        self._free_on_release: Callable[[], None] | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        # Only a `with` on the mutex itself releases it wherever Ctrl-C comes.
        with self.mutex:
            self.require_open()
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = None
                if free := self._free_on_release:
                    self._free_on_release = None
                    free()

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(CLOSED)

    def close(self, free: Callable[[], None]) -> None:
        """Turn later calls away, and call `free` as soon as the holder has let go."""
        self.closed = True
        if self._holder == threading.get_ident():  # a signal handler or a callback, within a call
            self._free_on_release = free
            return
        if os.getpid() == self._process:  # a forked child lacks the thread that would let go
            with self.mutex:
                pass
        free()
