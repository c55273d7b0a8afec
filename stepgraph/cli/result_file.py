"""The JSON Lines that a batch job writes, and reads again to resume."""

import array
import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

from stepgraph.cli.job_settings import JobSettings
from stepgraph.cli.prompt_file import Line, checksum_of
from stepgraph.config import checks

if TYPE_CHECKING:
    from stepgraph.outputs import Logprob, Logprobs, RequestOutput

FORMAT_VERSION = 2
_ABSENT = -1
_MAX_PROMPTS = 10**8


class ResultFile:
    """Owns one job's output, and the record of which prompts it has results for."""

    def __init__(self, file: BinaryIO, settings: JobSettings) -> None:
        self._file = file
        self._settings = settings
        self._job_checksums = {1: settings.version_1_checksum, FORMAT_VERSION: settings.checksum}
        """By format version."""
        self._prompt_checksums = array.array("q")
        """By prompt index, or `_ABSENT` without a result. Eight bytes each, for huge jobs."""
        self.failures = 0

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no result yet. The file changes only once every check has passed."""
        self._file.seek(0)
        last = b""
        is_truncated = False
        for number, last in enumerate(self._file, 1):
            is_truncated = self._is_truncated(last)
            if last.strip() and not is_truncated:
                self._read_result(last, number)
        gaps = self._check_input(lines)
        if is_truncated:
            self._file.truncate(self._file.tell() - len(last))
        elif last and not last.endswith(b"\n"):
            self._file.write(b"\n")
        self._file.seek(0, os.SEEK_END)
        return itertools.chain(gaps, lines)

    def write(self, line: Line, fields: dict[str, Any]) -> None:
        record = {
            "version": FORMAT_VERSION,
            "job": self._job_checksums[FORMAT_VERSION],
            "index": line.index,
            "checksum": line.checksum,
            **fields,
            "settings": self._settings.values,
        }
        self.failures += "error" in fields
        text = json.dumps(record, ensure_ascii=False) + "\n"
        self._file.write(text.encode(errors="backslashreplace"))
        self._file.flush()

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
        self.failures += "error" in record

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

    def _check_input(self, lines: Iterator[Line]) -> list[Line]:
        """Read `lines` up to the last one that has a result, and return those that have none."""
        gaps = []
        for index, checksum in enumerate(self._prompt_checksums):
            line = next(lines, None)
            if line is None:
                raise ValueError(
                    f"cannot resume: the input is shorter than before. It has {index} prompts, and "
                    f"{self._file.name} has a result for prompt number "
                    f"{len(self._prompt_checksums)}"
                )
            if checksum == _ABSENT:
                gaps.append(line)
            elif checksum != line.checksum:
                raise ValueError(
                    f"line {line.number} is not the prompt that {self._file.name} has a result "
                    "for; --resume needs the same input"
                )
        return gaps


@contextlib.contextmanager
def open_output(path: Path | None, resume: bool) -> Iterator[BinaryIO]:
    """Locked against other jobs. Unless it is to be resumed, it must be empty."""
    if path is None:
        if resume:
            raise ValueError("--resume needs --output")
        yield sys.stdout.buffer
        return
    if resume and path.exists() and not path.is_file():
        raise ValueError(f"--resume needs a file to read, and {path} is not one")
    with path.open("a+b" if resume else "ab") as file:
        if path.is_file():  # and not a pipe or a device
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another job is writing to {path}") from None
            if file.seek(0, os.SEEK_END) and not resume:
                raise ValueError(f"{path} is not empty; pass --resume, or remove it")
        yield file


def _parsed(line: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def describe(output: "RequestOutput") -> dict[str, Any]:
    """The fields of a result that come from the engine's output."""
    completions = []
    for completion in output.outputs:
        entry: dict[str, Any] = {
            "text": completion.text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        if completion.logprobs is not None:
            entry["logprobs"] = _describe_logprobs(completion.logprobs)
        completions.append(entry)

    fields: dict[str, Any] = {"prompt": output.prompt, "outputs": completions}
    failed = [completion for completion in output.outputs if completion.finish_reason == "error"]
    if failed:
        fields["error"] = failed[0].stop_reason
    if output.prompt_logprobs is not None:
        fields["prompt_logprobs"] = _describe_logprobs(output.prompt_logprobs)
    return fields


def _describe_logprobs(logprobs: "Logprobs") -> list[Any]:
    positions: list[Any] = []
    for position in logprobs:
        if position is None:  # a prompt's first token
            positions.append(None)
        else:
            positions.append([_describe_logprob(*item) for item in position.items()])
    return positions


def _describe_logprob(token_id: int, value: "Logprob") -> dict[str, Any]:
    entry: dict[str, Any] = {"token_id": token_id, **dataclasses.asdict(value)}
    is_possible = value.logprob > float("-inf")
    if not is_possible:  # JSON has no infinity or NaN
        entry["logprob"] = None
    return entry
