"""A thread pool that works after the main thread has ended, when `ThreadPoolExecutor` refuses to.

An engine may live on in another thread, as in a script that ends by starting a server's.
"""

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

_Job = tuple[Future[Any], Callable[[], Any]]


class ThreadPool(Executor):
    """Owns its threads, which end with `shutdown`, with the pool or with the process."""

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_work, args=[self._jobs], name=self._name, daemon=True)
            for _ in range(self._size)
        ]
        # The threads are daemons, and must outlast a user's `atexit` function that uses an engine.
        weakref.finalize(self, self._jobs.put, None).atexit = False
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        if os.getpid() != self._process:  # a forked child has none of the threads
            self._start()
        future: Future[Any] = Future()
        self._jobs.put((future, functools.partial(function, *arguments)))
        return future

    def shutdown(self, wait: bool = True) -> None:  # type: ignore[override]
        self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()


def _work(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # an idle thread must not keep its tensors
    jobs.put(None)  # for the next thread


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
