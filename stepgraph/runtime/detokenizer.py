"""A sequence's text, built as its tokens come or all at once, and cut at its stop strings."""

import numpy as np

from stepgraph.runtime.tokenizer import CONTEXT_TOKENS, REPLACEMENT, Tokenizer, text_after
from stepgraph.sampling_params import SamplingParams

_LONGEST_WAIT = 32
"""After this many tokens, bytes that have not become a character never will."""


class Detokenizer:
    """Decodes a short window with and without the new tokens, and keeps the difference."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt_length: int) -> None:
        self._tokenizer, self._params, self._prompt_length = tokenizer, params, prompt_length
        self._stops = list(params.stop or ())
        self._longest_stop = max(map(len, self._stops), default=0)
        self._window, self._read = max(0, prompt_length - CONTEXT_TOKENS), prompt_length
        self._early = 0  # characters taken from tokens past `_read`, which end inside a character
        self._closed = False
        self.text = ""

    def extend(self, tokens: np.ndarray) -> str | None:
        """Take in the sequence's new tokens. Returns the stop string that they complete, if any."""
        return self._take(tokens, final=False)

    def close(self, tokens: np.ndarray, drop_last: bool) -> str | None:
        """The sequence has ended. With `drop_last`, a stop token ended it."""
        if self._closed:
            return None
        if drop_last and not self._params.include_stop_str_in_output:
            tokens = tokens[:-1]
        found = self._take(tokens, final=True)
        self._closed = True
        return found

    def settled_length(self) -> int:
        """How much of `text` is sure to stay: its end may be the start of a stop string."""
        if self._closed or self._params.include_stop_str_in_output:
            return len(self.text)
        for start in range(max(0, len(self.text) - self._longest_stop + 1), len(self.text)):
            tail = self.text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self.text)

    def _take(self, tokens: np.ndarray, final: bool) -> str | None:
        old_length = len(self.text)
        params = self._params
        if not (params.skip_special_tokens or params.spaces_between_special_tokens):
            for end in range(self._read + 1, len(tokens)):  # neighbours are judged in pairs
                self._decode_new(tokens[:end], final=False)
        self._decode_new(tokens, final)
        if not self._stops or len(tokens) - self._prompt_length <= params.min_tokens:
            return None
        return self._cut_at_stop(old_length)

    def _decode_new(self, tokens: np.ndarray, final: bool) -> None:
        if len(tokens) <= self._read:
            return
        ids, skip = tokens[self._window :].tolist(), self._params.skip_special_tokens
        before = self._tokenizer.decode(ids[: self._read - self._window], skip)
        new = text_after(before, self._tokenizer.decode(ids, skip))
        if not (skip or self._params.spaces_between_special_tokens):
            added = self._tokenizer.added_tokens
            if len(tokens) == self._read + 1 and ids[-1] in added and ids[-2] in added:
                new = added[ids[-1]]

        waits = new.endswith(REPLACEMENT) or not new
        if waits and not final and len(tokens) - self._read < _LONGEST_WAIT:
            whole = new.rstrip(REPLACEMENT)
            self.text += whole[self._early :]
            self._early = max(self._early, len(whole))
        else:
            self.text += new[self._early :]
            self._window, self._read, self._early = self._read, len(tokens), 0

    def _cut_at_stop(self, old_length: int) -> str | None:
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := self.text.find(stop, max(0, old_length - len(stop) + 1))) >= 0
        ]
        if not matches:
            return None
        end, start, stop = min(matches)
        self.text = self.text[: end if self._params.include_stop_str_in_output else start]
        self._closed = True
        return stop
