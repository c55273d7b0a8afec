"""Opening a batch job's input, in any format."""

import contextlib
import io
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stepgraph.cli.inputs import formats
from stepgraph.cli.inputs.decoding import check_encoding, decode
from stepgraph.cli.inputs.delimited import read_delimited, split_records
from stepgraph.cli.inputs.header import find_header
from stepgraph.cli.inputs.json_array import array_elements, read_json_array
from stepgraph.cli.inputs.lines import numbered_lines, read_lines, row_of_line
from stepgraph.cli.inputs.parquet import open_parquet
from stepgraph.cli.inputs.row import Row
from stepgraph.cli.inputs.source import Source

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")


@dataclass
class InputFile:
    format: str
    rows: Iterator[Row]
    total: int | None
    """The number of rows, bad ones included. None for a pipe of text or JSON Lines."""


def input_of_arguments(prompts: Iterable[str]) -> InputFile:
    rows = [row_of_line(i, f"line {i + 1}", text, is_json=False) for i, text in enumerate(prompts)]
    return InputFile("text", iter(rows), len(rows))


@contextlib.contextmanager
def open_input(
    path: Path | None, format: str | None, encoding: str | None, prompt_columns: Collection[str]
) -> Iterator[InputFile]:
    """Opens `path`, or standard input for None. Raises ValueError if its rows cannot be told apart.

    A table's header must have one of `prompt_columns`, which are in lower case.
    """
    if format not in (None, *FORMATS):
        raise ValueError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    if encoding:
        check_encoding(encoding)
    with contextlib.ExitStack() as stack:
        source = Source(path, stack)
        while len(source.head) < len(formats.PARQUET_START) and b"\n" not in source.head:
            if not source.extend_head():
                break
        named = formats.format_of_name(path)
        has_magic = source.head.startswith(formats.PARQUET_START)
        if (format or ("parquet" if has_magic else named)) == "parquet":
            rows, total = stack.enter_context(open_parquet(source.seekable_file(), prompt_columns))
            yield InputFile("parquet", rows, total)
            return
        lines = _first_lines(source, encoding or json.detect_encoding(source.head))
        if not encoding:
            _check_is_text(lines)
            encoding = json.detect_encoding(source.head)
        format = format or formats.detect_format(named, lines, prompt_columns)
        if format == "jsonl":
            formats.check_json_lines(lines)
        yield _open_text(source, format, encoding, prompt_columns)


def _open_text(
    source: Source, format: str, encoding: str, prompt_columns: Collection[str]
) -> InputFile:
    if format in ("text", "jsonl"):
        is_regular = source.is_regular
        total = _count(numbered_lines(decode(source.read(), encoding))) if is_regular else None
        rows = read_lines(decode(source.read(), encoding), is_json=format == "jsonl")
        return InputFile(format, rows, total)
    # The counting pass also finds broken quotes and brackets before any row runs.
    source.make_regular()
    if format == "json":
        total = _count(array_elements(decode(source.read(), encoding)))
        return InputFile(format, read_json_array(decode(source.read(), encoding)), total)
    header = find_header(decode(source.read(), encoding, newline=""), prompt_columns)
    if header is None:
        return InputFile(format, iter(()), 0)
    total = _count(split_records(decode(source.read(), encoding, newline=""), header))
    rows = read_delimited(decode(source.read(), encoding, newline=""), header)
    return InputFile(format, rows, total)


def _first_lines(source: Source, encoding: str) -> list[str]:
    """The first lines that are not blank. On a pipe it waits for one of them only."""
    while True:
        text = decode(io.BytesIO(source.head), encoding).read()
        if "\n" in text.lstrip() or not source.extend_head():
            lines = itertools.islice(numbered_lines(io.StringIO(text)), formats.HEAD_LINES)
            return [line for _, line in lines]


def _check_is_text(lines: list[str]) -> None:
    """One zero byte within a line is left to its row."""
    has_zeros = any(line.count("\0") > 1 or line.strip("\0") != line for line in lines[:2])
    if has_zeros and not lines[0].startswith("{"):
        raise ValueError(
            "the input has zero bytes, so it is not text, or it needs --encoding; save a"
            " spreadsheet as CSV, and unpack any archive but gzip"
        )


def _count(items: Iterable[object]) -> int:
    return sum(1 for _ in items)
