"""What `LLM` asks of whatever runs its requests."""

import abc
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from stepgraph.runtime.engine.raw_request import RawRequest

Ticket = Hashable
"""Stands for one request."""


@dataclass(frozen=True)
class Facts:
    max_model_len: int
    capacity: int
    """How many requests can run at once."""
    default_sampling: dict[str, Any]
    generates: bool
    modality: str | None
    chat_template: str | None
    """The modality's, which goes before the tokenizer's."""
    image_token: str | None
    """The text that marks an image's place in a prompt."""


class Executor(abc.ABC):
    facts: Facts

    @abc.abstractmethod
    def prepare(self, jobs: Sequence[RawRequest], streamed: bool = False) -> list[Any]:
        """A ticket for each, or a `ValueError`. Nothing runs yet."""

    @abc.abstractmethod
    def submit(self, tickets: Sequence[Any], finished: deque[Any]) -> None:
        """Each will be put in `finished`."""

    @abc.abstractmethod
    def next_output(self, finished: deque[Any]) -> tuple[Ticket, Any]: ...

    @abc.abstractmethod
    def text_after(self, ticket: Any, start: int) -> str:
        """Wait for more of a streamed request's text. It is empty once the request has finished."""

    @abc.abstractmethod
    def end_call(self, tickets: Sequence[Any]) -> None:
        """Abort those that have not finished. Safe in a finalizer, but for launched ranks."""

    @abc.abstractmethod
    def tokenizer(self) -> Any: ...

    @abc.abstractmethod
    def call(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """Each rank's result of a method of its `Controls`."""

    @abc.abstractmethod
    def close(self) -> None: ...
