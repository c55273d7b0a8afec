"""What `generate` and the pooling methods return."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from stepgraph.lora.request import LoRARequest

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "Logprobs",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestMetrics",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
]


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Position = dict[int, Logprob]


_UNBUILT_MESSAGE = (
    "a library read these logprobs in C, before their dicts were built; "
    "give it list(logprobs), or dataclasses.asdict(output)"
)


class _UnbuiltLogprobs:
    """The placeholder for a position in `Logprobs` whose dict has not been built yet.

    Only C code that reads a list's storage, as orjson and pydantic do, can find it. Using it is an
    error, so that it never passes for a value.
    """

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError(_UNBUILT_MESSAGE)

    __bool__ = __eq__ = __getitem__ = __iter__ = __len__ = __str__ = _refuse
    get = items = keys = values = _refuse
    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{_UNBUILT_MESSAGE}>"

    def __reduce__(self) -> str:
        return "_UNBUILT"

    @property
    def cycle(self) -> "_UnbuiltLogprobs":
        """pandas' `to_json` writes an object's public attributes, and fails only on a cycle."""
        return self


_UNBUILT: Any = _UnbuiltLogprobs()


def _after_building(method: Callable[..., Any]) -> Any:
    """Wrap a method of `list` so that it builds all dicts first: it bypasses `__getitem__`."""

    @functools.wraps(method)
    def built_first(*operands: Any, **options: Any) -> Any:
        for operand in operands:
            if isinstance(operand, Logprobs):
                operand._build_all()
        return method(*operands, **options)

    return built_first


class Logprobs(list[Position | None]):
    """A list with a `{token id: Logprob}` dict for each position, built when it is first read.

    The arrays `token_ids`, `logprobs` and `ranks` hold the same numbers, and cost nothing to read.
    They are [positions, 1 + alternatives], with the chosen token in column 0, and do not follow
    changes to the list. Nothing predicts a prompt's first token: it is None and has no array row.
    """

    def __new__(cls, entries: Any, *arguments: Any, **keywords: Any) -> Any:
        # dataclasses.asdict and its like rebuild a list by calling its type on the new items.
        return super().__new__(cls) if isinstance(entries, np.ndarray) else list(entries)

    def __init__(
        self,
        entries: np.ndarray,
        decode: Callable[[int, list[int]], list[str]] | None,
        starts_with_none: bool = False,
    ) -> None:
        """`entries` is [positions, 1 + alternatives, 3]: token id, logprob's bits, and rank."""
        self.entries = entries
        self._decode = decode
        self._first_row_position = int(starts_with_none)
        self._is_built = False
        self.token_ids: np.ndarray = entries[:, :, 0]
        self.logprobs: np.ndarray = entries[:, :, 1].view(np.float32)
        self.ranks: np.ndarray = entries[:, :, 2]
        super().__init__([None] * self._first_row_position + [_UNBUILT] * len(entries))

    def __getitem__(self, index: Any) -> Any:
        items = super().__getitem__(index)
        if self._is_built:
            return items
        if isinstance(index, slice):
            return [self._build(position) for position in range(len(self))[index]]
        return self._build(range(len(self))[index])

    def __radd__(self, other: Any) -> Any:
        # The list on the left then does the work, so its `+=` stays in place.
        self._build_all()
        return NotImplemented

    __add__ = _after_building(list.__add__)
    __contains__ = _after_building(list.__contains__)
    __delitem__ = _after_building(list.__delitem__)
    __eq__ = _after_building(list.__eq__)
    __iadd__ = _after_building(list.__iadd__)
    __imul__ = _after_building(list.__imul__)
    __iter__ = _after_building(list.__iter__)
    __mul__ = _after_building(list.__mul__)
    __ne__ = _after_building(list.__ne__)
    __repr__ = _after_building(list.__repr__)
    __reversed__ = _after_building(list.__reversed__)
    __rmul__ = _after_building(list.__rmul__)
    __setitem__ = _after_building(list.__setitem__)
    append = _after_building(list.append)
    clear = _after_building(list.clear)
    copy = _after_building(list.copy)
    count = _after_building(list.count)
    extend = _after_building(list.extend)
    index = _after_building(list.index)
    insert = _after_building(list.insert)
    pop = _after_building(list.pop)
    remove = _after_building(list.remove)
    reverse = _after_building(list.reverse)
    sort = _after_building(list.sort)

    def __reduce__(self) -> tuple[Any, ...]:
        texts = None
        if self._decode and not self._is_built:  # pickle the texts, not the tokenizer
            rows = enumerate(self.token_ids.tolist())
            texts = _Decoded([self._decode(row, ids) for row, ids in rows])
        state = (list.copy(self), self._is_built)
        return Logprobs, (self.entries, texts, bool(self._first_row_position)), state

    def __setstate__(self, state: tuple[list[Any], bool]) -> None:
        items, self._is_built = state
        super().__setitem__(slice(None), items)

    def _build_all(self) -> None:
        if not self._is_built:
            for position in range(len(self)):
                self._build(position)
            self._is_built = True

    def _build(self, position: int) -> Position | None:
        item = super().__getitem__(position)
        if item is _UNBUILT:
            row = position - self._first_row_position
            ids = self.token_ids[row].tolist()
            texts = self._decode(row, ids) if self._decode else [None] * len(ids)
            values = map(Logprob, self.logprobs[row].tolist(), self.ranks[row].tolist(), texts)
            item = dict(zip(ids, values, strict=True))
            super().__setitem__(position, item)
        return item


