"""A request on the host, and its sequences: one for each of its `n` completions."""

from collections import abc, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import RequestMetrics
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.sampling_params import SamplingParams

_LOGPROB_ENTRY_BYTES = 12  # three 32-bit words: token id, logprob and rank


class Order(NamedTuple):
    """A sequence's place in line, compared field by field."""

    priority: int
    is_new: bool  # False once it has been admitted
    number: int  # of its arrival while it is new, and then of its first admission


_NOT_QUEUED = Order(priority=0, is_new=True, number=0)


class EmbeddingRange(NamedTuple):
    """Input embeddings that the model reads in place of those of `length` consecutive tokens."""

    position: int
    length: int
    fetch: abc.Callable[[int, int], Any]
    """`fetch(begin, end)` is a tensor [end - begin, hidden_size], counted from `position`."""


class PrefillResult(NamedTuple):
    """What is known of a request once its prompt has been computed."""

    prompt_logprobs: np.ndarray | None
    num_cached_tokens: int
    metrics: RequestMetrics


class SequenceEnd(NamedTuple):
    text: str
    """The whole completion's, cut at its stop string."""
    finish_reason: str
    stop_reason: int | str | None


class SequenceDelta(NamedTuple):
    """What a step added to one sequence of a streamed request. Its reader makes the text."""

    sequence_index: int
    start: int
    """The offset of `token_ids` in the completion. After an interrupt, they may be repeats."""
    token_ids: list[int]
    logprobs: np.ndarray | None = None
    prefill: PrefillResult | None = None
    """Only in the first delta of the first sequence."""
    end: SequenceEnd | None = None


class OutputConstraint(Protocol):
    """A grammar's say in where a sequence may end. `index` is the sequence's."""

    def ends_at_stop_id(self, index: int, tokens: np.ndarray) -> bool:
        """Whether the last token, a stop id, ends the sequence."""

    def is_exhausted(self, index: int, tokens: np.ndarray) -> bool:
        """Whether the output is complete, and nothing but its end may follow."""


class LogprobLog:
    """Owns a sequence's logprob entries [positions, width, 3], as they reach the host."""

    def __init__(self, width: int) -> None:
        self.width = width  # the sampled token and its alternatives
        self._data = bytearray()

    def store(self, index: int, entries: np.ndarray) -> None:
        """Replaces all from `index` on: those were of rejected drafts, or of dropped steps."""
        start = index * self.width * _LOGPROB_ENTRY_BYTES
        self._data[start:] = entries[:, : self.width].tobytes()

    def read(self, start: int, end: int) -> np.ndarray:
        return np.frombuffer(self._data, np.int32).reshape(-1, self.width, 3)[start:end].copy()


@dataclass(eq=False, slots=True)
class Request:
    """One checked prompt with its settings, from submission until its output is built."""

    id: str
    prompt: str | None
    prompt_token_ids: np.ndarray
    priority: int
    metrics: RequestMetrics
    sampling_params: SamplingParams | None = None
    pooling_params: PoolingParams | None = None
    """A request has `sampling_params` or `pooling_params`, by the engine's task."""
    call_id: int = 0
    """The same for the requests of one call."""
    salt: bytes | None = None
    """Starts the chain of its block hashes. With None it does not use the prefix cache."""
    sequences: list["Sequence"] = field(default_factory=list)
    feature_state: dict[object, Any] = field(default_factory=dict)
    """What each feature's `check` worked out, by feature."""
    num_cached_tokens: int = 0
    prompt_logprobs: np.ndarray | None = None
    has_cache_salt: bool = False
    lora: LoRARequest | None = None
    constraint: OutputConstraint | None = None
    prompt_embeds: Any = None
    """The caller's `prompt_embeds`. `prompt_token_ids` are then zeros."""
    media: Any = None
    """What its modality made of `multi_modal_data`."""
    num_encoder_tokens: int = 0
    """How many keys its cross-attention has."""
    input_embeddings: list[EmbeddingRange] = field(default_factory=list)
    pooled: np.ndarray | None = None
    block_extra_keys: list[bytes] = field(default_factory=list)
    """What the first blocks' hashes must cover besides their tokens, such as images."""
    output_queue: "deque[Request] | None" = None
    """Its call's queue, to which it is appended when it has finished."""
    delta_queue: "deque[tuple[Request, SequenceDelta]] | None" = None
    """Only a streamed request has one. Several may share it."""

    @property
    def params(self) -> SamplingParams:
        """`sampling_params`, for code that only a request to generate reaches."""
        assert self.sampling_params is not None, "a pooling request samples nothing"
        return self.sampling_params

    @property
    def finished(self) -> bool:
        return self.metrics.finished_time is not None


@dataclass(eq=False, slots=True)
class Sequence:
    """One completion of a request. It is what the scheduler schedules."""

    request: Request
    index: int
    tokens: np.ndarray
    """The prompt and the output so far. Out of date in a slot: see `Scheduler.get_token_ids`."""
    max_length: int
    """In tokens, prompt included."""
    order: Order = _NOT_QUEUED
    """The lowest is preempted last, and admitted first but for what `WaitingQueue` lets ahead."""
    seed: int = 0
    max_cached_tokens: int = 2**31
    """How many of its tokens may come from the prefix cache."""
    is_prompt_only: bool = False
    """It has `max_tokens=0`, and ends once its prompt's logprobs are computed."""
    long_rope: bool = False
    """Its keys are rotated with LongRoPE's long factors."""
    slot: int = -1
    blocks: list[list[int]] = field(default_factory=list)
    """Its block table in each cache group."""
    block_hashes: list[bytes] = field(default_factory=list)
    needs_encoder: bool = False
    """Its cross-attention blocks were not in the prefix cache when it was admitted."""
    detokenizer: Detokenizer | None = None
    num_streamed_tokens: int = 0
    logprobs: LogprobLog | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def mark_started(self, admission_id: int) -> None:
        """Rank it before all of its priority that have not started, and after those that have."""
        if self.order.is_new:
            self.order = Order(self.order.priority, False, admission_id)

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt_token_ids)

    @property
    def prefill_length(self) -> int:
        """How many of `tokens` the model reads. To score a token, it reads only those before."""
        if self.is_prompt_only:
            return max(1, len(self.tokens) - 1)
        return len(self.tokens)
