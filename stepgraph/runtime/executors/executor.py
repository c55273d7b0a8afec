"""What `LLM` asks of whatever runs its requests."""

import abc
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.text.tokenizer import Tokenizer

Handle = TypeVar("Handle")
"""An executor's own object for one request. It is hashable."""


@dataclass(frozen=True)
class EngineInfo:
    """What `LLM` must know of an engine, which may be in another process."""

    max_model_len: int
    max_num_seqs: int
    """Over all replicas."""
    default_sampling: dict[str, Any]
    generates: bool
    chat_template: str | None
    """The modality's, which goes before the tokenizer's."""
    image_token: str | None
    """The text that marks an image's place in a prompt."""
    is_compiled: bool
    quantizes_activations: bool
    weights: str
    """Their type and their kind of device, in words."""


class Executor(abc.ABC, Generic[Handle]):
    """A call of `LLM` is `prepare`, `submit`, `next_output` for each request, and `end_call`.

    Threads may make calls at once. Each call has an output queue of its own.
    """

    info: EngineInfo

    @abc.abstractmethod
    def prepare(self, raw_requests: Sequence[RawRequest], streamed: bool = False) -> list[Handle]:
        """Check and tokenize all of them, or raise a `ValueError`. Nothing runs yet."""

    @abc.abstractmethod
    def submit(self, requests: Sequence[Handle], output_queue: deque[Handle]) -> None:
        """Each is appended to `output_queue` when it has finished."""

    @abc.abstractmethod
    def next_output(self, output_queue: deque[Handle]) -> tuple[Handle, Any]:
        """Wait for a request of the queue to finish. Returns it and its output."""

    @abc.abstractmethod
    def text_after(self, request: Handle, start: int) -> str:
        """Wait for a streamed request's text past `start`. It is empty once there is no more."""

    @abc.abstractmethod
    def end_call(self, requests: Sequence[Handle]) -> None:
        """Abort those that have not finished."""

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abc.abstractmethod
    def collective_rpc(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """Each rank's result of `explain`, `why_not_cached` or a method of `Controls`."""

    @abc.abstractmethod
    def close(self) -> None: ...
