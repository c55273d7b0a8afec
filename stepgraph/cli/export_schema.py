"""The columns of an export, and the row that a result becomes.

The schema is the same for every job, so a value of the user's own shape is JSON text in a string.
Parquet's JSON type would not do: older `datasets` refuse it, and newer ones decode 0.3 as
0.30000000000000004 and fail on integers beyond 64 bits.
"""

import json
import re
from typing import Any

from stepgraph.cli.json_lines import encode_json

_LOGPROBS = [[{"token_id": int, "logprob": float, "rank": int, "decoded_token": str}]]
_OUTPUT = {
    "text": str,
    "json": str,
    "finish_reason": str,
    "stop_reason": str,
    "stop_token_id": int,
    "token_ids": [int],
    "logprobs": _LOGPROBS,
}
SCHEMA: dict[str, Any] = {
    "index": int,
    "id": str,
    "extra": str,
    "messages": [{"role": str, "content": str}],
    "text": str,
    "json": str,
    "finish_reason": str,
    "error": str,
    "prompt_tokens": int,
    "completion_tokens": int,
    "prompt_text": str,  # TRL ignores "messages" in a data set that has a "prompt"
    "outputs": [_OUTPUT],
    "prompt_logprobs": _LOGPROBS,
    "id_json": str,
    "messages_json": str,
    "raw": str,
}
"""A list holds its items' type, and a dict its fields' types. Any value may be null."""

_RESULT = {
    **dict.fromkeys(("version", "job", "index", "checksum", "prompt_tokens", "top_logprobs"), int),
    **dict.fromkeys(("id", "extra", "settings", "messages"), object),
    "prompt": str,
    "error": str,
    "prompt_logprobs": _LOGPROBS,
    "outputs": [
        {
            "text": str,
            "json": object,
            "message": object,
            "finish_reason": str,
            "stop_reason": object,
            "token_ids": [int],
            "logprobs": _LOGPROBS,
        }
    ],
}
"""The fields of a result that the schema provides for."""

_KINDS = {
    int: "a 64-bit integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode_row(result: dict[str, Any]) -> bytes:
    """A line of JSON in `SCHEMA`. Where the columns cannot hold all of `result`, "raw" does."""
    has_unknown_fields = _check(result, _RESULT, "")
    row = _row(result)
    if not has_unknown_fields and not _has_other_messages(result):
        try:
            return (json.dumps(row, ensure_ascii=False) + "\n").encode()
        except UnicodeEncodeError:  # a lone surrogate, which Parquet's strings cannot hold
            pass
    text = json.dumps(row | {"raw": json_text(result)}, ensure_ascii=False)
    return (_SURROGATE.sub("\ufffd", text) + "\n").encode()


def json_text(value: Any) -> str:
    return encode_json(value).decode()


def _row(result: dict[str, Any]) -> dict[str, Any]:
    outputs = [_output(output) for output in result.get("outputs") or ()]
    if not outputs and "error" not in result:
        raise ValueError("it has neither outputs nor an error")
    first = outputs[0] if outputs else {}
    messages = result.get("messages")
    if messages is not None and "error" not in result:
        if not isinstance(messages, list):
            raise ValueError("messages is not a list")
        answer = result["outputs"][0].get("message")
        messages = [*messages, answer or {"role": "assistant", "content": first["text"]}]
    row_id = result.get("id")
    return {
        "index": result["index"],
        "id": row_id if row_id is None or isinstance(row_id, str) else json_text(row_id),
        "extra": json_text(result.get("extra", {})),
        "messages": messages if _is_plain_chat(messages) else None,
        "text": first.get("text"),
        "json": first.get("json"),
        "finish_reason": first.get("finish_reason"),
        "error": result.get("error"),
        "prompt_tokens": result.get("prompt_tokens"),
        "completion_tokens": sum(len(output["token_ids"] or ()) for output in outputs),
        "prompt_text": result.get("prompt"),
        "outputs": outputs,
        "prompt_logprobs": result.get("prompt_logprobs"),
        "id_json": json_text(row_id) if "id" in result else None,
        "messages_json": None if messages is None else json_text(messages),
    }


def _output(output: dict[str, Any] | None) -> dict[str, Any]:
    if output is None:
        raise ValueError("an output is null")
    row = {name: output.get(name) for name in ("text", "finish_reason", "token_ids", "logprobs")}
    row["json"] = json_text(output["json"]) if "json" in output else None
    stop = output.get("stop_reason")
    column = "stop_token_id" if isinstance(stop, int) else "stop_reason"
    _check(stop, _OUTPUT[column], "outputs.stop_reason")
    return row | {column: stop}


def _has_other_messages(result: dict[str, Any]) -> bool:
    """Whether an output has a message that is not the last of the row's "messages"."""
    outputs = result.get("outputs") or []
    others = outputs if "error" in result else outputs[1:]
    return any("message" in output for output in others)


def _is_plain_chat(messages: Any) -> bool:
    """Whether roles and strings are all of it. Without its tool calls or images it would be wrong.

    More fields in the struct would not help: they would be null in other chats, and some chat
    templates only test whether "tool_calls" is there.
    """
    return isinstance(messages, list) and all(
        isinstance(message, dict)
        and message.keys() == {"role", "content"}
        and all(isinstance(value, str) for value in message.values())
        for message in messages
    )


def _check(value: Any, kind: Any, name: str) -> bool:
    """Refuse what DuckDB would cast. Returns whether `value` has fields that `kind` lacks."""
    if value is None or kind is object:
        return False
    expected = kind if isinstance(kind, type) else type(kind)
    if type(value) is int and expected in (int, float) and -(2**63) <= value < 2**63:
        return False
    if type(value) is not expected or expected is int:
        raise ValueError(f"{name} is not {_KINDS[expected]}")
    has_unknown_fields = False
    if isinstance(value, list):
        for item in value:
            has_unknown_fields |= _check(item, kind[0], name)
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{name}.{key}" if name else key
            has_unknown_fields |= key not in kind or _check(item, kind[key], path)
    return has_unknown_fields
