"""A folder of cache entries. It imports no torch, so the command line is quick.

An entry is one zip file: renaming it into place is atomic, and its checksums reveal damage.
The first half of its key is a digest of its factors, which are known before it is made. The
second half tells apart the entries that have the same factors.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger("stepgraph")

FORMAT_VERSION = 3
PARTIAL = ".stepgraph-partial-"
"""How the name of a file starts while it is being written."""

_MANIFEST = "manifest.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.zip")
_ENTRY_START = re.compile(rb'PK\x03\x04.{26}manifest\.json{\n "version": \d+,\n "factors"', re.S)


@dataclasses.dataclass(frozen=True)
class EntryInfo:
    """What `stepgraph cache` shows of an entry."""

    key: str
    factors: dict[str, Any]
    summary: dict[str, Any]
    size: int  # in bytes
    created: float  # a Unix time
    last_used: float


def factors_digest(factors: Mapping[str, Any]) -> str:
    return checksum(json.dumps([FORMAT_VERSION, factors], sort_keys=True).encode())


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file atomically: it appears at `path` only once it is complete."""
    descriptor, partial = tempfile.mkstemp(prefix=PARTIAL, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def mark_used(path: Path) -> None:
    """The time of modification is that of the last use. Any reader would move the access time."""
    with contextlib.suppress(OSError):  # the cache may be read-only, as in a container image
        os.utime(path)


class Entries:
    """Owns the entries in a folder, but no other file in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.zip"

    def candidates(self, factors: Mapping[str, Any]) -> list[str]:
        """The keys of the entries with these factors, most recently used first."""
        last_used = {}
        for path in self.folder.glob(f"{factors_digest(factors)}*.zip"):
            with contextlib.suppress(OSError):  # another process may be clearing the cache
                last_used[path.stem] = path.stat().st_mtime
        return sorted(last_used, key=lambda key: -last_used[key])

    def read_file(self, key: str, name: str) -> bytes:
        """One file of an entry. Raises if it is damaged, and `KeyError` if it has no such file."""
        with zipfile.ZipFile(self.path(key)) as archive:
            return archive.read(name)

    def use(self, key: str) -> tuple[dict[str, Any], dict[str, bytes]]:
        """An entry's summary and files. Raises if it is damaged."""
        with zipfile.ZipFile(self.path(key)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(files.pop(_MANIFEST))
        if not key.startswith(factors_digest(manifest["factors"])):
            raise ValueError("it belongs to another key")
        mark_used(self.path(key))
        return manifest["summary"], files

    def write(
        self,
        factors: Mapping[str, Any],
        digest: str,
        summary: Mapping[str, Any],
        files: Mapping[str, bytes],
    ) -> bool:
        """Store an entry whose key ends in `digest`. If that fails, warn and return False."""
        manifest = {"version": FORMAT_VERSION, "factors": factors, "summary": summary}
        path = self.path(factors_digest(factors) + digest)
        try:
            with publishing(path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
                for name, data in files.items():
                    archive.writestr(name, data)
        except OSError as error:
            logger.warning("cannot write to the compile cache, so it stays cold: %s", error)
            return False
        return True

    def paths(self) -> list[Path]:
        """Those of all entries, damaged ones too."""
        return [path for path in self.folder.glob("*.zip") if _is_entry(path)]

    def infos(self) -> list[EntryInfo]:
        """The readable entries, most recently used first."""
        found = []
        for path in self.paths():
            with contextlib.suppress(
                OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile
            ):
                found.append(_read_info(path))
        return sorted(found, key=lambda entry: -entry.last_used)

    def why_missing(self, factors: Mapping[str, Any]) -> str:
        """Explain a cache miss by the factors in which the most similar entry differs."""
        changes = []
        for entry in self.infos():
            names = {**entry.factors, **factors}
            changes.append([name for name in names if entry.factors.get(name) != factors.get(name)])
        if not changes:
            return "the cache is empty"
        fewest = min(changes, key=len)
        return f"the nearest entry differs in {', '.join(fewest) or 'its format'}"


def _read_info(path: Path) -> EntryInfo:
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        created = time.mktime((*archive.getinfo(_MANIFEST).date_time, 0, 0, -1))
    status = path.stat()
    return EntryInfo(
        path.stem,
        manifest["factors"],
        manifest["summary"],
        status.st_size,
        created,
        last_used=status.st_mtime,
    )


def _is_entry(path: Path) -> bool:
    """Looks only at the name and the first bytes, so that a truncated entry is recognized too."""
    if not _ENTRY_NAME.fullmatch(path.name) or path.is_symlink():
        return False
    try:
        with path.open("rb") as file:
            return _ENTRY_START.match(file.read(100)) is not None
    except OSError:
        return False
