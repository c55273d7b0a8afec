"""The rows of a CSV or TSV file.

The csv module splits them. Unlike DuckDB's reader it returns a ragged row in its place, with its
line number, so that the row can fail alone.
"""

import csv
import functools
import itertools
from collections.abc import Iterator
from typing import IO, Any

from stepgraph.cli.inputs.columns import checksum_of_cells
from stepgraph.cli.inputs.decoding import UNDECODED
from stepgraph.cli.inputs.header import NO_SEPARATOR, Header, physical_lines
from stepgraph.cli.inputs.row import Row

_QUOTING = 'a cell with quotes goes in quotes, with its own doubled: "say ""hi"""'


def read_delimited(text: IO[str], header: Header) -> Iterator[Row]:
    for index, (number, cells, problem) in enumerate(split_records(text, header)):
        values = _by_name(cells, header.names)
        parse = functools.partial(_fields, values, problem or _problem(cells, header))
        yield Row(index, f"line {number}", checksum_of_cells(values), True, parse)


def split_records(text: IO[str], header: Header) -> Iterator[tuple[int, list[str], str | None]]:
    """For each row that is not empty: its first line, its cells, and any fault in its quotes."""
    record: list[str] = []

    def lines() -> Iterator[str]:
        for line in itertools.islice(physical_lines(text), header.last_line, None):
            record.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=header.separator, strict=True)
    while True:
        number = header.last_line + reader.line_num + 1
        record.clear()
        problem = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(record) > 1:
                raise ValueError(
                    f"line {number}: a quote opens a cell and is not closed properly by line"
                    f" {number + len(record) - 1}, so the rows cannot be told apart; {_QUOTING}"
                ) from None
            cells = record[0].rstrip("\r\n").split(header.separator)
            # Programs write TSV, and people a list of prompts, with no regard to quotes.
            is_paired = all(cell.count('"') % 2 == 0 for cell in cells)
            if not is_paired or header.separator not in ("\t", NO_SEPARATOR):
                problem = f"it has a stray quote; {_QUOTING}"
        if len(record) > 1 and _are_whole_tsv_rows(record, header):
            raise ValueError(
                f"lines {number} to {number + len(record) - 1} could be one row with a quoted cell,"
                f" or a row each with stray quotes; save the file as CSV, where {_QUOTING}"
            )
        if any(map(str.strip, cells)):
            yield number, cells, problem


def _are_whole_tsv_rows(lines: list[str], header: Header) -> bool:
    """Commas prove nothing, but a cell hardly ever has just a row's tabs on each of its lines."""
    tabs = len(header.names) - 1
    return header.separator == "\t" and all(x.count("\t") == tabs for x in lines if x.strip())


def _by_name(cells: list[str], names: list[str]) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for number, (name, cell) in enumerate(itertools.zip_longest(names, cells), 1):
        if name:
            values[name] = cell or None
        elif cell:  # such as the index that pandas writes
            name = f"column_{number}"
            while name in map(str.lower, names):
                name += "_"
            values[name] = cell
    return values


def _problem(cells: list[str], header: Header) -> str | None:
    if len(cells) != len(header.names):
        return (
            f"the header has {len(header.names)} cells, and this row has {len(cells)};"
            f" a cell with {header.separator!r} or a line break goes in quotes"
        )
    if [cell.strip() for cell in cells] == header.names:
        return "it repeats the header"
    for number, cell in enumerate(cells, 1):
        if UNDECODED in cell:
            return f"cell {number} cannot be decoded; pass --encoding"
    return None


def _fields(values: dict[str, Any], problem: str | None) -> dict[str, Any]:
    if problem:
        raise ValueError(problem)
    return dict(values)
