"""Telling an answer's special tokens from text that only spells them."""

import collections
from collections.abc import Sequence

from stepgraph.runtime.text.harmony.tokens import TOKENS
from stepgraph.runtime.text.parsing.markers import Markers, MarkerSplitter
from stepgraph.runtime.text.tokenizer import Tokenizer


class SpecialTokens:
    """A tokenizer's special tokens and harmony's, compiled for searching. Streams share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids = {
            text: token
            for token, text in tokenizer.added_tokens.items()
            if text in TOKENS or (text and token in tokenizer.special_tokens)
        }
        self.all_ids = frozenset(self.ids.values())
        self.markers = Markers(self.ids)


class TokenSplitter:
    """Owns, for one answer, whether each marker that its text has yet to show is a token.

    A model that quotes "<|end|>" writes ordinary tokens, and must not end its message with them.
    """

    def __init__(self, special: SpecialTokens) -> None:
        self._special = special
        self._splitter = MarkerSplitter(special.markers)
        self._are_tokens: collections.deque[bool] = collections.deque()
        self._run: list[int] = []  # the tokens since the last special one
        self._num_shown_in_run = 0  # the markers that they spell, and that were split off already

    def split(self, text: str, token_ids: Sequence[int], is_last: bool) -> list[tuple[str, bool]]:
        """Pieces, and whether each is a special token. No text may come before its tokens."""
        for token in token_ids:
            if token in self._special.all_ids:
                self._end_run()
            else:
                self._run.append(token)
        pieces = self._splitter.split(text, is_last)
        return [(piece, piece in self._special.ids and self._is_token()) for piece in pieces]

    def _end_run(self) -> None:
        text = self._special.tokenizer.decode(self._run, skip_special_tokens=False)
        num_spelled = len(self._special.markers.pattern.findall(text))
        self._are_tokens += [False] * (num_spelled - self._num_shown_in_run)
        self._are_tokens.append(True)
        self._run = []
        self._num_shown_in_run = 0

    def _is_token(self) -> bool:
        if self._are_tokens:
            return self._are_tokens.popleft()
        self._num_shown_in_run += 1
        return False
