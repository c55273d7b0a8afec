"""How a request is sampled and when it stops."""

import copy
import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

from stepgraph.config import checks, hints
from stepgraph.config.fields import (
    Check,
    declarations,
    documented,
    integer_in,
    number_in,
    with_hints,
)

__all__ = ["BeamSearchParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

MAX_COMPLETIONS = 16384
MAX_LOGIT_BIASES = 4096
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_ALLOWED_TOKEN_IDS = 2**21
MAX_STRINGS = 2**20
"""Of `stop` and of `bad_words`."""


_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties")


class RequestOutputKind(enum.IntEnum):
    """What each output of `AsyncLLM` and `LLMEngine` holds."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """Only what is new."""
    FINAL_ONLY = 2
    """There is one output, at the end."""


@with_hints
@dataclasses.dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the output must look like. Set exactly one field, besides the options for JSON."""

    json: Any = None
    """A JSON schema: a dict, its text, or a pydantic class."""
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF syntax."""
    structural_tag: Any = None
    """Free text in which a trigger starts JSON of a given schema: vLLM's object, or its text."""
    disable_any_whitespace: bool = False
    """JSON is on one line, with a space only after each comma and colon."""
    disable_additional_properties: bool = False
    """An object that lists properties has no others, unless it says that it may."""

    def __post_init__(self) -> None:
        self.constraint()
        for name in _JSON_OPTIONS:
            checks.flag(f"structured_outputs.{name}", getattr(self, name))

    def constraint(self) -> tuple[str, Any]:
        """The field that is set, and its value."""
        fields = {name: getattr(self, name) for name in _CONSTRAINTS}
        fields["json_object"] = self.json_object or None
        given = [(name, value) for name, value in fields.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"structured_outputs takes exactly one of {', '.join(fields)}")
        return given[0]


def _seed(name: str, value: Any) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**63 - 1)
    return None if seed == -1 else seed


def _output_kind(name: str, value: Any) -> RequestOutputKind:
    return RequestOutputKind(checks.choice(name, value, list(RequestOutputKind)))


def _token_ids(max_length: int) -> Check:
    """Takes a list of ids, and drops those that repeat."""

    def check(name: str, value: Any) -> list[int]:
        ids = checks.listed(name, value, max_length)
        return list(dict.fromkeys(checks.integer(f"an id in {name}", token, 0) for token in ids))

    return check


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


