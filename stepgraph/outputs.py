"""What `generate` and `embed` return."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from stepgraph.lora.request import LoRARequest

__all__ = [
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "Logprobs",
    "RequestMetrics",
    "RequestOutput",
]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Position = dict[int, Logprob]


class Logprobs(Sequence[Position | None]):
    """Reads like a list with a `{token id: Logprob}` dict for each position, but holds arrays.

    `token_ids`, `logprobs` and `ranks` are [positions, 1 + alternatives], with the chosen token
    in column 0. Nothing predicts a prompt's first token: it reads as None and has no array row.
    """

    def __init__(
        self,
        entries: np.ndarray,
        decode: Callable[[int, list[int]], list[str]] | None,
        starts_with_none: bool = False,
    ) -> None:
        self._entries, self._decode, self._skipped = entries, decode, int(starts_with_none)
        self.token_ids: np.ndarray = entries[:, :, 0]
        self.logprobs: np.ndarray = entries[:, :, 1].view(np.float32)
        self.ranks: np.ndarray = entries[:, :, 2]

    def __len__(self) -> int:
        return self._skipped + len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Position | None: ...
    @overload
    def __getitem__(self, index: slice) -> list[Position | None]: ...
    def __getitem__(self, index: int | slice) -> Position | list[Position | None] | None:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        row = range(len(self))[index] - self._skipped
        if row < 0:
            return None
        ids = self.token_ids[row].tolist()
        texts = self._decode(row, ids) if self._decode else [None] * len(ids)
        values = map(Logprob, self.logprobs[row].tolist(), self.ranks[row].tolist(), texts)
        return dict(zip(ids, values, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # The texts travel instead of the tokenizer.
        decode, rows = self._decode, enumerate(self.token_ids)
        texts = _Decoded([decode(row, ids.tolist()) for row, ids in rows]) if decode else None
        return Logprobs, (self._entries, texts, bool(self._skipped))


@dataclass(frozen=True)
class _Decoded:
    texts: list[list[str]]

    def __call__(self, row: int, ids: list[int]) -> list[str]:
        return self.texts[row]


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    """"stop", "length", "abort", or "error" if this completion failed alone."""
    stop_reason: int | str | None = None
    """The stop id or stop string that ended it; after an error, the cause."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Times are `time.time()` readings, taken on the host."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    num_generation_tokens: int = 0
    num_preemptions: int = 0

    @property
    def time_to_first_token(self) -> float | None:
        return None if self.first_token_time is None else self.first_token_time - self.arrival_time


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    metrics: RequestMetrics | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = None


@dataclass(eq=False)
class EmbeddingOutput:
    data: np.ndarray
    """float32."""

    @functools.cached_property
    def embedding(self) -> list[float]:
        return self.data.tolist()


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    metrics: RequestMetrics | None = field(default=None, compare=False)
