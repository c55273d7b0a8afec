"""How a request is sampled and when it stops."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from stepgraph.config import checks

__all__ = ["SamplingParams", "StructuredOutputsParams"]

MAX_COMPLETIONS = 16384
MAX_LOGIT_BIASES = 4096
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_ALLOWED_TOKEN_IDS = 2**21
MAX_STRINGS = 2**20
"""Of `stop` and of `bad_words`."""


@dataclasses.dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the output must look like. Set exactly one field."""

    json: Any = None
    """A JSON schema: a dict, its text, or a pydantic class."""
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF syntax."""

    def __post_init__(self) -> None:
        self.constraint()

    def constraint(self) -> tuple[str, Any]:
        """The field that is set, and its value."""
        fields = vars(self) | {"json_object": self.json_object or None}
        given = [(name, value) for name, value in fields.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"structured_outputs takes exactly one of {', '.join(fields)}")
        return given[0]


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """The fields of vLLM's class of this name; docs/sampling.md gives their rules.

    They are checked on construction and again on submission. None means the default, except
    that `max_tokens=None` runs to the end of the context. `max_tokens=0` only scores the prompt.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    bad_words: list[str] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    thinking_token_budget: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    extra_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            default = getattr(SamplingParams, name)
            if value is not None and value is not default:
                setattr(self, name, check(name, value))
            elif name != "max_tokens":
                setattr(self, name, default)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise ValueError("max_tokens=0 only scores the prompt, so it needs prompt_logprobs")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids is empty, which leaves nothing to sample")

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def snapshot(self) -> "SamplingParams":
        """A checked copy that later changes to this object do not reach."""
        unknown = vars(self).keys() - _CHECKS.keys()
        if unknown:
            name = unknown.pop()
            nearest = checks.nearest(name, _CHECKS)
            raise ValueError(f"SamplingParams has no field {name!r}; {nearest}")
        return SamplingParams(**vars(self))


def _seed(name: str, value: Any) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**63 - 1)
    return None if seed == -1 else seed


def _token_ids(name: str, value: Any, max_length: int) -> list[int]:
    ids = checks.listed(name, value, max_length)
    return list(dict.fromkeys(checks.integer(f"an id in {name}", token, 0) for token in ids))


def _strings(name: str, value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else checks.listed(name, value, MAX_STRINGS)
    if not all(checks.text(f"an entry of {name}", string) for string in strings):
        raise ValueError(f"{name} holds an empty string")
    return strings


def _biases(name: str, value: Any) -> dict[int, float]:
    biases = {}
    for key, bias in checks.listed(name, checks.mapping(name, value).items(), MAX_LOGIT_BIASES):
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # as JSON has it
        token = checks.integer(f"an id in {name}", token, 0)
        if isinstance(bias, float) and bias == float("-inf"):  # bans the token
            biases[token] = bias
        else:
            biases[token] = checks.number(f"{name}[{token}]", bias, -1e30, 1e30)
    return biases


def _structured_outputs(name: str, value: Any) -> StructuredOutputsParams:
    if isinstance(value, StructuredOutputsParams):
        value = vars(value)
    if not isinstance(value, Mapping):
        checks.refuse(name, "a StructuredOutputsParams", value)
    known = [field.name for field in dataclasses.fields(StructuredOutputsParams)]
    unknown = value.keys() - set(known)
    if unknown:
        key = unknown.pop()
        raise ValueError(f"{name} has no field {key!r}; {checks.nearest(key, known)}")
    return StructuredOutputsParams(**value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "n": functools.partial(checks.integer, low=1, high=MAX_COMPLETIONS),
    "temperature": functools.partial(checks.number, low=0),
    "top_p": functools.partial(checks.number, low=0, high=1, above=True),
    "top_k": functools.partial(checks.integer, low=-1),
    "min_p": functools.partial(checks.number, low=0, high=1),
    "seed": _seed,
    "presence_penalty": functools.partial(checks.number, low=-2, high=2),
    "frequency_penalty": functools.partial(checks.number, low=-2, high=2),
    "repetition_penalty": functools.partial(checks.number, low=1e-6, high=1e6),
    "max_tokens": functools.partial(checks.integer, low=0, high=2**63 - 1),
    "min_tokens": functools.partial(checks.integer, low=0),
    "stop": _strings,
    "stop_token_ids": functools.partial(_token_ids, max_length=MAX_STOP_TOKEN_IDS),
    "ignore_eos": checks.flag,
    "include_stop_str_in_output": checks.flag,
    "bad_words": _strings,
    "logit_bias": _biases,
    "allowed_token_ids": functools.partial(_token_ids, max_length=MAX_ALLOWED_TOKEN_IDS),
    "logprobs": functools.partial(checks.integer, low=-1),
    "prompt_logprobs": functools.partial(checks.integer, low=-1),
    "logprob_token_ids": functools.partial(_token_ids, max_length=MAX_LOGPROB_TOKEN_IDS),
    "detokenize": checks.flag,
    "skip_special_tokens": checks.flag,
    "spaces_between_special_tokens": checks.flag,
    "thinking_token_budget": functools.partial(checks.integer, low=0),
    "structured_outputs": _structured_outputs,
    "extra_args": checks.mapping,
}