@with_hints
@documented
@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """The fields of vLLM's class of this name; docs/sampling.md gives their rules.

    They are checked on construction and again on submission. None means the default, except
    that `max_tokens=None` runs to the end of the context. `max_tokens=0` only scores the prompt.
    """

    n: Annotated[
        int, integer_in(1, MAX_COMPLETIONS), "How many completions to sample for the prompt."
    ] = 1
    temperature: Annotated[
        float, number_in(0), "Divides the logits; 0 takes the most likely token."
    ] = 1.0
    top_p: Annotated[
        float,
        number_in(0, 1, above=True),
        "Keeps the most likely tokens whose probabilities add up to this.",
    ] = 1.0
    top_k: Annotated[
        int, integer_in(-1), "Keeps this many of the most likely tokens; 0 or -1 keeps all."
    ] = 0
    min_p: Annotated[
        float, number_in(0, 1), "Drops tokens whose probability is below this share of the highest."
    ] = 0.0
    seed: Annotated[
        int | None,
        _seed,
        "Makes the samples repeatable. Completion i uses seed + i, and -1 means no seed.",
    ] = None
    presence_penalty: Annotated[
        float,
        number_in(-2, 2),
        "Subtracted once from the logit of each token that is in the output.",
    ] = 0.0
    frequency_penalty: Annotated[
        float,
        number_in(-2, 2),
        "Subtracted from a token's logit for each time that it is in the output.",
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        number_in(1e-6, 1e6),
        "Divides positive logits, and multiplies the rest, of tokens in the prompt or output.",
    ] = 1.0
    max_tokens: Annotated[
        int | None,
        integer_in(0, 2**63 - 1),
        "The most tokens to generate. None runs to the end of the context; 0 only scores.",
    ] = 16
    min_tokens: Annotated[
        int,
        integer_in(0),
        "No EOS, stop id or stop string ends the output before this many tokens.",
    ] = 0
    stop: Annotated[str | list[str] | None, _strings, "Strings that end the output."] = None
    stop_token_ids: Annotated[
        list[int] | None, _token_ids(MAX_STOP_TOKEN_IDS), "Tokens that end the output."
    ] = None
    ignore_eos: Annotated[bool, checks.flag, "Go on after an EOS token."] = False
    include_stop_str_in_output: Annotated[
        bool, checks.flag, "Keep the stop string in the text."
    ] = False
    bad_words: Annotated[list[str] | None, _strings, "Words that the output must not hold."] = None
    logit_bias: Annotated[
        dict[int, float] | None, _biases, "Added to the logits, by token id; -inf bans a token."
    ] = None
    allowed_token_ids: Annotated[
        list[int] | None, _token_ids(MAX_ALLOWED_TOKEN_IDS), "Only these tokens can be sampled."
    ] = None
    logprobs: Annotated[
        int | None,
        integer_in(-1),
        "Return the logprobs of each sampled token and this many of the best; -1 for all.",
    ] = None
    prompt_logprobs: Annotated[
        int | None,
        integer_in(-1),
        "Return the logprobs of each prompt token and this many of the best; -1 for all.",
    ] = None
    logprob_token_ids: Annotated[
        list[int] | None,
        _token_ids(MAX_LOGPROB_TOKEN_IDS),
        "Return the logprobs of each sampled token and of these.",
    ] = None
    detokenize: Annotated[bool, checks.flag, "Decode the output to text."] = True
    skip_special_tokens: Annotated[bool, checks.flag, "Leave special tokens out of the text."] = (
        True
    )
    spaces_between_special_tokens: Annotated[
        bool, checks.flag, "Let the tokenizer put spaces between special tokens in the text."
    ] = True
    thinking_token_budget: Annotated[
        int | None, integer_in(0), "Ends the model's thinking after this many tokens."
    ] = None
    structured_outputs: Annotated[
        StructuredOutputsParams | None,
        _structured_outputs,
        "A schema, regex, choice or grammar that the output must follow.",
    ] = None
    extra_args: Annotated[
        dict[str, Any] | None, checks.mapping, "Read by custom logits processors."
    ] = None
    output_kind: Annotated[
        RequestOutputKind,
        _output_kind,
        "What each output of AsyncLLM and LLMEngine holds. LLM gives only the final one.",
    ] = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for name, check, default in _CHECKS:
            value = getattr(self, name)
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
        unknown = vars(self).keys() - _FIELD_NAMES
        if unknown:
            name = unknown.pop()
            nearest = checks.nearest(name, _FIELD_NAMES)
            raise ValueError(f"SamplingParams has no field {name!r}; {nearest}")
        return SamplingParams(**vars(self))


@with_hints
@documented
@dataclasses.dataclass
class BeamSearchParams:
    """The settings of `LLM.beam_search`."""

    beam_width: Annotated[int, integer_in(1, MAX_COMPLETIONS), "How many sequences to keep."]
    max_tokens: Annotated[int, integer_in(1), "The most tokens to add to the prompt."]
    ignore_eos: Annotated[bool, checks.flag, "Go on after an EOS token."] = False
    temperature: Annotated[
        float, number_in(0), "Divides the logits, if logprobs_mode is 'processed_logprobs'."
    ] = 0.0
    length_penalty: Annotated[
        float,
        number_in(-50, 50),
        "A score is the logprob over the length, prompt included, to this power.",
    ] = 1.0
    include_stop_str_in_output: Annotated[bool, checks.flag, "Keep the EOS token in the text."] = (
        False
    )

    def __post_init__(self) -> None:
        for field in declarations(BeamSearchParams):
            setattr(self, field.name, field.check(field.name, getattr(self, field.name)))


def refuse_sampling_arguments(names: Iterable[str], engine_arguments: Collection[str]) -> None:
    """Raise if one of these unknown arguments of `LLM` belongs in `SamplingParams`."""
    for name in names:
        field = name if name in _FIELD_NAMES else hints.our_name_for(name, _FIELD_NAMES)
        if field and not hints.our_name_for(name, engine_arguments):
            advice = f": {hints.ADVICE[name]}" if name in hints.ADVICE else ""
            raise TypeError(
                f"unknown argument {name!r}; pass SamplingParams({field}=...) to generate or chat"
                + advice
            )


# Read once, because every request builds a SamplingParams.
_CHECKS = [(field.name, field.check, field.default) for field in declarations(SamplingParams)]
_FIELD_NAMES = {field.name for field in declarations(SamplingParams)}
