"""Triton's hash of its own installation, which is part of every kernel's cache key."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def hashing() -> Iterator[None]:
    """Compute it beside the block. It reads hundreds of megabytes, and Triton remembers it."""
    from triton.runtime.cache import triton_key

    with ThreadPoolExecutor(1, "stepgraph start-up") as thread:
        thread.submit(triton_key)  # an error is raised again at the first launch
        yield
