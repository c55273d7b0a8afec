"""The compile cache's folder and entries. It imports no torch, so the command line is quick.

An entry is one zip file: renaming it into place is atomic, and its checksums reveal damage.
The first half of its key is a digest of its factors (see factors.py). The second half is a digest
of what its trace read (see dependencies.py).
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import stat
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger("stepgraph")

FORMAT_VERSION = 2
READS = "reads.txt"
"""The file in an entry that names what its trace read."""
_MANIFEST = "manifest.json"

_PARTIAL = ".stepgraph-partial-"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.zip")
_ENTRY_START = re.compile(rb'PK\x03\x04.{26}manifest\.json{\n "version": \d+,\n "factors"', re.S)
_KERNEL_NAME = re.compile(r"[0-9a-f]{16}\..+")
_TRITON_KEY = re.compile(r"[A-Z2-7]{52}")


@dataclasses.dataclass(frozen=True)
class EntryInfo:
    """What `stepgraph cache` shows of an entry."""

    key: str
    factors: dict[str, Any]
    summary: dict[str, Any]
    size: int  # in bytes
    modified: float  # a Unix time


def factors_digest(factors: Mapping[str, Any]) -> str:
    return checksum(json.dumps([FORMAT_VERSION, factors], sort_keys=True).encode())


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file atomically: it appears at `path` only once it is complete."""
    descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def default_folder() -> Path:
    if chosen := os.environ.get("STEPGRAPH_CACHE_DIR"):
        return Path(chosen)
    cache_home = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or cache_home, "stepgraph")


class CompileCache:
    """Owns the entries and kernels in a folder, but not the folder, which may be the user's."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()
        self._programs = self.folder / "programs"
        self.kernels = self.folder / "kernels"

    def open(self) -> bool:
        """Create the folders, private to this user. False if others could put code in them."""
        for folder in (self.folder, self._programs, self.kernels):
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                status = folder.stat()
            except OSError:
                continue  # reported if and when there is something to write
            others_can_write = status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022
            if others_can_write and folder != self.folder:
                logger.warning("not using the compile cache: other users can write to %s", folder)
                return False
        return True

    def candidates(self, factors: Mapping[str, Any]) -> list[str]:
        """The keys of the entries with these factors, newest first."""
        modified = {}
        for path in self._programs.glob(f"{factors_digest(factors)}*.zip"):
            with contextlib.suppress(OSError):  # another process may be clearing the cache
                modified[path.stem] = path.stat().st_mtime
        return sorted(modified, key=lambda key: -modified[key])

    def read_file(self, key: str, name: str) -> bytes:
        """One file of an entry. Raises if it is damaged."""
        with zipfile.ZipFile(self.path(key)) as archive:
            return archive.read(name)

    def read(self, key: str) -> tuple[dict[str, Any], dict[str, bytes]]:
        """An entry's summary and files. Raises if it is damaged."""
        with zipfile.ZipFile(self.path(key)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(files.pop(_MANIFEST))
        if not key.startswith(factors_digest(manifest["factors"])):
            raise ValueError("it belongs to another key")
        return manifest["summary"], files

    def write(
        self,
        factors: Mapping[str, Any],
        reads_digest: str,
        summary: Mapping[str, Any],
        files: Mapping[str, bytes],
    ) -> bool:
        """Store an entry. If that fails, log a warning and return False."""
        manifest = {"version": FORMAT_VERSION, "factors": factors, "summary": summary}
        path = self.path(factors_digest(factors) + reads_digest)
        try:
            with publishing(path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
                for name, data in files.items():
                    archive.writestr(name, data)
        except OSError as error:
            logger.warning("cannot write to the compile cache, so it stays cold: %s", error)
            return False
        return True

    def path(self, key: str) -> Path:
        return self._programs / f"{key}.zip"

    def entries(self) -> list[EntryInfo]:
        """The readable entries, newest first."""
        found = []
        for path in filter(_is_entry, self._programs.glob("*.zip")):
            try:
                with zipfile.ZipFile(path) as archive:
                    manifest = json.loads(archive.read(_MANIFEST))
                status = path.stat()
                factors = manifest["factors"]
                summary = manifest["summary"]
            except (OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile):
                continue
            found.append(EntryInfo(path.stem, factors, summary, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.modified)

    def why_missing(self, factors: Mapping[str, Any]) -> str:
        """Explain a cache miss by the factors in which the most similar entry differs."""
        changes = []
        for entry in self.entries():
            names = {**entry.factors, **factors}
            changes.append([name for name in names if entry.factors.get(name) != factors.get(name)])
        if not changes:
            return "the cache is empty"
        fewest = min(changes, key=len)
        return f"the nearest entry differs in {', '.join(fewest)}"

    def clear(self) -> int:
        """Remove the files that we wrote, and no others. Returns the number of entries."""
        entries = [path for path in self._programs.glob("*.zip") if _is_entry(path)]
        kernels = [path for path in self.kernels.glob("*/*") if _is_kernel(path)]
        partial = [*self._programs.glob(f"{_PARTIAL}*"), *self.kernels.glob(f"*/{_PARTIAL}*")]
        for path in (*entries, *kernels, *partial):
            path.unlink(missing_ok=True)
            if path.parent != self._programs:
                _remove_if_empty(path.parent)
        for folder in (self._programs, self.kernels):
            # A folder with other permissions than `open` gives was made by the user.
            if folder.is_dir() and stat.S_IMODE(folder.stat().st_mode) == 0o700:
                _remove_if_empty(folder)
        return len(entries)


def _is_entry(path: Path) -> bool:
    """Looks only at the name and the first bytes, so that a truncated entry is recognized too."""
    if not _ENTRY_NAME.fullmatch(path.name) or path.is_symlink():
        return False
    try:
        with path.open("rb") as file:
            return _ENTRY_START.match(file.read(100)) is not None
    except OSError:
        return False


def _is_kernel(path: Path) -> bool:
    """Whether `CheckedKernelCache` wrote this file.

    Its name starts with its checksum. A damaged file is recognized by its folder's name.
    """
    if not _KERNEL_NAME.fullmatch(path.name) or path.is_symlink() or not path.is_file():
        return False
    if _TRITON_KEY.fullmatch(path.parent.name):
        return True
    return path.name.startswith(checksum(path.read_bytes()))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
