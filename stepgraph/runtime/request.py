"""A request on the host, and its sequences: one for each of its `n` completions."""

from collections.abc import Callable
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import RequestMetrics
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.sampling_params import SamplingParams


class EmbeddingRange(NamedTuple):
    """Rows that the model reads in place of some tokens' embeddings."""

    position: int
    length: int
    fetch: Callable[[int, int], Any]
    """A tensor of those from one index to another."""


class LogprobLog:
    """A sequence's [positions, width, 3] logprob entries, as they arrive."""

    def __init__(self, width: int) -> None:
        self.width, self._data = width, bytearray()

    def store(self, index: int, entries: np.ndarray) -> None:
        """Whatever stood at or after `index` was for drafts, or tokens that a preemption took."""
        self._data[index * self.width * 12 :] = entries[:, : self.width].tobytes()

    def first(self, count: int) -> np.ndarray:
        return np.frombuffer(self._data, np.int32).reshape(-1, self.width, 3)[:count].copy()


@dataclass(eq=False, slots=True)
class Request:
    id: str
    prompt: str | None
    prompt_ids: np.ndarray
    params: SamplingParams
    priority: int
    salt: bytes | None
    """Starts the chain of its block hashes. With None it neither reads nor fills the cache."""
    metrics: RequestMetrics
    sequences: list["Sequence"] = field(default_factory=list)
    feature_state: dict[object, Any] = field(default_factory=dict)
    """What each feature worked out on submission."""
    num_cached_tokens: int = 0
    prompt_logprobs: np.ndarray | None = None
    has_cache_salt: bool = False
    """It has a `cache_salt`, so it shares nothing with requests that have another."""
    lora: LoRARequest | None = None
    embeddings: Any = None
    """A tensor that stands in for the prompt, whose ids are then zeros."""
    media: Any = None
    """What its modality made of `multi_modal_data`."""
    input_embeddings: list[EmbeddingRange] = field(default_factory=list)
    pooling: PoolingParams | None = None
    pooled: np.ndarray | None = None
    block_contents: list[bytes] = field(default_factory=list)
    """What the first blocks' hashes must cover besides their tokens."""
    on_finish: Callable[["Request"], None] | None = None

    @property
    def finished(self) -> bool:
        return self.metrics.finished_time is not None


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    index: int
    tokens: np.ndarray
    """The prompt and the output so far. Out of date while the sequence holds a slot."""
    max_length: int
    """The most tokens it may come to, prompt included."""
    order: tuple[int, int] = (0, 0)
    """(priority, arrival). The lowest is admitted first and preempted last."""
    seed: int = 0
    max_cached_tokens: int = 2**31
    """How many tokens may come from the prefix cache."""
    is_streamed: bool = False
    """Its text is needed after every token, not only at the end."""
    is_scoring: bool = False
    """It has `max_tokens=0`, and ends once its prompt is scored."""
    long_rope: bool = False
    """Its keys are rotated with LongRoPE's long factors."""

    slot: int = -1
    blocks: list[list[int]] = field(default_factory=list)
    """By cache group."""
    block_hashes: list[bytes] = field(default_factory=list)
    cross_attention_blocks: Many[int] = ()
    """For cross-attention."""
    needs_encoder: bool = False
    """They were empty when it was admitted."""

    text: Detokenizer | None = None
    logprobs: LogprobLog | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt_ids)

    @property
    def prefill_length(self) -> int:
        """How many of `tokens` the model reads. To score a token, it reads only those before."""
        return max(1, len(self.tokens) - 1) if self.is_scoring else len(self.tokens)
