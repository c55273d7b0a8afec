"""Calls whose arguments are JSON."""

import json
import re
from typing import Any

from stepgraph.runtime.text.parsing.tools import Call, Tool

_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_NEXT_VALUE = re.compile(r"[\s;,]*(?=[{\[])")
_NAME = re.compile(r"[^\s\[\]{}<>\"]+")


def to_json(value: Any) -> str:
    """A `ValueError` for what a client could not read: NaN, infinity or a lone surrogate."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()
    return text


def read_arguments(text: str) -> str:
    """As `to_json` writes them. A `ValueError` unless all of `text` is a JSON object."""
    return to_json(_arguments(text))


class JsonObjects:
    """Objects with a name and arguments: one, several in a row, or a list of them."""

    is_json = True

    def __init__(
        self, *, as_list: bool, name_key: str = "name", arguments_key: str = "arguments"
    ) -> None:
        self._as_list = as_list
        self._name_key = name_key
        self._arguments_key = arguments_key

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        calls: list[Call] = []
        position = 0
        while gap := _NEXT_VALUE.match(body, position):
            value, position = _DECODER.raw_decode(body, gap.end())
            calls += map(self._call, value if isinstance(value, list) else [value])
        if not calls:
            raise ValueError("no call")
        return calls, body[position:]

    def write(self, calls: list[Call]) -> list[str]:
        objects = [{self._name_key: name, self._arguments_key: values} for name, values in calls]
        return [to_json(objects)] if self._as_list else list(map(to_json, objects))

    def _call(self, value: Any) -> Call:
        name = value.get(self._name_key) if isinstance(value, dict) else None
        if not isinstance(name, str) or not name:
            raise ValueError("no name")
        for key in ("arguments", "parameters"):  # models mix the two up
            if key in value:
                return Call(name, _arguments(value[key]))
        if value.keys() - {self._name_key, "id", "type"}:
            raise ValueError("the arguments are under another key")
        return Call(name, {})


class NameThenJson:
    """`prefix`, a name, `separator`, the arguments and `suffix`."""

    is_json = True

    def __init__(self, separator: str, *, prefix: str = "", suffix: str = "") -> None:
        self._prefix = prefix
        self._separator = separator
        self._suffix = suffix

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        head, _, tail = body.lstrip().removeprefix(self._prefix).partition(self._separator.strip())
        name = head.partition("[CALL_ID]")[0].strip()  # Mistral's tokenizer 11 has the id there
        if not _NAME.fullmatch(name):
            raise ValueError("no name")
        tail = tail.lstrip()
        arguments, end = _DECODER.raw_decode(tail)
        rest = tail[end:]
        if self._suffix:
            rest = rest.lstrip().removeprefix(self._suffix.strip())
        return [Call(name, _arguments(arguments))], rest

    def write(self, calls: list[Call]) -> list[str]:
        return [
            self._prefix + name + self._separator + to_json(arguments) + self._suffix
            for name, arguments in calls
        ]


class MistralCalls:
    """A list of objects, or from Mistral's tokenizer 11 on, a name and its arguments."""

    is_json = True
    _listed = JsonObjects(as_list=True)
    _named = NameThenJson("[ARGS]")

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        syntax = self._listed if _NEXT_VALUE.match(body) else self._named
        return syntax.read(body, tools)

    def write(self, calls: list[Call]) -> list[str]:
        return self._listed.write(calls)


def _arguments(value: Any) -> dict[str, Any]:
    if isinstance(value, str):  # as OpenAI's API has them
        value = _DECODER.decode(value)
    if value is not None and not isinstance(value, dict):
        raise ValueError("the arguments are no object")
    return value or {}
