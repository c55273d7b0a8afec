"""Calls in Gemma 4's spelling: JSON with bare keys, and a token in place of quotes and escapes."""

import json
import re
from typing import Any

from stepgraph.runtime.text.parsing.json_syntax import to_json
from stepgraph.runtime.text.parsing.tools import Call, Tool

QUOTE = '<|"|>'
_NAME = re.compile(r"\s*call:([^\s{]+)\s*(?={)")
_KEY_OR_NONE = re.compile(r"(?<=[{,])([^{}\[\],:]++):|\bNone\b")
"""Its templates print a null as Python does."""


class GemmaCall:
    """`call:NAME{key:value,...}`."""

    is_json = False

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        name = _NAME.match(body)
        if name is None:
            raise ValueError("no name")
        pieces = body[name.end() :].split(QUOTE)
        pieces[0::2] = [_KEY_OR_NONE.sub(_as_json, outside) for outside in pieces[0::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        return [Call(name[1], json.loads("".join(pieces)))], ""

    def write(self, calls: list[Call]) -> list[str]:
        return [f"call:{name}{_spelled(arguments)}" for name, arguments in calls]


def _as_json(match: re.Match[str]) -> str:
    return "null" if match[1] is None else json.dumps(match[1].strip().strip('"')) + ":"


def _spelled(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    return to_json(value)