@dataclass(frozen=True)
class _Decoded:
    """Replaces the tokenizer's decode function in a pickled `Logprobs`."""

    texts: list[list[str]]

    def __call__(self, row: int, ids: list[int]) -> list[str]:
        return self.texts[row]


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    """"stop", "length", "abort", or "error" if this completion failed alone."""
    stop_reason: int | str | None = None
    """The stop id or stop string that ended it; after an error, the cause."""
    message: dict[str, Any] | None = field(default=None, compare=False)
    """From `chat`: the assistant's message in OpenAI's form, with its reasoning and tool calls."""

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
    """What `generate` returns for one prompt."""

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
class PoolingOutput:
    """A float32 vector, or for a token task a matrix with a row for each token."""

    array: np.ndarray

    @property
    def data(self) -> "Tensor":
        """The same memory, as a tensor."""
        import torch  # importing stepgraph does not

        return torch.from_numpy(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.array, other.array)


@dataclass(init=False, repr=False)
class EmbeddingOutput:
    """`data` is a float32 array, and `embedding` the same as a list, built on first use."""

    embedding: list[float]

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def __repr__(self) -> str:
        return f"EmbeddingOutput(data={self.data!r})"

    @functools.cached_property  # type: ignore[no-redef]
    def embedding(self) -> list[float]:
        return self.data.tolist()


@dataclass
class ClassificationOutput:
    probs: list[float]
    """For each label. They are logits with `use_activation=False`."""
    label: str | None = None
    """The checkpoint's name for the most likely one."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


_Output = TypeVar("_Output")


@dataclass
class _PooledRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    metrics: RequestMetrics | None = field(default=None, compare=False)

    @classmethod
    def _like(cls, base: "PoolingRequestOutput", outputs: _Output) -> Self:
        return cls(
            base.request_id,
            outputs,
            base.prompt_token_ids,
            base.num_cached_tokens,
            base.finished,
            base.metrics,
        )


@dataclass
class PoolingRequestOutput(_PooledRequestOutput[PoolingOutput]):
    """What `encode` returns for one prompt."""


@dataclass
class EmbeddingRequestOutput(_PooledRequestOutput[EmbeddingOutput]):
    """What `embed` returns for one prompt."""

    @classmethod
    def from_base(cls, output: PoolingRequestOutput) -> Self:
        return cls._like(output, EmbeddingOutput(_vector_of(output)))


@dataclass
class ClassificationRequestOutput(_PooledRequestOutput[ClassificationOutput]):
    """What `classify` returns for one prompt."""

    @classmethod
    def from_base(cls, output: PoolingRequestOutput, labels: Sequence[str] = ()) -> Self:
        probs = _vector_of(output)
        label = labels[int(probs.argmax())] if labels else None
        return cls._like(output, ClassificationOutput(probs.tolist(), label))


@dataclass
class ScoringRequestOutput(_PooledRequestOutput[ScoringOutput]):
    """What `score` returns for one pair."""

    @classmethod
    def from_base(cls, output: PoolingRequestOutput) -> Self:
        return cls._like(output, ScoringOutput(output.outputs.array.item()))


def _vector_of(output: PoolingRequestOutput) -> np.ndarray:
    if output.outputs.array.ndim != 1:
        raise ValueError("the output is a token task's, which has a vector for each token")
    return output.outputs.array
