"""Cohere ASR as a `SpeechModel`. It must be told the language, and has no timestamps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.cohere_asr.config import max_samples
from stepgraph.models.families.cohere_asr.spectrogram import SAMPLE_RATE
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.speech import PromptOptions, SpeechModel

_LANGUAGES = ["ar", "de", "el", "en", "es", "fr", "it", "ja", "ko", "nl", "pl", "pt", "vi", "zh"]


@dataclass(frozen=True, kw_only=True)
class CohereAsrSpeech(SpeechModel):
    @classmethod
    def read(cls, checkpoint: Checkpoint, config: ModelConfig, generation: dict[str, Any]) -> Self:
        name = "supported_languages"
        languages = checks.listed(name, config.get(name, _LANGUAGES))
        return cls(
            sample_rate=SAMPLE_RATE,
            max_samples=max_samples(config),
            languages=tuple(checks.text(f"a code in {name}", code) for code in languages),
            can_omit_punctuation=True,
        )

    def prompt(self, options: PromptOptions, token_id: Callable[[str], int]) -> list[int]:
        language = f"<|{options.language}|>"
        tokens = [
            "▁",
            "<|startofcontext|>",
            "<|startoftranscript|>",
            "<|emo:undefined|>",
            language,  # of the audio
            language,  # of the text
            "<|pnc|>" if options.punctuation else "<|nopnc|>",
            "<|noitn|>",
            "<|notimestamp|>",
            "<|nodiarize|>",
        ]
        return [token_id(token) for token in tokens]
