"""Leader and followers: of the threads that wait for outputs, one runs the steps for all."""

import threading
from collections.abc import Callable

_CHECK_SECONDS = 0.1
"""How often a follower checks whether Ctrl-C ended the leader before it woke a successor."""


class LeaderElection:
    """Owns the knowledge of which thread leads, and of what each follower waits for.

    A follower returns as soon as its own output is there, however long the leader's call lasts.
    """

    def __init__(self) -> None:
        self._electing = threading.Lock()
        self._leading = threading.Lock()
        self._leader: int | None = None
        self._followers: dict[threading.Event, Callable[[], object]] = {}

    def lead_or_follow(self, done: Callable[[], object], lead: Callable[[], None]) -> None:
        """Return once `done()` is true. `lead` runs steps until it is, if no other thread does."""
        thread = threading.get_ident()
        try:
            while not self._elect(thread):
                self._follow(done)
                if done():
                    return
            with self._leading:
                lead()
        finally:
            if self._leader == thread:
                self._leader = None
            if self._leader is None:
                self._wake_successor()

    def wake_finished(self) -> None:
        """The leader calls it after each step."""
        for wake_up, done in self._followers.copy().items():
            if done():
                wake_up.set()

    def _elect(self, thread: int) -> bool:
        with self._electing:
            if self._leader is None:
                self._leader = thread
            return self._leader == thread

    def _follow(self, done: Callable[[], object]) -> None:
        wake_up = threading.Event()
        try:
            self._followers[wake_up] = done
            if done() or self._leader is None:
                return
            if not wake_up.wait(_CHECK_SECONDS) and not self._leading.locked():
                self._leader = None
        finally:
            self._followers.pop(wake_up, None)

    def _wake_successor(self) -> None:
        """One is enough: if it has finished too, it wakes the next as it leaves."""
        if followers := list(self._followers):
            followers[0].set()
