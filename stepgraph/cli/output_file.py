"""Opening and replacing a job's output, so that neither a kill nor a second job loses results."""

import contextlib
import fcntl
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def open_output(path: Path | None, resume: bool) -> Iterator[BinaryIO]:
    """Locked against other jobs. Unless it is to be resumed, it must be empty."""
    if path is None:
        if resume:
            raise ValueError("--resume and --retry-failed need --output")
        yield sys.stdout.buffer
        return
    if resume and path.exists() and not path.is_file():
        raise ValueError(f"--resume needs a file to read, and {path} is not one")
    with path.open("a+b" if resume else "ab") as file:
        if path.is_file():  # and not a pipe or a device
            if not _lock(file, path):
                raise ValueError(f"another job is writing to {path}")
            if file.seek(0, os.SEEK_END) and not resume:
                raise ValueError(f"{path} is not empty; pass --resume, or remove it")
        yield file


def _lock(file: BinaryIO, path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    # The job that held the lock may have replaced the file since it was opened.
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place and permissions of `path` only once it is whole."""
    path = path.resolve()  # a link stays a link
    partial = path.with_name(f".stepgraph-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
