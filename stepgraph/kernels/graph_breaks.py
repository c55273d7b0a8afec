"""Graph breaks: how an operation stays out of the CUDA graph that is being captured around it.

Compiled code calls operations by name and can hand them nothing but tensors and constants. So,
like the stream's own capture state, the capture in progress is looked up rather than passed.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch


class Capture(Protocol):
    """A CUDA graph capture in progress. graphs/capture.py implements it."""

    unjoined: list[torch.cuda.Event]
    """The ends of work on other streams that the capture's stream has not waited for yet."""

    def call(self, name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Run the operation `name`: inside the graph, or between two segments of it."""


active_capture: ContextVar[Capture | None] = ContextVar("active_capture", default=None)


def breakable(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a capture in progress decides whether it goes in the graph."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        capture = active_capture.get()
        return capture.call(name, function, arguments) if capture else function(*arguments)

    return call
