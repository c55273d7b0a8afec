"""The tokens between Whisper's start token and its text: language, task and no-timestamps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig

Choices = tuple[frozenset[int], ...]
"""For each position in turn, the ids that may be sampled there."""


@dataclass(frozen=True)
class InitTokens:
    """The tokens that transformers puts before the text, for prompts that omit them."""

    start_token: int
    language_tokens: frozenset[int]
    after_start: Choices
    after_language: Choices
    no_timestamps: Choices
    return_timestamps: bool
    """The checkpoint's default."""

    def missing_from(self, prompt: Sequence[int], timestamps: bool) -> Choices:
        """The tokens to force after `prompt`.

        A prompt that names its task is complete. If it omits no-timestamps, it wants timestamps.
        """
        ending = () if timestamps else self.no_timestamps
        if prompt[-1] == self.start_token:
            return self.after_start + ending
        if prompt[-1] in self.language_tokens:
            return self.after_language + ending
        return ()


def start_token(fields: dict[str, Any], config: ModelConfig) -> int:
    """`fields` are those of the generation config, which takes precedence over config.json."""
    stated = fields.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    return _token("decoder_start_token_id", stated, config)


def no_timestamps_token(fields: dict[str, Any], config: ModelConfig) -> int | None:
    """The ids after it are timestamps, and the one before it is no-speech."""
    name = "no_timestamps_token_id"
    return _token(name, fields[name], config) if name in fields else None


def read_init_tokens(fields: dict[str, Any], config: ModelConfig) -> InitTokens | None:
    """None if the generation config calls for none."""
    languages = token_table("lang_to_id", fields, config)
    tasks = token_table("task_to_id", fields, config)

    task = []
    if "task" in fields or tasks:
        name = checks.choice("the checkpoint's task", fields.get("task", "transcribe"), tasks)
        task = [frozenset([tasks[name]])]
    token = no_timestamps_token(fields, config)
    no_timestamps = [] if token is None else [frozenset([token])]

    any_language = frozenset(languages.values())
    if "language" in fields:
        after_start = [frozenset([_language_token(fields["language"], languages)]), *task]
    elif "task" in fields:
        after_start = [any_language, *task]
    else:
        after_start = _forced_decoder_ids(fields, config, any_language)

    # A model for English alone has no language to detect.
    after_start = [ids for ids in after_start if ids and ids not in no_timestamps]
    if not (after_start or no_timestamps):
        return None
    return InitTokens(
        start_token=start_token(fields, config),
        language_tokens=any_language,
        after_start=tuple(after_start),
        after_language=tuple(task),
        no_timestamps=tuple(no_timestamps),
        return_timestamps=bool(fields.get("return_timestamps")),
    )


def _forced_decoder_ids(
    fields: dict[str, Any], config: ModelConfig, any_language: frozenset[int]
) -> list[frozenset[int]]:
    """The older form: pairs of a position and its token. The language's may be null."""
    name = "forced_decoder_ids"
    pairs = checks.listed(name, fields.get(name, config.get(name, [])))
    choices = []
    for position, pair in enumerate(pairs, 1):
        if not (isinstance(pair, list) and len(pair) == 2 and pair[0] == position):
            checks.refuse(name, "[position, id] pairs for the positions from 1 on", pairs)
        if pair[1] is not None:
            choices.append(frozenset([_token(name, pair[1], config)]))
        elif position == 1:
            choices.append(any_language)
    return choices or [any_language]


def _language_token(language: Any, languages: dict[str, int]) -> int:
    """`language` is a token's text, a code or an English name."""
    name = checks.text("the checkpoint's language", language).lower()
    for text in (name, f"<|{name}|>"):
        if text in languages:
            return languages[text]

    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE  # takes seconds

    text = f"<|{TO_LANGUAGE_CODE.get(name)}|>"
    if text not in languages:
        raise ValueError(f"the checkpoint's language, {language!r}, is not in its lang_to_id")
    return languages[text]


def token_table(name: str, fields: dict[str, Any], config: ModelConfig) -> dict[str, int]:
    table = checks.mapping(name, fields.get(name, {}))
    return {key: _token(name, token, config) for key, token in table.items()}


def _token(name: str, value: Any, config: ModelConfig) -> int:
    return checks.integer(f"an id in the checkpoint's {name}", value, 0, config.vocab_size - 1)
