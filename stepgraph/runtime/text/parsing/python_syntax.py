"""Calls written as in Python: `get_weather(city="Oslo", days=2)`.

`ast` would refuse much of what models and templates write: a tool named "get-weather", a
parameter named "from", or a line break inside a string.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from stepgraph.runtime.text.parsing.json_syntax import to_json
from stepgraph.runtime.text.parsing.tools import Call, Tool

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.-]+")
_STRING = re.compile(r"""('''|\"\"\"|'|")((?:\\.|(?!\1)[^\\])*+)\1""", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_ESCAPE = re.compile(
    r"\\([0-7]{1,3}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)",
    re.DOTALL,
)
_ESCAPED = dict(zip("nrtbfav\\'\"", "\n\r\t\b\f\a\v\\'\"", strict=True))
_CONSTANTS = {"True": True, "False": False, "None": None}
_CONSTANTS |= {json.dumps(value): value for value in _CONSTANTS.values()}


class PythonCalls:
    """Calls with keyword arguments: in a list, or one on each line."""

    is_json = False

    def __init__(self, *, as_list: bool) -> None:
        self._as_list = as_list

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        source = _Source(body)
        if source.skip("["):
            calls = [source.call() for _ in source.items("]")]
        else:
            calls = []
            while not source.is_at_end():
                calls.append(source.call())
                source.skip(",")
        if not calls:
            raise ValueError("no call")
        return calls, body[source.position :]

    def write(self, calls: list[Call]) -> list[str]:
        written = [
            f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
            for name, arguments in calls
        ]
        return [f"[{', '.join(written)}]" if self._as_list else "\n".join(written)]


def read_literal(text: str) -> Any:
    """A value in Python's spelling or JSON's. A `ValueError` if `text` is anything else."""
    with contextlib.suppress(ValueError):  # JSON goes first: only there is "\/" a slash
        value = json.loads(text)
        to_json(value)  # `json.loads` also takes NaN
        return value
    source = _Source(text)
    value = source.value()
    if not source.is_at_end():
        raise ValueError("text follows the value")
    return value


class _Source:
    """Owns the position of a recursive descent. Each method first skips whitespace."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.position = 0

    def call(self) -> Call:
        name = self._name_before("(")
        return Call(name, {self._name_before("="): self.value() for _ in self.items(")")})

    def value(self) -> Any:
        if string := self._match(_STRING):
            text = _ESCAPE.sub(_unescape, string[2])
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins JSON's pairs
        if number := self._match(_NUMBER):
            return float(number[0]) if number[1] or number[2] else int(number[0])
        for opening, closing in ("[]", "()"):
            if self.skip(opening):
                return [self.value() for _ in self.items(closing)]
        if self.skip("{"):
            return {self._key(): self.value() for _ in self.items("}")}
        name = self._match(_NAME)
        if not name or name[0] not in _CONSTANTS:
            raise ValueError("no literal")
        return _CONSTANTS[name[0]]

    def items(self, closing: str) -> Iterator[None]:
        """Yields at each item of a list with commas, for the caller to read it."""
        while not self.skip(closing):
            yield
            if not self.skip(","):
                self._expect(closing)
                return

    def skip(self, character: str) -> bool:
        found = not self.is_at_end() and self._text[self.position] == character
        self.position += found
        return found

    def is_at_end(self) -> bool:
        space = _SPACE.match(self._text, self.position)
        assert space, "the pattern matches an empty text"
        self.position = space.end()
        return self.position == len(self._text)

    def _key(self) -> str | int:
        key = self.value()
        if not isinstance(key, str | int):
            raise ValueError("JSON has no such key")
        self._expect(":")
        return key

    def _name_before(self, character: str) -> str:
        name = self._match(_NAME)
        if not name:
            raise ValueError("no name")
        self._expect(character)
        return name[0]

    def _expect(self, character: str) -> None:
        if not self.skip(character):
            raise ValueError(f"no {character}")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = None if self.is_at_end() else pattern.match(self._text, self.position)
        if match:
            self.position = match.end()
        return match


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, match[0])
