"""Reading prompts from text or JSON Lines, however the file was saved."""

import codecs
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_LINE_CHARACTERS = 2**24

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = "\udcff"


def _mark_undecoded(error: Any) -> tuple[str, int]:
    return _UNDECODED, error.end


codecs.register_error("stepgraph.mark", _mark_undecoded)


@dataclass(frozen=True)
class Line:
    index: int
    """Counts prompts from 0, so blank lines do not move it."""
    number: int
    text: str
    is_json: bool

    @property
    def checksum(self) -> int:
        return checksum_of(self.text)

    def fields(self) -> dict[str, Any]:
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_LINE_CHARACTERS} characters")
        if _UNDECODED in self.text:
            column = self.text.index(_UNDECODED) + 1
            raise ValueError(f"character {column} cannot be decoded; pass --encoding")
        if not self.is_json:
            return {"prompt": self.text}
        try:
            value = json.loads(
                self.text, parse_constant=lambda _: None
            )  # pandas writes NaN for null
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error.msg}, at character {error.colno}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(value, dict | str):
            raise ValueError("it must be one JSON object or string")
        return {"prompt": value} if isinstance(value, str) else value


def checksum_of(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def lines_of_arguments(prompts: Iterable[str]) -> Iterator[Line]:
    return (Line(index, index + 1, text, False) for index, text in enumerate(prompts))


def read_lines(
    file: io.BufferedReader, is_json: bool | None, encoding: str | None
) -> Iterator[Line]:
    """With `is_json` unknown, it is JSON Lines if the first line starts like a JSON object."""
    text = io.TextIOWrapper(file, encoding or _encoding(file.peek(64)), "stepgraph.mark")
    index = number = 0
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number, rest = number + 1, line
        while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_LINE_CHARACTERS + 1)
        line = line.removesuffix("\n").removeprefix("\ufeff")  # joined files have a BOM in each
        if line.strip():
            if not index and _opens_json_document(line, is_json):
                raise ValueError(
                    "the input is one JSON document; JSON Lines has a prompt on each line"
                    " (--format text takes each line as it is)"
                )
            if is_json is None:
                is_json = _squeezed_start(line).startswith('{"')
            yield Line(index, number, line, is_json)
            index += 1


def _opens_json_document(line: str, is_json: bool | None) -> bool:
    start = _squeezed_start(line)
    if start in ("[", "{", "[{"):
        return is_json is not False
    # In known JSON Lines an array on one line is a bad line like any other, and the rest run.
    return is_json is None and start.startswith(('[{"', '["')) and line.rstrip().endswith("]")


def _squeezed_start(line: str) -> str:
    return "".join(line[:256].split())


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    even, odd = head[0:64:2].count(0), head[1:64:2].count(0)
    if even + odd > len(head[:64]) // 16:  # text in UTF-8 has a zero byte only by accident
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
