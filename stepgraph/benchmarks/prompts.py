"""Random prompts that no cache has seen."""

import random
import uuid
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from stepgraph.runtime.engine.prompt import is_token_ids
from stepgraph.runtime.planning.plan import Plan

Prompt = Any
"""A dict from `stepgraph.inputs`."""

_AUDIO_SAMPLE_RATE = 16000
CLIP_SAMPLES = _AUDIO_SAMPLE_RATE
"""Each prompt's clip lasts a second."""


class RandomPrompts:
    """Owns a seeded generator of token ids, so that two runs time the same tokens."""

    def __init__(self, vocab_size: int, seed: int = 0, needs_audio: bool = False) -> None:
        # Special tokens, such as an image's placeholder, lie at either end of a vocabulary.
        self._token_ids = range(vocab_size // 8, vocab_size - vocab_size // 8)
        self._needs_audio = needs_audio
        self._rng = random.Random(seed)

    @classmethod
    def for_plan(cls, plan: Plan, seed: int) -> Self:
        return cls(plan.limits.vocab_size, seed, plan.model_class.modality == "audio")

    def tokens(self, length: int) -> list[int]:
        return self._rng.choices(self._token_ids, k=length)

    def batch(self, lengths: Iterable[int], prefix_len: int = 0) -> list[Prompt]:
        """Prompts of these lengths. Their first `prefix_len` tokens are new, and common to all."""
        prefix = self.tokens(prefix_len)
        salt = new_salt()
        return [self.continuing(prefix, length - prefix_len, salt) for length in lengths]

    def continuing(self, prefix: list[int], num_tokens: int, salt: str) -> Prompt:
        """`prefix`, and then so many new tokens."""
        prompt: Prompt = {"prompt_token_ids": prefix + self.tokens(num_tokens), "cache_salt": salt}
        if self._needs_audio:
            prompt["multi_modal_data"] = {"audio": (self._noise(), _AUDIO_SAMPLE_RATE)}
        return prompt

    def _noise(self) -> np.ndarray:
        rng = np.random.default_rng(self._rng.getrandbits(32))
        return rng.uniform(-0.1, 0.1, CLIP_SAMPLES).astype(np.float32)


def new_salt() -> str:
    """A `cache_salt`. It is not seeded, because a KV connector's store outlives the process."""
    return uuid.uuid4().hex


def salted(prompt: Any, salt: str) -> Prompt:
    """Any form of prompt, which now shares prefixes only with others that get this `salt`."""
    if isinstance(prompt, str):
        return {"prompt": prompt, "cache_salt": salt}
    if is_token_ids(prompt):
        return {"prompt_token_ids": prompt, "cache_salt": salt}
    return {**prompt, "cache_salt": salt + (prompt.get("cache_salt") or "")}
