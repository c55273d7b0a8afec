"""A call's options, checked against what the model can do."""

import numbers
from dataclasses import dataclass
from typing import Any

from stepgraph.config import EngineConfig, checks
from stepgraph.models.speech import SpeechModel
from stepgraph.runtime.executors.executor import EngineInfo
from stepgraph.runtime.text.tokenizer import Tokenizer

DEFAULT_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
"""Those of the Whisper paper."""
_MAX_TEMPERATURES = 16
_MAX_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Options:
    model: SpeechModel
    language: str | None
    """None if each file's is to be detected."""
    task: str
    timestamps: bool
    punctuation: bool
    context: tuple[int, ...]
    temperatures: tuple[float, ...]
    always_detects_speech: bool
    """Whether every segment gets its `no_speech_prob`, at the cost of one more request a clip."""


def check_options(
    info: EngineInfo,
    config: EngineConfig,
    tokenizer: Tokenizer,
    *,
    language: Any = None,
    task: Any = "transcribe",
    prompt: Any = None,
    timestamps: Any = None,
    punctuation: Any = True,
    temperature: Any = None,
    always_detects_speech: bool = False,
) -> Options:
    """The keywords are those of `LLM.transcribe`."""
    model = require_speech_model(info)
    if config.logprobs_mode != "raw_logprobs" or config.max_logprobs == 0:
        raise ValueError(
            "transcribing judges its results by their logprobs, so it needs the defaults "
            "of logprobs_mode and max_logprobs"
        )
    if timestamps is not None and checks.flag("timestamps", timestamps) and not model.timestamps:
        raise ValueError("this model gives no timestamps; without them each clip is one segment")
    if not checks.flag("punctuation", punctuation) and not model.can_omit_punctuation:
        raise ValueError("this model cannot leave out punctuation")
    if checks.choice("task", task, ["transcribe", "translate"]) not in model.tasks:
        raise ValueError(f"this model cannot {task}")
    return Options(
        model=model,
        language=_language(language, model),
        task=task,
        timestamps=model.timestamps is not None and timestamps is not False,
        punctuation=punctuation,
        context=_context(prompt, model, tokenizer, info.max_model_len),
        temperatures=_temperatures(temperature),
        always_detects_speech=always_detects_speech,
    )


def require_speech_model(info: EngineInfo) -> SpeechModel:
    if info.speech is not None:
        return info.speech
    if info.modality == "audio":
        raise ValueError(
            "transcribing needs the ids of the prompt's tokens, such as lang_to_id and "
            "no_timestamps_token_id, and this checkpoint's generation_config.json lacks them"
        )
    raise ValueError(f"transcribing needs a speech model, such as Whisper, not {info.architecture}")


def language_names() -> dict[str, str]:
    """English names in lower case, by code."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES  # takes seconds

    return LANGUAGES


def _language(given: Any, model: SpeechModel) -> str | None:
    known = ", ".join(sorted(model.languages))
    if given is None:
        if model.default_language or (model.detection and model.detection.language_tokens):
            return model.default_language
        raise ValueError(f"this model does not detect the language; give one of {known}")
    name = checks.text("language", given).lower()
    if name in model.languages:
        return name
    for code in model.languages:
        if language_names().get(code) == name:
            return code
    checks.refuse("language", f"one of {known}, or its English name", given)


def _context(
    prompt: Any, model: SpeechModel, tokenizer: Tokenizer, max_model_len: int
) -> tuple[int, ...]:
    """The tokens of the prompt's end. They leave at least half of the positions to the clip."""
    text = "" if prompt is None else checks.text("prompt", prompt).strip()
    if not text:
        return ()
    max_tokens = min(model.max_context_tokens, max_model_len // 2 - 1)
    if max_tokens <= 0:
        raise ValueError("this model takes no prompt")
    (tokens,) = tokenizer.encode_as_text([" " + text[-max_tokens * _MAX_CHARACTERS_PER_TOKEN :]])
    return tuple(tokens[-max_tokens:])


def _temperatures(given: Any) -> tuple[float, ...]:
    if given is None:
        return DEFAULT_TEMPERATURES
    values = [given] if isinstance(given, numbers.Number) else given
    if not checks.listed("temperature", values, _MAX_TEMPERATURES):
        checks.refuse("temperature", "a number, or a list of at least one", given)
    return tuple(checks.number("temperature", value, 0, 2) for value in values)
