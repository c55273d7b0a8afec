"""What `transcribe` must know of a speech model.

`transcribe` reads the audio, cuts it into clips, and sends each as an ordinary request:
`{"prompt_token_ids": model.prompt(...), "multi_modal_data": {"audio": samples}}`. It refuses the
options that a model's fields rule out, and turns the output tokens into text.

To add a family, subclass `SpeechModel` as a frozen dataclass, implement `read` and `prompt`, and
list the class in `families/speech_models.py`. `families/whisper/speech.py` is an example.
"""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint


@dataclass(frozen=True)
class PromptOptions:
    """What a clip's prompt asks for. The model supports all of it."""

    language: str
    """One of the model's `languages`."""
    task: str
    """One of the model's `tasks`."""
    timestamps: bool
    punctuation: bool
    context: tuple[int, ...]
    """The tokens of a text that precedes the clip. At most `max_context_tokens`."""


@dataclass(frozen=True)
class Timestamps:
    """Token `first_token + i` means `i * seconds` from the clip's start. No later id is text."""

    first_token: int
    seconds: float


@dataclass(frozen=True)
class Detection:
    """The token that follows `start_token` names the clip's language, or says that none speaks."""

    start_token: int
    """Every prompt has it once."""
    language_tokens: Mapping[str, int]
    """By language code. Empty if the model has only one language."""
    no_speech_token: int


@dataclass(frozen=True, kw_only=True)
class SpeechModel(abc.ABC):
    """A checkpoint's limits and abilities, and its decoder prompt.

    It is plain data, since an engine in another process pickles it. The defaults describe a model
    that only transcribes, in a language that it is told, and without timestamps.
    """

    sample_rate: int
    max_samples: int
    """The length of the longest clip."""
    languages: tuple[str, ...]
    """Codes, such as "en"."""
    default_language: str | None = None
    """For a call that names none. If None, the language is detected, or the call is refused."""
    tasks: tuple[str, ...] = ("transcribe",)
    """With "translate" if it can translate into English."""
    timestamps: Timestamps | None = None
    """Without them, each clip is one segment."""
    detection: Detection | None = None
    can_omit_punctuation: bool = False
    max_context_tokens: int = 0

    @classmethod
    @abc.abstractmethod
    def read(
        cls, checkpoint: Checkpoint, config: ModelConfig, generation: dict[str, Any]
    ) -> Self | None:
        """Called as an engine starts. `generation` has the fields of generation_config.json.

        None if the checkpoint does not say enough to make a prompt. `generate` still works then.
        """

    @abc.abstractmethod
    def prompt(self, options: PromptOptions, token_id: Callable[[str], int]) -> list[int]:
        """The decoder's whole prompt: the model's next token starts the transcript.

        `token_id` finds a token such as "<|en|>" in the tokenizer, or raises a `ValueError`.
        """
