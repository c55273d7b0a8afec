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


def join_spans_after(spans: list[Span], seconds: float) -> list[Span]:
    """Those that start at `seconds` or later join the one before.

    Timestamps can run ahead of the audio, and a subtitle of no length is never shown.
    """
    joined = spans[:1]
    for span in spans[1:]:
        if span.start < seconds:
            joined.append(span)
        elif span.token_ids:
            last = joined.pop()
            joined.append(Span(last.start, span.end, last.token_ids + span.token_ids))
    return joined
