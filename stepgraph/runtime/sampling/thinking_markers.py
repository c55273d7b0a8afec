"""Finding the markers around a model's thinking in its text, however that is tokenized."""

import bisect
import functools
import re

import numpy as np

from stepgraph.config import ReasoningConfig
from stepgraph.runtime.text.tokenizer import CONTEXT_TOKENS, REPLACEMENT, Tokenizer

_LONGEST_MARKER = 64


class ThinkingMarkers:
    """Owns the start and end markers. A position is that of the token after a marker's last."""

    def __init__(
        self, tokenizer: Tokenizer, config: ReasoningConfig, eos_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._start = config.reasoning_start_str
        self._start_ids = self._encode(self._start)
        self.end_ids = self._encode(config.reasoning_end_str)
        """What a budget forces."""
        # A phrase may lead up to the usual marker, and a model that stops by itself omits it.
        usual = ReasoningConfig().reasoning_end_str
        self.end = usual if config.reasoning_end_str.endswith(usual) else config.reasoning_end_str
        if self._start == self.end:
            raise ValueError("reasoning_config needs two different markers")
        longest_first = sorted([self._start, self.end], key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._context = max(len(x.encode()) for x in longest_first) + CONTEXT_TOKENS

    def opened_in_prompt(self, prompt: np.ndarray) -> int | None:
        """Where the thinking that the prompt leaves open begins.

        Thinking ends with its turn, so a marker that a user's message mentions opens nothing.
        """
        turn_ends = np.flatnonzero(self._ends_turn.take(prompt, mode="clip"))
        turn_start = int(turn_ends[-1]) + 1 if len(turn_ends) else 0
        opened = self.opened_after(prompt[turn_start:], 0, None)
        return None if opened is None else turn_start + opened

    def opened_after(self, tokens: np.ndarray, start: int, opened: int | None) -> int | None:
        """Where the open thinking begins, given that it was `opened` for `tokens[:start]`."""
        matches = self._new_matches(tokens, start)
        if not matches:
            return opened
        if matches[-1][0] == self.end:
            return None
        return self._position(tokens, start, matches[-1])

    def first_end(self, tokens: np.ndarray, start: int) -> int | None:
        """The position after the first end marker that `tokens[start:]` complete."""
        for match in self._new_matches(tokens, start):
            if match[0] == self.end:
                return self._position(tokens, start, match)
        return None

    def _new_matches(self, tokens: np.ndarray, start: int) -> list[re.Match[str]]:
        matches = list(self._pattern.finditer(self._text(tokens, start, len(tokens))))
        known = len(self._text(tokens, start, start)) if matches else 0
        return [match for match in matches if match.end() > known]

    def _position(self, tokens: np.ndarray, start: int, match: re.Match[str]) -> int:
        def text_length(end: int) -> int:
            return len(self._text(tokens, start, end))

        return bisect.bisect_left(range(len(tokens)), match.end(), lo=start, key=text_length)

    def _text(self, tokens: np.ndarray, start: int, end: int) -> str:
        """With enough before `start` to hold the beginning of a marker."""
        ids = tokens[max(0, start - self._context) : end].tolist()
        return self._tokenizer.decode(ids, skip_special_tokens=False).rstrip(REPLACEMENT)

    def _encode(self, marker: str) -> list[int]:
        before, ids = self._tokenizer.encode(["a", marker], add_special_tokens=False)
        if not 0 < len(ids) <= _LONGEST_MARKER:
            raise ValueError(f"reasoning_config needs markers of 1 to {_LONGEST_MARKER} tokens")
        if not self._tokenizer.decode(before + ids, skip_special_tokens=False).endswith(marker):
            raise ValueError(f"the tokenizer cannot write reasoning_config's marker {marker!r}")
        return ids

    @functools.cached_property
    def _ends_turn(self) -> np.ndarray:
        """By token id. The last entry is False, and stands for all higher ids."""
        ids = {*self._tokenizer.special_tokens, *self._eos_ids} - {*self._start_ids, *self.end_ids}
        flags = np.zeros(max(ids, default=0) + 2, bool)
        flags[list(ids)] = True
        return flags


def find_markers(
    tokenizer: Tokenizer | None, config: ReasoningConfig | None, eos_ids: frozenset[int]
) -> ThinkingMarkers | None:
    """Those that `config` names, or the usual ones if the tokenizer has tokens for them."""
    if tokenizer is None:
        if config:
            raise ValueError("reasoning_config needs a tokenizer, but skip_tokenizer_init is set")
        return None
    if config is None:
        config = ReasoningConfig()
        usual = {config.reasoning_start_str, config.reasoning_end_str}
        if not usual <= set(tokenizer.added_tokens.values()):
            return None
    return ThinkingMarkers(tokenizer, config, eos_ids)
