"""A request's grammar: where it begins, and where a stop may end it."""

from typing import Any

import numpy as np

from stepgraph.runtime.request import Request
from stepgraph.runtime.sampling.grammars.compiler import Grammar
from stepgraph.runtime.sampling.grammars.vocabulary import Vocabulary
from stepgraph.runtime.sampling.thinking_markers import ThinkingMarkers


class Constraint:
    """Decides whether a stop id or stop string may end a sequence that follows a grammar.

    It owns a matcher for each of the request's sequences that has reached a stop. They are separate
    from the matchers that compute masks, since a stop string can start inside a token.
    """

    def __init__(
        self,
        grammar: Grammar,
        vocabulary: Vocabulary,
        markers: ThinkingMarkers | None,
        request: Request,
    ) -> None:
        params = request.params
        self.grammar = grammar
        self.stop_ids = params.stop_token_ids or ()
        self.min_length = len(request.prompt_token_ids) + params.min_tokens
        self.thinks_first = markers is not None and _thinks_first(grammar, markers, request)
        """The grammar begins after the end marker."""
        self.markers = markers and markers.before_grammar(_fixed_text(grammar, request))
        self._vocabulary = vocabulary
        self._prompt_length = len(request.prompt_token_ids)
        # These three are keyed by the sequence's index in the request.
        self._searched: dict[int, int] = {}  # how many tokens were searched for the end marker
        self._starts: dict[int, int] = {}  # the position at which the grammar begins
        self._matchers: dict[int, tuple[Any, int]] = {}  # a matcher, and the position it is at

    def ends_at_stop_id(self, index: int, tokens: np.ndarray) -> bool:
        """Whether the last token, a stop id, ends sequence `index`. Else it is ordinary text."""
        return len(tokens) > self.min_length and self.is_complete(index, tokens[:-1])

    def is_complete(self, index: int, tokens: np.ndarray, cut_off: str = "") -> bool:
        """Whether sequence `index` has a whole value, once its text loses the ending `cut_off`."""
        start = self._start(index, tokens)
        if start is None:
            return False
        # Step back over the tokens that `cut_off` touches, then feed the bytes that stay.
        ending = cut_off.encode()
        end = len(tokens)
        tail = b""
        while ending not in tail:
            if end == start:
                return False
            end -= 1
            tail = self._vocabulary.tokenizer.decode_bytes([int(tokens[end])]) + tail
        matcher = self._matcher_at(index, tokens, start, end)
        if kept := tail[: tail.rindex(ending)]:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(self._vocabulary.tokenize_bytes(kept))
        return bool(matcher.is_accepting())

    def is_exhausted(self, index: int, tokens: np.ndarray) -> bool:
        """Whether the value is whole, and its grammar allows nothing but its end."""
        start = self._start(index, tokens)
        if start is None:
            return False
        matcher = self._matcher_at(index, tokens, start, len(tokens))
        return bool(matcher.is_stopped() and matcher.is_accepting())

    def _start(self, index: int, tokens: np.ndarray) -> int | None:
        """Where the grammar begins. None while the sequence is thinking."""
        if not (self.markers and self.thinks_first):
            return self._prompt_length
        searched = self._searched.get(index, self._prompt_length)
        if index not in self._starts and searched < len(tokens):
            self._searched[index] = len(tokens)
            if found := self.markers.first_end(tokens, searched):
                self._starts[index] = found
        start = self._starts.get(index)
        return start if start is not None and start <= len(tokens) else None

    def _matcher_at(self, index: int, tokens: np.ndarray, start: int, end: int) -> Any:
        matcher, consumed = self._matchers.pop(index, (None, start))
        if matcher is None or consumed > end:
            matcher = self.grammar.matcher()
            consumed = start
        if consumed < end:
            matcher.consume_tokens(tokens[consumed:end].tolist())
        self._matchers[index] = (matcher, end)
        return matcher


def _fixed_text(grammar: Grammar, request: Request) -> str:
    """The part of a grammar's source that may spell out markers."""
    structure = request.params.structured_outputs
    assert structure, "only such requests have a constraint"
    return grammar.tag.required_text if grammar.tag else structure.grammar or structure.regex or ""


def _thinks_first(grammar: Grammar, markers: ThinkingMarkers, request: Request) -> bool:
    tag = grammar.tag
    has_budget = request.params.thinking_token_budget is not None
    if markers.opened_in_prompt(request.prompt_token_ids) is None:
        if has_budget and tag and tag.has_free_text:
            raise ValueError(
                "thinking_token_budget cannot limit thinking that starts in a structural_tag's "
                "free text; end the prompt with the start marker, or leave the budget out"
            )
        return False
    if not _mentions_end(_fixed_text(grammar, request), markers):
        return True
    if has_budget:
        raise ValueError(
            f"thinking_token_budget cannot go with a grammar that writes {markers.end!r} itself; "
            "give only the answer's grammar, which then begins after that marker"
        )
    return False


def _mentions_end(source: str, markers: ThinkingMarkers) -> bool:
    """Whether a grammar has the end marker: as text, with escapes, or by its token id."""
    if markers.end in source or markers.end in source.replace("\\", ""):
        return True
    return len(markers.end_ids) == 1 and f"<[{markers.end_ids[0]}]>" in source
