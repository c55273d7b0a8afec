"""The bytes of a file or a pipe, with gzip undone."""

import contextlib
import gzip
import io
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

HEAD_BYTES = 2**16

_GZIP_MAGIC = b"\x1f\x8b"


class Source:
    """A regular file can be read many times, and a pipe once. `stack` closes what it opens."""

    def __init__(self, path: Path | None, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        name = sys.stdin.fileno() if path is None else path
        file = open(name, "rb", buffering=0, closefd=path is not None)  # noqa: SIM115
        self._file: IO[bytes] = stack.enter_context(file)
        self.is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        # The shell may have read some of a redirected standard input.
        self._start = file.tell() if self.is_regular else 0
        self._open_stream()

    @property
    def head(self) -> bytes:
        """The bytes that were read ahead, for finding the format."""
        return self._stream.head

    def extend_head(self) -> bool:
        """Adds what has arrived to `head`. False at the end of the input, or of the head."""
        return self._stream.extend_head()

    def read(self) -> IO[bytes]:
        """The input from its start."""
        if self.is_regular:
            self._file.seek(self._start)
            self._open_stream()
        return io.BufferedReader(self._stream)

    def make_regular(self) -> None:
        """Reads a pipe to its end, so that it can be read many times."""
        if not self.is_regular:
            self._copy_to_temporary_file()

    def seekable_file(self) -> IO[bytes]:
        """A regular file that holds just the uncompressed input."""
        if not self.is_regular or self._is_gzip or self._start:
            self._copy_to_temporary_file()
        return self._file

    def _copy_to_temporary_file(self) -> None:
        # It has no name, so a kill leaves nothing behind.
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.read(), copy)
        copy.seek(0)
        self._file = copy
        self._start = 0
        self.is_regular = True
        self._open_stream()

    def _open_stream(self) -> None:
        self._stream = _Lookahead(self._file.read)
        while len(self.head) < len(_GZIP_MAGIC) and self.extend_head():
            pass
        self._is_gzip = self.head.startswith(_GZIP_MAGIC)
        if self._is_gzip:
            self._stream = _Lookahead(gzip.GzipFile(fileobj=self._stream, mode="rb").read1)
        while self.is_regular and self.extend_head():
            pass


class _Lookahead(io.RawIOBase):
    """A stream whose start can be looked at before it is read. It never waits to fill a buffer."""

    def __init__(self, read_some: Callable[[int], bytes]) -> None:
        self._read_some = read_some
        self.head = b""
        self._position = 0

    def readable(self) -> bool:
        return True

    def extend_head(self) -> bool:
        more = self._next_bytes(HEAD_BYTES - len(self.head)) if len(self.head) < HEAD_BYTES else b""
        self.head += more
        return bool(more)

    def readinto(self, buffer: Any) -> int:
        size = len(buffer)
        data = self.head[self._position : self._position + size] or self._next_bytes(size)
        self._position += len(data)
        buffer[: len(data)] = data
        return len(data)

    def _next_bytes(self, size: int) -> bytes:
        try:
            return self._read_some(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"the gzip input is damaged or cut short: {error}") from None
