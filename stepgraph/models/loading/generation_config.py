"""A checkpoint's generation_config.json, which is read without importing transformers.

A field that transformers or vLLM reads there is one of four kinds:

- EOS ids and suppressed tokens, which hold for every request.
- Sampling defaults, for calls that pass no `SamplingParams`.
- Decoding methods that we lack. Only a call that relies on the defaults is refused for them.
- Settings that cannot change our tokens, such as those of transformers' cache. `do_sample` and
  `max_length` are among them: as in vLLM, `temperature` and `max_tokens` decide.

Any other field is ignored by both libraries, and so here.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks, hints
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.speech_models import SPEECH_MODELS
from stepgraph.models.families.whisper.init_tokens import InitTokens, read_init_tokens
from stepgraph.models.families.whisper.timestamp_rules import TimestampRules, read_timestamp_rules
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.speech import SpeechModel
from stepgraph.sampling_params import SamplingParams

_FILE = "generation_config.json"

SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "num_return_sequences": "n",
}
"""From the file's names to those of `SamplingParams`."""

UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": ([],),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "token_healing": (False,),
    "watermarking_config": (),
    "top_h": (),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "bad_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "min_length": (0, 1),  # it counts the prompt, which has a token
    "max_time": (),
}
"""Each with the values, besides null, that turn it off."""


@dataclass(frozen=True)
class Suppression:
    """The tokens that a checkpoint bans from sampling, and Whisper's forced initial tokens."""

    suppress_tokens: frozenset[int]
    begin_suppress_tokens: frozenset[int]
    """Banned only as the first token of the generated text."""
    init_tokens: InitTokens | None


@dataclass(frozen=True)
class GenerationDefaults:
    """What the engine takes from generation_config.json."""

    eos_ids: frozenset[int]
    sampling: dict[str, Any]
    """For `default_sampling_params`. It has `max_tokens` only if the checkpoint states a limit."""
    suppression: Suppression | None
    speech: SpeechModel | None
    timestamp_rules: TimestampRules | None


def read_generation_config(
    checkpoint: Checkpoint, config: ModelConfig, source: str
) -> dict[str, Any]:
    """The fields that are not null. `source` is "auto", "vllm" or a folder with its own file."""
    if source in ("auto", "vllm"):
        fields = checkpoint.read_json(_FILE)
        if fields is None:  # older checkpoints keep these fields in config.json
            fields = config.fields
    else:
        other = Checkpoint(source)
        fields = other.read_json(_FILE) if other.folder else None
        if not fields:
            raise ValueError(f'generation_config must be "auto", "vllm" or a folder with {_FILE}')
    return {name: value for name, value in fields.items() if value is not None}


def read_generation_defaults(
    checkpoint: Checkpoint,
    config: ModelConfig,
    source: str,
    tokenizer_eos: int | None,
    overrides: Mapping[str, Any],
) -> GenerationDefaults:
    """With the `source` "vllm", only the EOS ids and a speech model's token layout are taken.

    An override of None drops a field.
    """
    fields = read_generation_config(checkpoint, config, source)
    speech_class = SPEECH_MODELS.get(config.get("model_type"))
    speech = speech_class.read(checkpoint, config, fields) if speech_class else None
    is_whisper = config.get("model_type") == "whisper"
    timestamp_rules = read_timestamp_rules(fields, config) if is_whisper else None
    if source == "vllm":
        fields = {name: value for name, value in fields.items() if name == "eos_token_id"}
    _check_overrides(overrides)
    fields = {name: value for name, value in {**fields, **overrides}.items() if value is not None}
    stated_eos = fields.get("eos_token_id", config.get("eos_token_id"))
    eos_ids = _token_ids("eos_token_id", stated_eos, config.vocab_size)
    eos_ids |= _token_ids("eos_token_id", tokenizer_eos, config.vocab_size)
    return GenerationDefaults(
        eos_ids=eos_ids,
        sampling=_sampling_defaults(fields, eos_ids),
        suppression=None if source == "vllm" else _read_suppression(fields, config),
        speech=speech,
        timestamp_rules=timestamp_rules,
    )


