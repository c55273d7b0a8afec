"""A sequence's text, built as its tokens come or all at once, and cut at its stop strings."""

import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:  # loading a tokenizer needs torch, which the scheduler must not import
    from stepgraph.runtime.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
CONTEXT_TOKENS = 6
"""A token's text depends on those before it: a character has up to four bytes, a word a space."""
_MAX_PARTIAL_REPLACEMENTS = 3
"""The first bytes of a character decode to at most this many replacement characters."""
_WINDOW = 4
"""The tokens that are kept after a whole character. Decoding time grows with the window."""
_PARTIAL_WINDOW = 12
"""The tokens kept after a partial character: three for each replacement character, and more."""


class IncrementalDecoder:
    """Owns a window of a sequence's last tokens, and tells what new tokens add to its text."""

    def __init__(
        self, tokenizer: "Tokenizer", prompt: np.ndarray, skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._window: list[int] = prompt[-CONTEXT_TOKENS:].tolist()
        self._emitted = tokenizer.decode(self._window, self._skip_special_tokens)
        """The start of the window's text that is the prompt's, or was already returned."""
        if not self._emitted and len(prompt) > CONTEXT_TOKENS:
            # With no text before it, a word would lose its leading space.
            visible = tokenizer.with_text(prompt.tolist(), skip_special_tokens)
            self._window = visible[-CONTEXT_TOKENS:]
            self._emitted = tokenizer.decode(self._window, self._skip_special_tokens)

    def decode(self, ids: list[int], final: bool) -> str:
        """Unless `final`, bytes that may yet become a character are held back."""
        window = self._window + ids
        text = self._tokenizer.decode(window, self._skip_special_tokens)
        if final:
            return text_after(self._emitted, text)

        complete = text
        window_size = _WINDOW
        if text.endswith(REPLACEMENT):
            whole_length = len(text.rstrip(REPLACEMENT))
            complete = text[: max(whole_length, len(text) - _MAX_PARTIAL_REPLACEMENTS)]
            window_size = _PARTIAL_WINDOW
        new = text_after(self._emitted, complete)
        emitted = complete if new else self._emitted
        if len(window) > 3 * window_size:  # shrinking costs a second decode, so it is done rarely
            held_back = len(text_after(emitted, text))
            window = self._tokenizer.with_text(window, self._skip_special_tokens)[-window_size:]
            text = self._tokenizer.decode(window, self._skip_special_tokens)
            emitted = text[: len(text) - held_back]
        self._window = window
        self._emitted = emitted
        return new


class Detokenizer:
    """Owns a completion's text, and finds the stop string that ends it."""

    def __init__(self, tokenizer: "Tokenizer", params: SamplingParams, prompt_length: int) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._prompt_length = prompt_length
        self._stops = list(params.stop or ())
        self._stop_starts = "".join(stop[0] for stop in self._stops)
        self._longest_stop = max(map(len, self._stops), default=0)
        self._min_length = prompt_length + params.min_tokens
        """Stop strings apply only to a sequence that is longer than this."""
        self._joins_added_tokens = not (
            params.skip_special_tokens or params.spaces_between_special_tokens
        )
        self._decoder: IncrementalDecoder | None = None
        self._num_read = prompt_length
        self._closed = False
        self.text = ""
        self.may_stop: Callable[[np.ndarray, str], bool] | None = None
        """Lets a grammar veto a stop string. It gets the tokens, and the text to be cut off."""

        # A skipped special token that a stop string spells out stays in `text` for as long as
        # it may become part of that string.
        self._stop_tokens: dict[int, str] = {}
        self._provisional: list[slice] = []  # where those tokens are in `text`
        if self._stops and params.skip_special_tokens:
            self._stop_tokens = tokenizer.special_tokens_in(self._stops)

    def extend(self, tokens: np.ndarray) -> str | None:
        """Take in the sequence's new tokens. Returns the stop string that they complete, if any."""
        return self._consume(tokens, final=False)

    def close(self, tokens: np.ndarray, drop_last: bool) -> str | None:
        """The sequence has ended. With `drop_last`, a stop token ended it."""
        if self._closed:
            return None
        if drop_last and not self._params.include_stop_str_in_output:
            tokens = tokens[:-1]
        found = self._consume(tokens, final=True)
        self._closed = True
        return found

    def stable_length(self) -> int:
        """How much of `text` is sure to stay: its end may be the start of a stop string."""
        if self._closed:
            return len(self.text)
        if self._params.include_stop_str_in_output:
            return self._provisional[0].start if self._provisional else len(self.text)
        return self._start_of_partial_stop()

    def _consume(self, tokens: np.ndarray, final: bool) -> str | None:
        """Decode the unread tokens in one or more runs, and look for a stop string after each."""
        min_length = self._min_length
        ends = [len(tokens)]
        if self._stop_tokens or self._joins_added_tokens:  # these look at each token
            ends = [*range(self._num_read + 1, len(tokens)), len(tokens)]
        elif self._stops and self._num_read < min_length < len(tokens):
            ends = [min_length, len(tokens)]

        for end in ends:
            is_last = final and end == len(tokens)
            old_length = len(self.text)
            known = tokens if end == len(tokens) else tokens[:end]
            self._append(known, is_last)
            if self._stops and end > min_length:
                found = self._cut_at_stop(known, old_length)
                if found:
                    return found
            if self._provisional:
                self._drop_provisional(len(self.text) if is_last else self._start_of_partial_stop())
        return None

    def _append(self, tokens: np.ndarray, final: bool) -> None:
        if self._decoder is None:
            prompt = tokens[: self._prompt_length]
            skip = self._params.skip_special_tokens
            self._decoder = IncrementalDecoder(self._tokenizer, prompt, skip)
        ids = tokens[self._num_read :].tolist()
        new = self._decoder.decode(ids, final)
        if ids and self._joins_added_tokens:
            added = self._tokenizer.added_tokens
            if ids[-1] in added and int(tokens[-2]) in added:
                new = added[ids[-1]]
        self.text += new
        if ids and ids[-1] in self._stop_tokens:
            start = len(self.text)
            self.text += self._stop_tokens[ids[-1]]
            self._provisional.append(slice(start, len(self.text)))
        self._num_read = len(tokens)

    def _start_of_partial_stop(self) -> int:
        for start in range(max(0, len(self.text) - self._longest_stop + 1), len(self.text)):
            if self.text[start] not in self._stop_starts:
                continue
            inside_token = any(
                special.start < start < special.stop for special in self._provisional
            )
            tail = self.text[start:]
            if not inside_token and any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self.text)

    def _drop_provisional(self, before: int) -> None:
        """Remove the special tokens that start before this index of `text`."""
        while self._provisional and self._provisional[0].start < before:
            special, *later = self._provisional
            length = special.stop - special.start
            self.text = self.text[: special.start] + self.text[special.stop :]
            self._provisional = [slice(each.start - length, each.stop - length) for each in later]
            before -= length

    def _cut_at_stop(self, tokens: np.ndarray, old_length: int) -> str | None:
        matches = []
        for stop in self._stops:
            start = self.text.find(stop, max(0, old_length - len(stop) + 1))
            while start >= 0:
                matches.append((start + len(stop), start, stop))
                start = self.text.find(stop, start + 1)
        matches.sort()
        for end, start, stop in matches:
            cut = end if self._params.include_stop_str_in_output else start
            if self._splits_a_token(start, end):
                continue
            if self.may_stop is None or self.may_stop(tokens, self.text[cut:]):
                self.text = self.text[:cut]
                self._drop_provisional(start)
                self._closed = True
                return stop
        return None

    def _splits_a_token(self, start: int, end: int) -> bool:
        """A part of a skipped special token is no text, so it matches nothing."""
        return any(
            special.start < index < special.stop
            for special in self._provisional
            for index in (start, end)
        )


def text_after(start: str, text: str) -> str:
    """`text` without the prefix that it has in common with `start`."""
    if text.startswith(start):
        return text[len(start) :]
    shared = itertools.takewhile(bool, map(operator.eq, start, text))
    return text[sum(shared) :]
