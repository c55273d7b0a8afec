"""Finding the header of a CSV or TSV file, and its separator."""

import csv
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from stepgraph.cli import database
from stepgraph.cli.inputs import columns
from stepgraph.cli.inputs.decoding import BYTE_ORDER_MARK, UNDECODED
from stepgraph.cli.inputs.formats import HEAD_LINES
from stepgraph.cli.inputs.row import MAX_ROW_CHARACTERS
from stepgraph.cli.progress import say

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

NO_SEPARATOR = "\udcfe"
"""For a table of one column, whose commas are text. No decoded file holds it."""

_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 2**16


@dataclass(frozen=True)
class Header:
    names: list[str]
    """Stripped, and "" for a column without a name."""
    separator: str
    last_line: int


def physical_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(f"the input has a line of more than {MAX_ROW_CHARACTERS} characters")
        yield line.removeprefix(BYTE_ORDER_MARK)


def find_header(text: IO[str], prompt_columns: Collection[str]) -> Header | None:
    """The first row that names a prompt column. None if the file is blank."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, starts = _head(text)
    if not starts:
        return None
    with database.connect() as connection:
        rows: list[Header] = []
        for start in starts:
            if rows and start < rows[-1].last_line:
                continue
            rows.append(_row_at(connection, lines, start, prompt_columns))
            if columns.has_prompt_column(rows[-1].names, prompt_columns):
                break
        else:
            likeliest = max(rows[:5], key=_filled_cells)
            _check_decoded(likeliest)
            raise columns.no_prompt_column_error(likeliest.names, prompt_columns)
        *titles, header = rows
        below = [start for start in starts if start >= header.last_line]
        if _filled_cells(header) == 1 and below:
            _check_is_no_title(
                header, _row_at(connection, lines, below[0], prompt_columns), prompt_columns
            )
    _check_decoded(header)
    columns.check_unique(header.names)
    _skip_titles(titles, header)
    return header


def _head(text: IO[str]) -> tuple[list[str], list[int]]:
    """The first lines, and the positions of those at which the header may start."""
    lines: list[str] = []
    starts: list[int] = []
    for line in physical_lines(text):
        if len(starts) < HEAD_LINES and line.strip(' \r\n\t,;|"'):
            starts.append(len(lines))
        lines.append(line)
        if starts and len(lines) > starts[0] + _SAMPLE_LINES:
            break
    return lines, starts


def _row_at(
    connection: "DuckDBPyConnection", lines: list[str], start: int, prompt_columns: Collection[str]
) -> Header:
    """The row at `start`, split so that it names a prompt column if it can."""
    whole = _split(lines, start, NO_SEPARATOR)
    if prompt_columns and columns.has_prompt_column(whole.names, prompt_columns):
        return whole
    # Ragged rows, or commas in the prompts, can mislead the sniffer. So it also gets the one line.
    rows = []
    for sample in (lines[start:], lines[start : start + 1]):
        rows.append(_split(lines, start, _sniff_separator(connection, "".join(sample))))
        if len(rows[-1].names) > 1 and columns.has_prompt_column(rows[-1].names, prompt_columns):
            return rows[-1]
    return max(whole, *rows, key=lambda row: len(row.names))


def _split(lines: list[str], start: int, separator: str) -> Header:
    reader = csv.reader(lines[start:], delimiter=separator, strict=True)
    try:
        names = next(reader)
    except csv.Error:  # a title may hold any quotes
        return Header([lines[start].strip()], separator, start + 1)
    return Header([name.strip() for name in names], separator, start + reader.line_num)


def _sniff_separator(connection: "DuckDBPyConnection", sample: str) -> str:
    import duckdb

    with tempfile.TemporaryFile() as file:
        text = sample[:_SAMPLE_CHARACTERS].replace("\r\n", "\n").replace("\r", "\n")
        file.write(text.encode(errors="replace"))
        file.seek(0)
        query = f"""SELECT Delimiter FROM sniff_csv('{database.path_of(file)}', skip = 0,
            quote = '"', escape = '"', comment = '', all_varchar = true, ignore_errors = true)"""
        try:
            return connection.execute(query).fetchall()[0][0]
        except duckdb.InvalidInputException:  # no separator fits
            return NO_SEPARATOR


def _filled_cells(row: Header) -> int:
    return sum(map(bool, row.names))


def _check_decoded(row: Header) -> None:
    if UNDECODED in "".join(row.names):
        raise ValueError(f"line {row.last_line}: the header cannot be decoded; pass --encoding")


def _check_is_no_title(header: Header, below: Header, prompt_columns: Collection[str]) -> None:
    is_wider = _filled_cells(below) > 1
    if prompt_columns and is_wider and columns.has_prompt_column(below.names, prompt_columns):
        raise ValueError(
            f"either line {header.last_line} or line {below.last_line} could be the header; delete"
            " the first if it is a title, or put the second in quotes if it is a prompt"
        )


def _skip_titles(titles: list[Header], header: Header) -> None:
    for title in titles:
        if title.separator == header.separator and _filled_cells(title) >= len(header.names) > 1:
            raise ValueError(
                f"line {header.last_line} names the prompt's column, but line {title.last_line}"
                " above it is as wide, so it may be the header or a row; delete it if it is a"
                " title, or name one of its columns with --column or --template"
            )
    if titles:
        say(f"line {header.last_line} is the header; the lines above it are skipped")
