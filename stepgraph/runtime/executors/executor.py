"""What `LLM` asks of whatever runs its requests."""

import abc
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from stepgraph.models.pooling import PoolingConfig
from stepgraph.models.speech import SpeechModel
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import SequenceDelta
from stepgraph.runtime.text.tokenizer import Tokenizer

Handle = TypeVar("Handle")
"""An executor's own object for one request. It is hashable.

One that is to be streamed has the `prompt` and `prompt_token_ids` that its output will have.
"""
Method = str | Callable[..., Any]
"""The name of a method of `RankWorker`, or a function that takes one."""


@dataclass(frozen=True)
class EngineInfo:
    """What `LLM` must know of an engine, which may be in another process."""

    architecture: str | None
    dtype: torch.dtype
    max_model_len: int
    max_num_seqs: int
    """Over all replicas."""
    default_sampling: dict[str, Any]
    eos_ids: frozenset[int]
    generates: bool
    pooling: PoolingConfig | None
    modality: str | None
    chat_template: str | None
    """The modality's, which goes before the tokenizer's."""
    image_token: str | None
    """The text that marks an image's place in a prompt."""
    speech: SpeechModel | None
    is_compiled: bool
    quantizes_activations: bool
    weights: str
    """Their type and their kind of device, in words."""
    num_replicas: int

    @property
    def tasks(self) -> tuple[str, ...]:
        if self.pooling:
            return self.pooling.tasks
        return ("generate", "transcription") if self.speech else ("generate",)


class Executor(abc.ABC, Generic[Handle]):
    """A call of `LLM` is `prepare`, `submit`, `next_output` for each request, and `end_call`.

    Threads may make calls at once. Each call has an output queue of its own.
    """

    info: EngineInfo

    @abc.abstractmethod
    def prepare(self, raw_requests: Sequence[RawRequest], streamed: bool = False) -> list[Handle]:
        """Check and tokenize all of them, or raise a `ValueError`. Nothing runs yet."""

    @abc.abstractmethod
    def submit(
        self,
        requests: Sequence[Handle],
        output_queue: deque[Handle],
        delta_queue: deque[tuple[Handle, SequenceDelta]] | None = None,
    ) -> None:
        """Each is appended to `output_queue` when it has finished.

        Requests that were prepared as streamed need a `delta_queue`, which gets their new tokens.
        """

    @abc.abstractmethod
    def next_output(self, output_queue: deque[Handle]) -> tuple[Handle, Any]:
        """Wait for a request of the queue to finish. Returns it and its output."""

    @abc.abstractmethod
    def has_output(self, output_queue: deque[Handle]) -> bool:
        """Whether a request of the queue has an output."""

    @abc.abstractmethod
    def take_outputs(self, output_queue: deque[Handle]) -> list[tuple[Handle, Any]]:
        """The requests of the queue that have an output, each with it. No step runs."""

    @abc.abstractmethod
    def run_until(self, done: Callable[[], object]) -> None:
        """Run steps until `done()`, which must be true by the time that all requests have ended."""

    @abc.abstractmethod
    def end_call(self, requests: Sequence[Handle]) -> None:
        """Abort those that have not finished."""

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abc.abstractmethod
    def collective_rpc(self, method: Method, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Each rank's result."""

    def scale(self, num_replicas: int, drain_timeout: float, takes_steps: bool) -> None:
        """Change the number of replicas. Without `takes_steps`, another thread runs the steps."""
        raise ValueError("scale_elastic_ep needs enable_elastic_ep=True")

    def check_health(self) -> None:
        """Raise if a process of the engine has died."""

    @abc.abstractmethod
    def close(self) -> None: ...
