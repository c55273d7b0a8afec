"""Whisper as a `SpeechModel`: its abilities and its prompt, from its generation config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from stepgraph.models.config import ModelConfig
from stepgraph.models.families.whisper import init_tokens
from stepgraph.models.families.whisper.spectrogram import HOP_LENGTH, SAMPLE_RATE
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.speech import Detection, PromptOptions, SpeechModel, Timestamps

_SAMPLES_PER_FRAME = 2 * HOP_LENGTH  # of the encoder's output, and of a timestamp


@dataclass(frozen=True, kw_only=True)
class WhisperSpeech(SpeechModel):
    detection: Detection
    task_tokens: Mapping[str, int]
    """Empty for a model of English alone, whose prompt has no language and no task."""
    no_timestamps_token: int

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, config: ModelConfig, generation: dict[str, Any]
    ) -> Self | None:
        no_timestamps = init_tokens.no_timestamps_token(generation, config)
        if no_timestamps is None:
            return None
        by_text = init_tokens.token_table("lang_to_id", generation, config)
        language_tokens = {text.strip("<|>"): token for text, token in by_text.items()}
        task_tokens = init_tokens.token_table("task_to_id", generation, config)
        if generation.get("is_multilingual") and not (language_tokens and task_tokens):
            return None

        default_language = None if language_tokens else "en"
        if language_tokens:
            # A fine-tuned checkpoint may fix its language.
            tokens = init_tokens.read_init_tokens(generation, config)
            first_choices = tokens.after_start[0] if tokens and tokens.after_start else None
            for code, token in language_tokens.items():
                if first_choices == {token}:
                    default_language = code

        has_timestamps = no_timestamps + 1 < config.vocab_size
        timestamps = Timestamps(no_timestamps + 1, _SAMPLES_PER_FRAME / SAMPLE_RATE)
        return cls(
            sample_rate=SAMPLE_RATE,
            max_samples=_SAMPLES_PER_FRAME * config.max_source_positions,
            languages=tuple(language_tokens) or ("en",),
            default_language=default_language,
            tasks=tuple(task_tokens) or ("transcribe",),
            timestamps=timestamps if has_timestamps else None,
            detection=Detection(
                start_token=init_tokens.start_token(generation, config),
                language_tokens=language_tokens,
                no_speech_token=no_timestamps - 1,
            ),
            # As in training, the context and its marker take at most half of the positions.
            max_context_tokens=config.max_target_positions // 2 - 1,
            task_tokens=task_tokens,
            no_timestamps_token=no_timestamps,
        )

    def prompt(self, options: PromptOptions, token_id: Callable[[str], int]) -> list[int]:
        tokens = [token_id("<|startofprev|>"), *options.context] if options.context else []
        tokens.append(self.detection.start_token)
        if self.detection.language_tokens:
            tokens.append(self.detection.language_tokens[options.language])
        if self.task_tokens:
            tokens.append(self.task_tokens[options.task])
        if not options.timestamps:
            tokens.append(self.no_timestamps_token)
        return tokens
