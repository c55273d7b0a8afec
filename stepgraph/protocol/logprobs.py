"""Logprobs as JSON: in our results' form, and in the two forms of OpenAI's API."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepgraph.outputs import Logprob, Position

_LOWEST_LOGPROB = -9999.0
"""What OpenAI's API gives for minus infinity."""

Record = Mapping[str, Any]


def describe_logprobs(positions: Iterable["Position | None"]) -> list[Any]:
    """For each position a list of records, the chosen token's first. None stays None."""
    return [
        None if position is None else [_describe(*item) for item in position.items()]
        for position in positions
    ]


def chat_logprobs(positions: list[list[Record]], num_top: int) -> dict[str, Any]:
    def describe(entry: Record) -> dict[str, Any]:
        token = _token(entry)
        return {"token": token, "logprob": _logprob(entry), "bytes": list(token.encode())}

    content = [
        describe(entries[0]) | {"top_logprobs": [describe(x) for x in _best(entries, num_top)]}
        for entries in positions
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(positions: list[list[Record]], offset: int = 0) -> dict[str, Any]:
    """Here OpenAI's alternatives hold the chosen token too. The first token starts at `offset`."""
    tokens = [_token(entries[0]) for entries in positions]
    return {
        "tokens": tokens,
        "token_logprobs": [_logprob(entries[0]) for entries in positions],
        "top_logprobs": list(map(_by_token, positions)),
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
    }


def vllm_prompt_logprobs(positions: list[list[Record] | None]) -> list[Any]:
    """vLLM's field beside OpenAI's: for each position, an object by token id."""
    return [
        entries
        and {
            str(x["token_id"]): {
                "logprob": _logprob(x),
                "rank": x["rank"],
                "decoded_token": x["decoded_token"],
            }
            for x in entries
        }
        for entries in positions
    ]


def _describe(token_id: int, value: "Logprob") -> dict[str, Any]:
    is_possible = value.logprob > float("-inf")  # JSON has no infinity or NaN
    return {"token_id": token_id, **vars(value)} | ({} if is_possible else {"logprob": None})


def _by_token(entries: list[Record]) -> dict[str, float]:
    """Tokens can share a text, as parts of characters do. All but the first then go by their id."""
    alternatives: dict[str, float] = {}
    for entry in entries:
        token = _token(entry)
        alternatives[_token_id(entry) if token in alternatives else token] = _logprob(entry)
    return alternatives


def _best(entries: list[Record], num_top: int) -> list[Record]:
    """`num_top` is -1 for all."""
    ranked = sorted(entries, key=lambda entry: -_logprob(entry))
    return ranked if num_top < 0 else ranked[:num_top]


def _token(entry: Record) -> str:
    text = entry["decoded_token"]
    return _token_id(entry) if text is None else text


def _token_id(entry: Record) -> str:
    return f"token_id:{entry['token_id']}"


def _logprob(entry: Record) -> float:
    return _LOWEST_LOGPROB if entry["logprob"] is None else max(entry["logprob"], _LOWEST_LOGPROB)
