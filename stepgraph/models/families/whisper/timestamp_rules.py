"""Which of Whisper's prompts ask for timestamps, and where their transcripts start."""

from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks
from stepgraph.kernels.sampling.timestamps_reference import TimestampIds
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.whisper import init_tokens
from stepgraph.models.families.whisper.init_tokens import Choices


@dataclass(frozen=True)
class TimestampRules:
    ids: TimestampIds
    start_token: int
    language_tokens: frozenset[int]
    task_tokens: frozenset[int]

    def transcript_start(self, prompt: list[int], forced: Choices, requested: bool) -> int | None:
        """The position of the first timestamp, or None if the rules do not apply.

        `forced` are the init tokens that follow the prompt. Whatever the prompt has after its own
        init tokens is the beginning of the transcript.
        """
        if self.ids.first_timestamp - 1 in prompt:  # no-timestamps
            return None
        if forced:
            return len(prompt) + len(forced) if requested else None
        start = len(prompt) - prompt[::-1].index(self.start_token)
        if self.language_tokens.intersection(prompt[start : start + 1]):
            start += 1
        if self.task_tokens.intersection(prompt[start : start + 1]):
            return start + 1
        opens_with_timestamp = start < len(prompt) and prompt[start] >= self.ids.first_timestamp
        return start if requested or opens_with_timestamp else None


def read_timestamp_rules(fields: dict[str, Any], config: ModelConfig) -> TimestampRules | None:
    """`fields` are those of the generation config. None if the vocabulary has no timestamps."""
    no_timestamps = init_tokens.no_timestamps_token(fields, config)
    if no_timestamps is None or no_timestamps + 1 == config.vocab_size:
        return None
    name = "max_initial_timestamp_index"
    max_index = checks.integer(f"the checkpoint's {name}", fields.get(name, config.vocab_size), 0)
    stated_eos = fields.get("eos_token_id", config.get("eos_token_id"))
    eos = min(stated_eos, default=None) if isinstance(stated_eos, list) else stated_eos
    ids = TimestampIds(
        eos=checks.integer("the checkpoint's eos_token_id", eos, 0, no_timestamps - 1),
        first_timestamp=no_timestamps + 1,
        last_initial_timestamp=min(no_timestamps + 1 + max_index, config.vocab_size - 1),
    )
    return TimestampRules(
        ids=ids,
        start_token=init_tokens.start_token(fields, config),
        language_tokens=frozenset(init_tokens.token_table("lang_to_id", fields, config).values()),
        task_tokens=frozenset(init_tokens.token_table("task_to_id", fields, config).values()),
    )
