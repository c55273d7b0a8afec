"""Splitting a clip's tokens at their timestamps."""

from dataclasses import dataclass

from stepgraph.models.speech import Timestamps


@dataclass(frozen=True)
class Span:
    """Text tokens, and their times in seconds from the clip's start."""

    start: float
    end: float | None
    """None if no timestamp closes it: the speech goes on, or the tokens ran out."""
    token_ids: list[int]


def split_at_timestamps(token_ids: list[int], timestamps: Timestamps | None) -> list[Span]:
    """`token_ids` have no EOS. Only the last span can be open, and it may have no tokens."""
    spans = []
    start: float | None = None
    text: list[int] = []
    for token in token_ids:
        if timestamps is None or token < timestamps.first_token:
            text.append(token)
            continue
        time = (token - timestamps.first_token) * timestamps.seconds
        if text:
            spans.append(Span(start or 0.0, time, text))
            start = None
            text = []
        else:
            start = time
    if text or start is not None:
        spans.append(Span(start or 0.0, None, text))
    return spans
