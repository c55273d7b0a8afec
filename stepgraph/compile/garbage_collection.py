"""Pausing Python's garbage collector, which can run between any two lines."""

import contextlib
import gc
from collections.abc import Iterator

_HIGH_THRESHOLD = 100_000
"""New objects between collections. Python's 700 soon lead to one of the whole heap, at 0.2 s."""


@contextlib.contextmanager
def gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # or another thread has paused it, and may resume it at any moment
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def gc_threshold_raised() -> Iterator[None]:
    """For long work that may leave cycles behind, and so cannot do without the collector."""
    before = gc.get_threshold()
    was_low = before[0] < _HIGH_THRESHOLD
    try:
        if was_low:  # or another thread has raised it, and may restore it at any moment
            gc.set_threshold(_HIGH_THRESHOLD)
        yield
    finally:
        if was_low:
            gc.set_threshold(*before)
