"""Text and JSON Lines: a row on each line that is not blank."""

import functools
import json
from collections.abc import Iterator
from typing import IO, Any

from stepgraph.cli.inputs.decoding import BYTE_ORDER_MARK, UNDECODED
from stepgraph.cli.inputs.row import MAX_ROW_CHARACTERS, Row, checksum_of


def read_lines(text: IO[str], is_json: bool) -> Iterator[Row]:
    for index, (number, line) in enumerate(numbered_lines(text)):
        yield row_of_line(index, f"line {number}", line, is_json)


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. The numbers count all lines, from 1."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        # Skip the rest of an overlong line. `_fields` refuses it.
        rest = line
        while len(rest) > MAX_ROW_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_ROW_CHARACTERS + 1)
        line = line.removesuffix("\n").removeprefix(BYTE_ORDER_MARK)  # joined files have one each
        if line.strip():
            yield number, line


def row_of_line(index: int, location: str, line: str, is_json: bool) -> Row:
    return Row(index, location, checksum_of(line), False, functools.partial(_fields, line, is_json))


def _fields(line: str, is_json: bool) -> dict[str, Any]:
    if len(line) > MAX_ROW_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_ROW_CHARACTERS} characters")
    if UNDECODED in line:
        column = line.index(UNDECODED) + 1
        raise ValueError(f"character {column} cannot be decoded; pass --encoding")
    if not is_json:
        return {"prompt": line}
    try:
        # pandas writes NaN for null.
        value = json.loads(line, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}, at character {error.colno}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict | str):
        raise ValueError("it must be one JSON object or string")
    return {"prompt": value} if isinstance(value, str) else value
