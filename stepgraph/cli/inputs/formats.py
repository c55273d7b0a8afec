"""Which format an input has, from its name and its first lines."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from stepgraph.cli.inputs.table_detection import is_table

PARQUET_START = b"PAR1\x15"
"""The magic number could begin a prompt, but the Thrift field after it could not."""
HEAD_LINES = 20
"""How many lines, not counting blank ones, are searched for a table's header."""

_SUFFIXES = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


def format_of_name(path: Path | None) -> str | None:
    if path is None:
        return None
    return _SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def detect_format(named: str | None, lines: Sequence[str], prompt_columns: Collection[str]) -> str:
    """`named` is the format of the file's suffix, and `lines` are the first that are not blank."""
    if not lines:
        return "jsonl" if named == "json" else named or "text"
    start = _without_spaces(lines[0])
    if start == "{":
        raise _one_document_error()
    if _is_json_array(named, lines):
        return "json"
    if named in ("json", "jsonl"):
        return "jsonl"
    # A prompt in a .txt file, or a table's title, may begin with a JSON object.
    if start.startswith(('{"', "{}")) and (named is None or any(map(_is_json_object, lines))):
        return "jsonl"
    if named in ("csv", "tsv"):
        return named
    return "csv" if is_table(lines, prompt_columns) else "text"


def check_json_lines(lines: Sequence[str]) -> None:
    if lines and _without_spaces(lines[0]) in ("[", "{", "[{"):
        raise _one_document_error()


def _one_document_error() -> ValueError:
    return ValueError(
        "the input is one JSON document; JSON Lines has a prompt on each line"
        " (--format json reads an array of rows, and --format text takes each line as it is)"
    )


def _without_spaces(line: str) -> str:
    return "".join(line[:256].split())


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_json_array(named: str | None, lines: Sequence[str]) -> bool:
    start = _without_spaces(lines[0])
    if start in ("[", "[{"):
        return True
    # In known JSON Lines an array on one line is a bad line like any other, and the rest run.
    openings = {"json": ("[",), "jsonl": (), None: ('[{"', '["')}.get(named, ('[{"',))
    if not start.startswith(openings):
        return False
    line = lines[0].strip()
    try:
        end = json.JSONDecoder().raw_decode(line)[1]
    except (ValueError, RecursionError):
        # Either it goes on past this line, or this is text such as `["a" or "b"] means`.
        return named == "json" or line.endswith((",", "}", '"', "]")) or len(line) > 2**13
    return end == len(line) and (named is None or len(lines) == 1)
