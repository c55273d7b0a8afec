"""Showing the long phases of an engine's start on standard error. Only the first rank does."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

_DELAY_SECONDS = 2.0
"""A phase that ends sooner, as most do when their caches are warm, is not worth a line."""
_REFRESH_SECONDS = 1.0


def progress_bar(description: str, **options: Any) -> tqdm:
    """A bar that is erased when it closes. `options` are tqdm's."""
    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        options["disable"] = True  # never False, which would override TQDM_DISABLE
    return tqdm(desc=description, leave=False, **options)


@contextlib.contextmanager
def status_line(description: str, *, at_once: bool = False) -> Iterator[None]:
    """Show the description and the time so far, for work that cannot count its progress."""
    delay = 0 if at_once else _DELAY_SECONDS
    finished = threading.Event()
    with progress_bar(description, bar_format="{desc}: {elapsed}", delay=delay, miniters=0) as bar:

        def refresh() -> None:
            while not finished.wait(_REFRESH_SECONDS):
                bar.update(0)  # unlike `refresh`, it waits for the delay

        thread = threading.Thread(target=refresh, name="stepgraph status line", daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
