"""Pausing Python's garbage collector, which can run between any two lines."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def gc_threshold(num_objects: int) -> Iterator[None]:
    """Collect only once there are so many more objects than after the last collection."""
    before = gc.get_threshold()
    gc.set_threshold(num_objects)
    try:
        yield
    finally:
        gc.set_threshold(*before)