def sampling_arguments(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that shape sampling. Those that `SamplingParams` lacks keep their names."""
    arguments = {}
    for name, value in fields.items():
        if name in SAMPLING_FIELDS:
            arguments[SAMPLING_FIELDS[name]] = value
        elif name in UNSUPPORTED_FIELDS and value not in (None, *UNSUPPORTED_FIELDS[name]):
            arguments[name] = value
    return arguments


def default_sampling_params(arguments: Mapping[str, Any]) -> SamplingParams:
    """From `GenerationDefaults.sampling`, or a `ValueError` that names the field at fault."""
    advice = 'pass sampling parameters, or generation_config="vllm" to ignore the file'
    known = {field.name for field in dataclasses.fields(SamplingParams)}
    unsupported = [f"{name}={value!r}" for name, value in arguments.items() if name not in known]
    if unsupported:
        raise ValueError(f"{_FILE} has {', '.join(unsupported)}, which is not supported; {advice}")
    min_tokens = arguments.get("min_tokens")
    if isinstance(min_tokens, int) and min_tokens > (SamplingParams.max_tokens or 0):
        arguments = {"max_tokens": min_tokens, **arguments}
    try:
        return SamplingParams(**arguments)
    except ValueError as error:
        raise ValueError(f"in {_FILE}, {error}; {advice}") from None


def _check_overrides(overrides: Mapping[str, Any]) -> None:
    """They are stricter than a file, since whoever passes them can correct them."""
    known = [*SAMPLING_FIELDS, *UNSUPPORTED_FIELDS, "eos_token_id"]
    for name in overrides:
        if name not in known:
            hint = hints.ADVICE.get(name) or checks.nearest(name, known)
            raise ValueError(f"override_generation_config cannot set {name!r}; {hint}")
    arguments = sampling_arguments(overrides)
    if unsupported := sorted(arguments.keys() & UNSUPPORTED_FIELDS.keys()):
        raise ValueError(f"override_generation_config's {unsupported[0]} is not supported")
    arguments.setdefault("max_tokens", None)  # so that any min_tokens passes
    try:
        SamplingParams(**arguments)
    except ValueError as error:
        raise ValueError(f"in override_generation_config, {error}") from None


def _sampling_defaults(fields: dict[str, Any], eos_ids: frozenset[int]) -> dict[str, Any]:
    arguments = sampling_arguments(fields)
    bad_words = arguments.get("bad_words_ids")
    if isinstance(bad_words, list) and all(_is_one_token(word) for word in bad_words):
        del arguments["bad_words_ids"]
        # transformers never bans EOS this way.
        banned = [token for (token,) in bad_words if token not in eos_ids]
        arguments["logit_bias"] = dict.fromkeys(banned, -math.inf)
    return arguments


def _is_one_token(word: Any) -> bool:
    return isinstance(word, list) and len(word) == 1 and isinstance(word[0], int)


def _read_suppression(fields: dict[str, Any], config: ModelConfig) -> Suppression | None:
    vocab_size = config.vocab_size
    always = _token_ids("suppress_tokens", fields.get("suppress_tokens"), vocab_size)
    first = _token_ids("begin_suppress_tokens", fields.get("begin_suppress_tokens"), vocab_size)
    is_whisper = config.get("model_type") == "whisper"
    init_tokens = read_init_tokens(fields, config) if is_whisper else None
    if not (always or first or init_tokens):
        return None
    return Suppression(always, first, init_tokens)


def _token_ids(name: str, stated: Any, vocab_size: int) -> frozenset[int]:
    """From one id or a list. As in transformers, an id that the model lacks has no effect."""
    listed = stated if isinstance(stated, list) else [stated]
    where = f"an id in the checkpoint's {name}"
    ids = [checks.integer(where, token, -(2**31)) for token in listed if token is not None]
    return frozenset(token for token in ids if 0 <= token < vocab_size)
