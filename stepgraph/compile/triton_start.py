"""What Triton does once before its first launch, done in a thread while the model loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from stepgraph.compile.thread_pool import ThreadPool


def start(device_scope: Callable[[], AbstractContextManager[None]]) -> Callable[[], None]:
    """Returns a function that waits for it. An error is raised again at the first launch."""
    from triton.runtime import driver
    from triton.runtime.cache import triton_key

    def load() -> None:
        with device_scope():
            driver.active.get_current_target()  # compiles its C module, into our kernel cache
        triton_key()  # hashes hundreds of megabytes of Triton's own files, and remembers that

    thread = ThreadPool(1, "stepgraph start-up")
    thread.submit(load)
    return thread.shutdown
