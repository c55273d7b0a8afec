"""Finding the markers around a model's thinking in its text, however that is tokenized."""

import bisect
import functools
import re

import numpy as np

from stepgraph.config import EngineConfig
from stepgraph.runtime.text.detokenizer import CONTEXT_TOKENS, REPLACEMENT
from stepgraph.runtime.text.parsing.reasoning_formats import engine_reasoning_format
from stepgraph.runtime.text.tokenizer import Tokenizer

_MAX_MARKER_TOKENS = 64


class ThinkingMarkers:
    """Owns the start and end markers, such as "<think>" and "</think>".

    The position of a marker is that of the first token after it.
    """

    def __init__(
        self, tokenizer: Tokenizer, start: str, end: str, forced_end: str, eos_ids: frozenset[int]
    ) -> None:
        """`forced_end` is `end`, or a phrase that leads up to it."""
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._start = start
        self._start_ids = self._encode(start)
        self.end_ids = self._encode(forced_end)
        """The tokens that a thinking budget forces."""
        self.end = end
        """The text that ends thinking."""
        if self._start == self.end:
            raise ValueError("reasoning_config needs two different markers")
        longest_first = sorted([self._start, self.end], key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        max_marker_bytes = max(len(marker.encode()) for marker in longest_first)
        self._lookback_tokens = max_marker_bytes + CONTEXT_TOKENS

    def num_end_ids_written(self, tokens: np.ndarray) -> int:
        """The length of the longest proper prefix of `end_ids` that `tokens` ends with."""
        ids = self.end_ids
        tail = tokens[-len(ids) :].tolist()
        return max((n for n in range(1, len(ids)) if tail[-n:] == ids[:n]), default=0)

    def before_grammar(self, source: str) -> "ThinkingMarkers":
        """The markers after whose end a grammar with this fixed text begins."""
        return self

    def forced_token(self, tokens: np.ndarray) -> int | None:
        """The token that must follow `tokens` while a grammar waits, if any must."""
        return None

    def opened_in_prompt(self, prompt: np.ndarray) -> int | None:
        """The position where thinking begins, if the prompt ends inside it.

        Thinking ends with its turn, so a marker that a user's message mentions opens nothing.
        """
        turn_ends = np.flatnonzero(self._ends_turn.take(prompt, mode="clip"))
        turn_start = int(turn_ends[-1]) + 1 if len(turn_ends) else 0
        opened = self.opened_after(prompt[turn_start:], 0, None)
        return None if opened is None else turn_start + opened

    def opened_after(self, tokens: np.ndarray, start: int, opened: int | None) -> int | None:
        """The position where thinking begins, if `tokens` ends inside it.

        `opened` is the answer for `tokens[:start]`, so only the rest is searched.
        """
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
        """The markers whose last character is in `tokens[start:]`."""
        matches = list(self._pattern.finditer(self._text(tokens, start, len(tokens))))
        if not matches:
            return []
        lookback_length = len(self._text(tokens, start, start))
        return [match for match in matches if match.end() > lookback_length]

    def _position(self, tokens: np.ndarray, start: int, match: re.Match[str]) -> int:
        """The first token position at which the text includes all of `match`."""

        def text_length(end: int) -> int:
            return len(self._text(tokens, start, end))

        return bisect.bisect_left(range(len(tokens)), match.end(), lo=start, key=text_length)

    def _text(self, tokens: np.ndarray, start: int, end: int) -> str:
        """Decode `tokens[start:end]`, and enough tokens before them for a marker's beginning."""
        ids = tokens[max(0, start - self._lookback_tokens) : end].tolist()
        return self._tokenizer.decode(ids, skip_special_tokens=False).rstrip(REPLACEMENT)

    def _encode(self, marker: str) -> list[int]:
        before, ids = self._tokenizer.encode(["a", marker], add_special_tokens=False)
        if not 0 < len(ids) <= _MAX_MARKER_TOKENS:
            raise ValueError(f"reasoning_config needs markers of 1 to {_MAX_MARKER_TOKENS} tokens")
        if not self._tokenizer.decode(before + ids, skip_special_tokens=False).endswith(marker):
            raise ValueError(f"the tokenizer cannot write reasoning_config's marker {marker!r}")
        return ids

    @functools.cached_property
    def _ends_turn(self) -> np.ndarray:
        """Whether each token id ends a turn. The last entry, False, stands for all higher ids."""
        special_ids = {*self._tokenizer.special_tokens, *self._eos_ids}
        ids = special_ids - {*self._start_ids, *self.end_ids}
        flags = np.zeros(max(ids, default=0) + 2, bool)
        flags[list(ids)] = True
        return flags


class MarkersWithHeader(ThinkingMarkers):
    """For a format such as harmony, in which an answer has a header that follows the end marker."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        start: str,
        end: str,
        forced_end: str,
        eos_ids: frozenset[int],
        header: str,
    ) -> None:
        super().__init__(tokenizer, start, end, forced_end, eos_ids)
        self._to_answer = _ForcedHeader(tokenizer, start, end + header, end + header, eos_ids)
        first_id = self._encode(header)[0]
        self._header_starts = tokenizer.decode([first_id], False), f"<[{first_id}]>"

    def before_grammar(self, source: str) -> ThinkingMarkers:
        """A grammar may write another header itself, as that of a tool call does."""
        has_header = any(spelling in source for spelling in self._header_starts)
        return self if has_header else self._to_answer


class _ForcedHeader(ThinkingMarkers):
    """Its end marker includes the header. A model that wrote another would never reach it."""

    def forced_token(self, tokens: np.ndarray) -> int | None:
        num_written = self.num_end_ids_written(tokens)
        return self.end_ids[num_written] if num_written else None


def find_markers(
    tokenizer: Tokenizer | None, config: EngineConfig, eos_ids: frozenset[int]
) -> ThinkingMarkers | None:
    """The markers that `config` names, or the default ones if the tokenizer has tokens for them."""
    given = config.reasoning_config
    if tokenizer is None:
        if given or config.reasoning_parser:
            name = "reasoning_config" if given else "reasoning_parser"
            raise ValueError(f"{name} needs a tokenizer, but skip_tokenizer_init is set")
        return None
    form = engine_reasoning_format(config, tokenizer)
    if form is None:
        return None
    start = form.starts[0]
    end = form.ends[0]
    forced_end = given.reasoning_end_str if given else end
    if form.answer_header:
        return MarkersWithHeader(tokenizer, start, end, forced_end, eos_ids, form.answer_header)
    return ThinkingMarkers(tokenizer, start, end, forced_end, eos_ids)
