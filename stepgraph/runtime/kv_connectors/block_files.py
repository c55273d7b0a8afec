"""The files of KV blocks, which processes share. docs/training.md gives the format."""

import contextlib
import logging
import os
import re
import stat
import struct
import time
import uuid
import zlib
from pathlib import Path

logger = logging.getLogger("stepgraph")

FORMAT_VERSION = 1
_MAGIC = b"SGKV"
_HEADER = struct.Struct("<4sI32sQI")  # magic, version, key, payload bytes, payload's CRC-32
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{32}\.partial)")
_SCANS_PER_FILL = 8
"""How often the folder is scanned for other processes' files while `max_bytes` are written."""


class BlockFiles:
    """Owns a folder with one file for each block. Modification times give the LRU order."""

    def __init__(self, folder: Path, max_bytes: int, block_bytes: int) -> None:
        try:
            _make_private_folder(folder)
            self._file_mode = _file_mode(folder)
        except OSError as error:
            raise ValueError(f"shared_storage_path cannot be a folder: {error}") from error
        self._folder = folder
        self._block_bytes = block_bytes
        self._file_bytes = _HEADER.size + block_bytes
        self._max_bytes = max(max_bytes, self._file_bytes)
        self._bytes_until_scan = 0
        self._warned: set[str] = set()

    def exists(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def refresh(self, key: bytes) -> bool:
        try:
            self._touch(self._path(key))
        except OSError as error:
            return not isinstance(error, FileNotFoundError)  # it may be another user's
        return True

    def write(self, key: bytes, block: memoryview) -> None:
        """One thread at a time."""
        partial = self._folder / f"{key.hex()}.{uuid.uuid4().hex}.partial"
        try:
            self._make_room()
            with open(partial, "xb", opener=self._create) as file:
                file.writelines([self._header(key, block), block])
            self._touch(partial)
            partial.replace(self._path(key))
        except OSError as error:
            self._warn_once("cannot save KV blocks", error)
            with contextlib.suppress(OSError):
                partial.unlink()

    def read(self, key: bytes) -> bytearray | None:
        path = self._path(key)
        data = bytearray(self._block_bytes)
        try:
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
                size = file.readinto(data)
            if size == len(data) and header == self._header(key, data):
                return data
            self._warn_once("computing damaged KV blocks again", path)
            path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn_once("cannot use saved KV blocks", error)
        return None

    def _create(self, path: str, flags: int) -> int:
        return os.open(path, flags, self._file_mode)

    def _make_room(self) -> None:
        """Account for one more file. A scan evicts enough for all writes until the next scan."""
        if self._bytes_until_scan < self._file_bytes:
            headroom = max(self._max_bytes // _SCANS_PER_FILL, self._file_bytes)
            files = sorted(self._scan())
            excess = sum(size for _, size, _ in files) + headroom - self._max_bytes
            for _, size, path in files:
                if excess <= 0:
                    break
                _remove_if_ours(Path(path))
                excess -= size  # a file that is not ours does not count
            self._bytes_until_scan = headroom
        self._bytes_until_scan -= self._file_bytes

    def _scan(self) -> list[tuple[int, int, str]]:
        """(modification time, size, path) of each file that is named like a connector's."""
        files = []
        for entry in os.scandir(self._folder):
            if not _FILE_NAME.fullmatch(entry.name):
                continue
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        return files

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.kv"

    def _header(self, key: bytes, data: bytearray | memoryview) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, key, len(data), zlib.crc32(data))

    def _touch(self, path: Path) -> None:
        now = time.time_ns()  # finer than the file system's own clock
        os.utime(path, ns=(now, now))

    def _warn_once(self, problem: str, detail: object) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning("%s: %s", problem, detail)


def _make_private_folder(folder: Path) -> None:
    """Blocks reveal their prompts. A folder that exists keeps the permissions that it has."""
    if not folder.parent.exists():
        _make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def _file_mode(folder: Path) -> int:
    """Files are shared with those whom the folder is shared with, unless it is public like /tmp."""
    mode = folder.stat().st_mode
    if mode & stat.S_ISVTX and mode & stat.S_IWOTH:
        return 0o600
    return 0o600 | (mode & 0o066)


def _remove_if_ours(path: Path) -> None:
    """Other programs name files by a hash too, so the header decides."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        with path.open("rb") as file:
            start = file.read(len(_MAGIC))
        # A writer that was killed may have left an empty temporary file.
        if start == _MAGIC or (not start and path.suffix == ".partial"):
            path.unlink()
