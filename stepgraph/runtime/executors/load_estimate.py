"""Guessing a request's work, to balance data-parallel replicas before anything is tokenized."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepgraph.config import checks
from stepgraph.runtime.engine.raw_request import RawRequest

_CHARACTERS_PER_TOKEN = 4
_PROMPT_TOKENS_PER_OUTPUT_TOKEN = 16
"""Prefilling so many tokens costs about as much as decoding one."""


def estimate_load(raw: RawRequest, max_model_len: int) -> float:
    """In output tokens. The request has not been checked, so any field may be of any type."""
    max_tokens = getattr(raw.params, "max_tokens", None)
    if not isinstance(max_tokens, int):
        max_tokens = max_model_len
    num_completions = getattr(raw.params, "n", None)
    if not isinstance(num_completions, int) or num_completions < 1:
        num_completions = 1
    prefill = _prompt_tokens(raw.prompt) / _PROMPT_TOKENS_PER_OUTPUT_TOKEN
    return prefill + min(max_tokens, max_model_len) * num_completions


def _prompt_tokens(prompt: Any) -> float:
    fields = prompt.values() if isinstance(prompt, Mapping) else [prompt]
    longest = 0.0
    for value in fields:
        if isinstance(value, str):
            longest = max(longest, len(value) / _CHARACTERS_PER_TOKEN)
        elif isinstance(value, Sequence) or getattr(value, "shape", None):
            longest = max(longest, checks.length("a prompt", value))
    return longest
