"""Closing an engine safely while a call is using it."""

import os
import threading
from collections.abc import Callable

CLOSED = "this LLM is closed"


class ClosableLock:
    """Guards an engine's resources, and frees them only once no call holds it.

    A holder that runs for long calls `require_open` now and then, and so lets go with an error.
    """

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._holder: int | None = None
        self._free_on_release: Callable[[], None] | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self._holder = threading.get_ident()
            self.require_open()
        except BaseException:
            self.release()
            raise

    def __exit__(self, *exception: object) -> None:
        self.release()

    def try_acquire(self) -> bool:
        """Take the lock if it is open and free."""
        if self.closed or not self._lock.acquire(blocking=False):
            return False
        self._holder = threading.get_ident()
        return True

    def release(self) -> None:
        self._holder = None
        free = self._free_on_release
        self._free_on_release = None
        self._lock.release()
        if free:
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
            with self._lock:
                pass
        free()
