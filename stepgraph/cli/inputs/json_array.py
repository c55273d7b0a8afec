"""A JSON array, read one element at a time."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from stepgraph.cli.inputs.decoding import BYTE_ORDER_MARK
from stepgraph.cli.inputs.lines import row_of_line
from stepgraph.cli.inputs.row import MAX_ROW_CHARACTERS, Row, checksum_of

_CHUNK_CHARACTERS = 2**16
_NOT_SPACE = re.compile(f"[^ \t\r\n{BYTE_ORDER_MARK}]")
_DECODER = json.JSONDecoder()


def read_json_array(text: IO[str]) -> Iterator[Row]:
    for index, (element, value) in enumerate(array_elements(text)):
        row = row_of_line(index, f"row {index + 1}", element, is_json=True)
        # Of the value, so that indenting the file again does not stop a resume.
        yield dataclasses.replace(row, checksum=checksum_of(json.dumps(value, sort_keys=True)))


def array_elements(text: IO[str]) -> Iterator[tuple[str, Any]]:
    """Each element's text and value. A syntax error hides where rows end, so it fails the file."""
    scanner = _Scanner(text)
    if not scanner.peek():
        return
    if not scanner.take("["):
        raise ValueError("the input is not a JSON array; --format jsonl reads a row on each line")
    while not scanner.take("]"):
        yield scanner.value()
        if not scanner.take(",") and scanner.peek() != "]":
            raise scanner.error("Expecting ',' or ']'")
    if scanner.peek():
        raise scanner.error("more follows its end; --format text takes each line as it is")


class _Scanner:
    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._dropped_lines = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._position += 1
        return found

    def value(self) -> tuple[str, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                offset = error.pos - self._position
                too_long = len(self._buffer) - self._position > MAX_ROW_CHARACTERS
                if too_long or not self._read_more():
                    cause = error.msg.removesuffix(" at")
                    if too_long:
                        cause += f", or a row is over {MAX_ROW_CHARACTERS} characters"
                    raise self.error(cause, offset) from None
            except RecursionError:
                raise self.error("it is nested too deeply") from None
            else:
                # The buffer may end within a number, as in "1e+".
                if len(self._buffer) - end > 2 or not self._read_more():
                    element = self._buffer[self._position : end]
                    self._position = end
                    return element, value

    def error(self, cause: str, offset: int = 0) -> ValueError:
        line = self._dropped_lines + self._buffer.count("\n", 0, self._position + offset) + 1
        return ValueError(f"line {line}: the JSON array cannot be read: {cause}")

    def _read_more(self) -> bool:
        # Doubling keeps the time for a long element linear.
        more = self._text.read(max(_CHUNK_CHARACTERS, len(self._buffer) - self._position))
        if more:
            self._dropped_lines += self._buffer.count("\n", 0, self._position)
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)
