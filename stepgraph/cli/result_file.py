"""The JSON Lines that a batch job writes, and reads again to resume."""

import array
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from stepgraph.cli.inputs.row import Row, checksum_of
from stepgraph.cli.job_settings import JobSettings
from stepgraph.cli.json_lines import encode_json
from stepgraph.cli.output_file import replacing
from stepgraph.cli.progress import Totals, with_progress
from stepgraph.config import checks

FORMAT_VERSION = 2
_ABSENT = -1
_MAX_PROMPTS = 10**8


class ResultFile:
    """Owns one job's output, and the record of which prompts it has results for."""

    def __init__(self, file: BinaryIO, settings: JobSettings, totals: Totals) -> None:
        self._file = file
        self._settings = settings
        self._job_checksums = {1: settings.version_1_checksum, FORMAT_VERSION: settings.checksum}
        """By format version."""
        self._prompt_checksums = array.array("q")
        """By prompt index, or `_ABSENT` without a result. Eight bytes each, for huge jobs."""
        self._num_lines = 0
        self._failed_lines: dict[int, int] = {}
        """By prompt index: the number of the line that has its error."""
        self._outdated_lines: set[int] = set()
        """The numbers of those lines whose prompt has a later result."""
        self._totals = totals

    def resume(self, rows: Iterator[Row], retry_failed: bool) -> Iterator[Row]:
        """The rows to run. The file changes only once every check has passed."""
        if retry_failed and self._has_only_errors_of_another_job():
            self._file.truncate(0)  # an option was at fault, and there is no result to keep
            return rows
        self._file.seek(0)
        last = b""
        is_truncated = False
        for last in with_progress(self._file, "Reading the results so far"):
            is_truncated = self._is_truncated(last)
            if is_truncated:
                break  # it has no line break, so it is the last
            self._num_lines += 1
            if last.strip():
                self._read_result(last, self._num_lines)
        gaps = self._check_input(rows, retry_failed)
        if is_truncated:
            self._file.truncate(self._file.tell() - len(last))
        elif last and not last.endswith(b"\n"):
            self._file.write(b"\n")
        self._file.seek(0, os.SEEK_END)
        return itertools.chain(gaps, rows)

    def write(self, row: Row, fields: dict[str, Any]) -> None:
        record = {
            "version": FORMAT_VERSION,
            "job": self._job_checksums[FORMAT_VERSION],
            "index": row.index,
            "checksum": row.checksum,
            **fields,
            "settings": self._settings.values,
        }
        self._file.write(encode_json(record) + b"\n")
        self._file.flush()
        self._num_lines += 1
        self._count(record)

    def drop_outdated_errors(self, path: Path) -> None:
        """Leave one line for each prompt. Nothing may be written after this.

        A retry only appends, so that a kill loses nothing. Until this call, the later line counts.
        """
        if self._outdated_lines:
            self._file.seek(0)
            numbered = enumerate(self._file, 1)
            with replacing(path) as new:
                new.writelines(x for number, x in numbered if number not in self._outdated_lines)

    def _count(self, record: dict[str, Any]) -> None:
        """Take note of the file's last line."""
        index = record["index"]
        if index in self._failed_lines:
            self._outdated_lines.add(self._failed_lines.pop(index))
            self._totals.remove_failure()
        if "error" in record:
            self._failed_lines[index] = self._num_lines
        self._totals.add(record)

    def _has_only_errors_of_another_job(self) -> bool:
        self._file.seek(0)
        return all(
            isinstance(record, dict)
            and record.keys() >= {"version", "job", "index", "checksum", "error"}
            and "outputs" not in record
            and record["job"] not in self._job_checksums.values()
            for record in map(_parsed, self._file)
        )

    def _is_truncated(self, line: bytes) -> bool:
        """Whether `line` is a partly written result of this job, as a killed process leaves."""
        if line.endswith(b"\n") or _parsed(line) is not None:
            return False
        for version, job in self._job_checksums.items():
            start = f'{{"version": {version}, "job": {job}, "index": '.encode()
            if start.startswith(line[: len(start)]):
                return True
        return False

    def _read_result(self, line: bytes, number: int) -> None:
        record = _parsed(line)
        try:
            index = checks.integer("index", record["index"], 0, _MAX_PROMPTS)
            checksum = checks.integer("checksum", record["checksum"], 0, 2**32 - 1)
            is_same_job = record["job"] == self._job_checksums[record["version"]]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"cannot resume: line {number} of {self._file.name} is not a result of this job, "
                f"in format version 1 to {FORMAT_VERSION}"
            ) from None
        if not is_same_job:
            self._refuse_other_job(record)
        if record["version"] == 1:
            self._check_version_1_format(record)
        self._prompt_checksums.extend(
            itertools.repeat(_ABSENT, 1 + index - len(self._prompt_checksums))
        )
        self._prompt_checksums[index] = checksum
        self._count(record)

    def _refuse_other_job(self, record: dict[str, Any]) -> NoReturn:
        earlier = record.get("settings")
        differences = self._settings.differences(earlier) if isinstance(earlier, dict) else []
        if differences:
            raise ValueError(f"cannot resume {self._file.name}: {'; '.join(differences)}")
        raise ValueError(
            f"cannot resume: {self._file.name} was written with another model, seed, --chat or "
            "sampling options"
        )

    def _check_version_1_format(self, record: dict[str, Any]) -> None:
        """Version 1 does not name the input's format, but a line of text is its own prompt."""
        if self._settings.chat or "outputs" not in record:
            return
        prompt = record.get("prompt")
        was_text = isinstance(prompt, str) and checksum_of(prompt) == record["checksum"]
        earlier = "text" if was_text else "jsonl"
        if earlier != self._settings.input_format:
            raise ValueError(
                f"cannot resume {self._file.name}: --format was {earlier} and "
                f"is now {self._settings.input_format}"
            )

    def _check_input(self, rows: Iterator[Row], retry_failed: bool) -> list[Row]:
        """Read `rows` up to the last one that has a result, and return those to run."""
        gaps = []
        for index, checksum in enumerate(self._prompt_checksums):
            row = next(rows, None)
            if row is None:
                raise ValueError(
                    f"cannot resume: the input is shorter than before. It has {index} prompts, and "
                    f"{self._file.name} has a result for prompt number "
                    f"{len(self._prompt_checksums)}. Rows are known by their places, so delete none"
                )
            has_failed = index in self._failed_lines
            if checksum == _ABSENT or (has_failed and retry_failed):
                gaps.append(row)
            elif checksum != row.checksum:
                advice = "only a row that failed may change"
                if has_failed:
                    advice = "it had failed, and --retry-failed runs it as it is now"
                raise ValueError(
                    f"{row.location} is not the prompt that {self._file.name} has a result for; "
                    f"{advice}"
                )
        return gaps


def first_settings(file: BinaryIO) -> dict[str, Any] | None:
    """Those of the file's first result: empty in version 1, and None without a whole result."""
    file.seek(0)
    record = _parsed(next((line for line in file if line.strip()), b""))
    if not isinstance(record, dict):
        return None
    return record["settings"] if isinstance(record.get("settings"), dict) else {}


def has_outputs(file: BinaryIO) -> bool:
    """Whether any row has a result, and not just an error."""
    file.seek(0)
    return any(isinstance(record, dict) and "outputs" in record for record in map(_parsed, file))


def _parsed(line: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
