"""`stepgraph export`: a job's JSON Lines results as a Parquet file."""

import argparse
import array
import json
import os
import tempfile
from pathlib import Path
from typing import IO, Any

from stepgraph.cli import database
from stepgraph.cli.export_schema import SCHEMA, encode_row
from stepgraph.cli.json_lines import encode_json, lines_by_index
from stepgraph.cli.output_file import replacing
from stepgraph.cli.progress import counted, say, with_progress
from stepgraph.cli.result_file import FORMAT_VERSION
from stepgraph.config import checks

EXPORT_VERSION = 1
_VERSION_KEY = "stepgraph.export_version"
_SETTINGS_KEY = "stepgraph.settings"
_RESULT_START = b'{"version": '
_ROW_GROUP_BYTES = 2**23
"""A row group is in memory while it is written."""
_SQL_TYPES = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR"}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("export", help="turn a batch job's results into Parquet")
    parser.add_argument("results", type=Path, metavar="RESULTS.jsonl", help="what a job wrote")
    parser.add_argument(
        "target", type=Path, metavar="OUT.parquet", help="a new file, or an earlier export"
    )
    parser.set_defaults(run=_export)


def _export(args: argparse.Namespace) -> None:
    count = export_parquet(args.results, args.target)
    say(f"wrote {counted(count, 'row')} to {args.target}")


def export_parquet(results: Path, target: Path) -> int:
    """Replace `target` atomically with the results in input order. Returns the number of rows."""
    check_target(target)
    resolved = target.resolve()  # a link stays a link
    # Beside the target, because /tmp may be memory. They have no names, so a kill leaves nothing.
    with tempfile.TemporaryFile(dir=resolved.parent) as ordered:
        with tempfile.TemporaryFile(dir=resolved.parent) as unordered:
            indices, offsets, settings = _convert(results, unordered)
            count = longest = 0
            # DuckDB's ORDER BY would hold the rows in memory.
            for row in lines_by_index(unordered, indices, offsets):
                count += 1
                longest = max(longest, ordered.write(row))
        if not count and target.exists():
            raise ValueError(f"{results} has no results, so {target} is not replaced")
        with replacing(target) as file:
            _write_parquet(ordered, count, longest, settings, file, target)
            check_target(target)  # a long export leaves time for another file to appear
    return count


def check_target(target: Path) -> None:
    """Raise unless `target` can be written, and is new or an earlier export."""
    folder = target.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"cannot write {target}: there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write {target}: the folder {folder} is read-only")
    if not target.exists():
        return
    version = _export_version(target) if target.is_file() else None
    if version is None:
        raise ValueError(
            f"{target} exists and is not an earlier export; remove it, or name another"
        )
    if version not in map(str, range(1, EXPORT_VERSION + 1)):
        raise ValueError(
            f"{target} is an export in format version {version}, from a newer stepgraph; "
            "remove it, or name another"
        )


def _export_version(path: Path) -> str | None:
    import duckdb

    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = encode(?)"
    with path.open("rb") as file, database.connect() as connection:
        try:
            found = connection.execute(query, [database.path_of(file), _VERSION_KEY]).fetchone()
        except (duckdb.Error, UnicodeDecodeError):  # not Parquet; the message may quote its bytes
            return None
    return found[0].decode(errors="replace") if found else None


def _convert(results: Path, rows: IO[bytes]) -> tuple[array.array, array.array, Any]:
    """Write a row for each result. Returns their indices and offsets, and the job's settings."""
    indices = array.array("q")
    offsets = array.array("q")
    jobs: dict[int, Any] = {}  # by format version: a resumed file has a checksum for each
    settings = None
    with results.open("rb") as file:
        for number, line in enumerate(with_progress(file, "Exporting"), 1):
            try:
                result = _parse(line)
                if result is None:
                    continue
                if jobs.setdefault(result["version"], result.get("job")) != result.get("job"):
                    # Its indices would replace the first job's rows.
                    raise ValueError("it is a result of another job than the lines before it")
                row = encode_row(result)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"cannot export line {number} of {results}: {error}") from None
            settings = result.get("settings", settings)
            indices.append(result["index"])
            offsets.append(rows.tell())
            rows.write(row)
    return indices, offsets, settings


def _parse(line: bytes) -> dict[str, Any] | None:
    """None for a blank line, and for a last line that a kill cut short."""
    if not line.strip():
        return None
    try:
        result = json.loads(line.decode())
    except (json.JSONDecodeError, UnicodeDecodeError):
        if not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)]):
            return None
        raise ValueError("it is not JSON in UTF-8") from None
    if not isinstance(result, dict) or result.get("version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"it is not a result in format version 1 to {FORMAT_VERSION}")
    checks.integer("index", result.get("index"), 0, 2**63 - 1)
    return result


def _write_parquet(
    rows: IO[bytes], count: int, longest: int, settings: Any, file: IO[bytes], target: Path
) -> None:
    import duckdb

    group_rows = max(1, count * _ROW_GROUP_BYTES // max(1, rows.tell()))
    rows.seek(0)  # flushes
    columns = {name: _sql_type(kind) for name, kind in SCHEMA.items()}
    # Not every DuckDB takes parameters in COPY's options, and hex digits need no quoting.
    metadata = (
        f"{{'{_VERSION_KEY}': '{EXPORT_VERSION}', "
        f"'{_SETTINGS_KEY}': unhex('{encode_json(settings).hex()}')}}"
    )
    query = f"""
        COPY (
            FROM read_json(
                '{database.path_of(rows)}', format = 'newline_delimited', columns = {columns},
                maximum_object_size = {max(2 * longest, 2**22)}
            )
        ) TO '{database.path_of(file)}' (
            FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false,
            ROW_GROUP_SIZE {group_rows}, KV_METADATA {metadata}
        )
    """
    with database.connect() as connection:
        try:
            connection.execute(query)
        except duckdb.Error as error:
            raise OSError(f"cannot write {target}: {error}") from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # how DuckDB reports Ctrl-C
                raise KeyboardInterrupt from None
            raise


def _sql_type(kind: Any) -> str:
    if isinstance(kind, list):
        return f"{_sql_type(kind[0])}[]"
    if isinstance(kind, dict):
        fields = ", ".join(f'"{name}" {_sql_type(field)}' for name, field in kind.items())
        return f"STRUCT({fields})"
    return _SQL_TYPES[kind]
