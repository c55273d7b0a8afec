"""Reading prompts from text or JSON Lines, however the file was saved."""

import codecs
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_LINE_CHARACTERS = 2**24

_BYTE_ORDER_MARKS = {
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
    """A line of the input that is not blank, and so holds one prompt."""

    index: int
    """Counts prompts from 0, so blank lines do not move it."""
    number: int
    """Counts all lines from 1, for error messages."""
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
            # pandas writes NaN for null.
            value = json.loads(self.text, parse_constant=lambda _: None)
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
    for index, text in enumerate(prompts):
        yield Line(index=index, number=index + 1, text=text, is_json=False)


def read_lines(
    file: io.BufferedReader, is_json: bool | None, encoding: str | None
) -> Iterator[Line]:
    """With `is_json` unknown, it is JSON Lines if the first line starts like a JSON object."""
    encoding = encoding or _detect_encoding(file.peek(64))
    text = io.TextIOWrapper(file, encoding, errors="stepgraph.mark")
    index = 0
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        # Skip the rest of an overlong line. `Line.fields` refuses it.
        rest = line
        while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_LINE_CHARACTERS + 1)
        line = line.removesuffix("\n").removeprefix("\ufeff")  # joined files have a BOM in each
        if not line.strip():
            continue
        if index == 0 and _opens_json_document(line, is_json):
            raise ValueError(
                "the input is one JSON document; JSON Lines has a prompt on each line"
                " (--format text takes each line as it is)"
            )
        if is_json is None:
            is_json = _start_without_spaces(line).startswith('{"')
        yield Line(index, number, line, is_json)
        index += 1


def _opens_json_document(line: str, is_json: bool | None) -> bool:
    start = _start_without_spaces(line)
    if start in ("[", "{", "[{"):
        return is_json is not False
    # In known JSON Lines an array on one line is a bad line like any other, and the rest run.
    return is_json is None and start.startswith(('[{"', '["')) and line.rstrip().endswith("]")


def _start_without_spaces(line: str) -> str:
    return "".join(line[:256].split())


def _detect_encoding(head: bytes) -> str:
    for mark, name in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return name
    even_zeros = head[0:64:2].count(0)
    odd_zeros = head[1:64:2].count(0)
    if even_zeros + odd_zeros > len(head[:64]) // 16:  # UTF-8 text has hardly any zero bytes
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8"
