"""The JSON Lines that a batch job writes, and reads again to resume."""

import array
import contextlib
import dataclasses
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from stepgraph import checks
from stepgraph.cli.prompt_file import Line

if TYPE_CHECKING:
    from stepgraph.outputs import Logprobs, RequestOutput

FORMAT_VERSION = 1
_START = f'{{"version": {FORMAT_VERSION}, '.encode()
_ABSENT = -1
_MOST_PROMPTS = 10**8


class ResultFile:
    def __init__(self, file: BinaryIO, job: int) -> None:
        self._file, self._job = file, job
        self._checksums = array.array("q")  # by index: eight bytes are all a prompt leaves behind
        self.failures = 0

    def read_earlier(self) -> None:
        """Learn what is done, and drop a last line that a kill cut short."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                self._file.truncate(self._file.tell() - len(line))
            elif line.strip():
                self._remember(line, number)
        self._file.seek(0, os.SEEK_END)

    def holds(self, line: Line) -> bool:
        stored = self._checksums[line.index] if line.index < len(self._checksums) else _ABSENT
        if stored not in (_ABSENT, line.checksum):
            raise ValueError(
                f"line {line.number} is not the prompt that {self._file.name} has a result for; "
                "--resume needs the same input"
            )
        return stored != _ABSENT

    def write(self, line: Line, fields: dict[str, Any]) -> None:
        record = {
            "version": FORMAT_VERSION,
            "job": self._job,
            "index": line.index,
            "checksum": line.checksum,
        } | fields
        self.failures += "error" in fields
        text = json.dumps(record, ensure_ascii=False) + "\n"
        self._file.write(text.encode(errors="backslashreplace"))
        self._file.flush()

    def _remember(self, line: bytes, number: int) -> None:
        try:
            record = json.loads(line)
            index = checks.integer("index", record["index"], 0, _MOST_PROMPTS)
            if record["version"] != FORMAT_VERSION:
                raise ValueError
            self._checksums.extend([_ABSENT] * (1 + index - len(self._checksums)))
            self._checksums[index] = record["checksum"]
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise ValueError(
                f"cannot resume: line {number} of {self._file.name} is not a result in format "
                f"version {FORMAT_VERSION}"
            ) from None
        if record.get("job") != self._job:
            raise ValueError(
                f"cannot resume: {self._file.name} was written with another model, seed, --chat or "
                "sampling options"
            )
        self.failures += "error" in record


@contextlib.contextmanager
def open_results(path: Path | None, resume: bool, job: int) -> Iterator[ResultFile]:
    """`job` is a checksum of the settings that shape every result."""
    if path is None:
        if resume:
            raise ValueError("--resume needs --output")
        yield ResultFile(sys.stdout.buffer, job)
        return
    with path.open("a+b" if resume else "ab") as file:
        results = ResultFile(file, job)
        if path.is_file():  # and not a pipe or a device
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another job is writing to {path}") from None
            if resume:
                results.read_earlier()
            elif file.tell():
                raise ValueError(f"{path} is not empty; pass --resume, or remove it")
        yield results


def describe(output: "RequestOutput") -> dict[str, Any]:
    completions = [
        {name: getattr(x, name) for name in ("text", "token_ids", "finish_reason", "stop_reason")}
        | _logprobs("logprobs", x.logprobs)
        for x in output.outputs
    ]
    fields: dict[str, Any] = {"prompt": output.prompt, "outputs": completions}
    if causes := [x.stop_reason for x in output.outputs if x.finish_reason == "error"]:
        fields["error"] = causes[0]
    return fields | _logprobs("prompt_logprobs", output.prompt_logprobs)


def _logprobs(name: str, logprobs: "Logprobs | None") -> dict[str, Any]:
    """JSON has no infinity, so an impossible token's logprob is null."""

    def entry(token: int, value: Any) -> dict[str, Any]:
        impossible = {} if value.logprob > float("-inf") else {"logprob": None}
        return {"token_id": token} | dataclasses.asdict(value) | impossible

    if logprobs is None:
        return {}
    return {name: [x and [entry(*item) for item in x.items()] for x in logprobs]}
