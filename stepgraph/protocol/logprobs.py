"""Logprobs in the two forms of OpenAI's API."""

import itertools
from collections.abc import Mapping
from typing import Any

_LOWEST_LOGPROB = -9999.0
"""What OpenAI's API gives for minus infinity."""

Record = Mapping[str, Any]


def chat_logprobs(positions: list[list[Record]], num_top: int) -> dict[str, Any]:
    def describe(entry: Record) -> dict[str, Any]:
        token = _token(entry)
        return {"token": token, "logprob": _logprob(entry), "bytes": list(token.encode())}

    content = [
        describe(entries[0]) | {"top_logprobs": [describe(x) for x in _best(entries, num_top)]}
        for entries in positions
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(positions: list[list[Record]]) -> dict[str, Any]:
    """Here OpenAI's alternatives hold the chosen token too, as ours do."""
    tokens = [_token(entries[0]) for entries in positions]
    return {
        "tokens": tokens,
        "token_logprobs": [_logprob(entries[0]) for entries in positions],
        "top_logprobs": [{_token(x): _logprob(x) for x in entries[::-1]} for entries in positions],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=0))[:-1],
    }


def _best(entries: list[Record], num_top: int) -> list[Record]:
    """`num_top` is -1 for all."""
    ranked = sorted(entries, key=lambda entry: -_logprob(entry))
    return ranked if num_top < 0 else ranked[:num_top]


def _token(entry: Record) -> str:
    text = entry["decoded_token"]
    return f"token_id:{entry['token_id']}" if text is None else text


def _logprob(entry: Record) -> float:
    return _LOWEST_LOGPROB if entry["logprob"] is None else max(entry["logprob"], _LOWEST_LOGPROB)
