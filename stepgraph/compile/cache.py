"""The compile cache's folder: compiled models, Triton's kernels and tokenizers."""

import contextlib
import logging
import os
import re
import stat
import sys
import time
from pathlib import Path
from typing import NamedTuple

from stepgraph.compile.entries import PARTIAL, Entries, checksum

logger = logging.getLogger("stepgraph")

READS = "reads.json"
"""The file in a program's entry with the names and values of what its trace read."""
OPTIONS = "options.json"
"""The file with Inductor's options. It has none if no piece needed Inductor."""
REPORT = "report.json"
"""The file from which a dump is written. See dumps/report.py."""

_KERNEL_NAME = re.compile(r"[0-9a-f]{16}\..+")
_TRITON_KEY = re.compile(r"[A-Z2-7]{52}")


class CachedItem(NamedTuple):
    """What is removed as one: an entry's file, or the files of a Triton kernel."""

    last_used: float  # a Unix time
    size: int  # in bytes
    files: list[Path]


def default_folder() -> Path:
    if chosen := os.environ.get("STEPGRAPH_CACHE_DIR"):
        return Path(chosen)
    cache_home = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or cache_home, "stepgraph")


class CompileCache:
    """Owns the entries and kernels in a folder, but not the folder, which may be the user's."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()
        self.programs = Entries(self.folder / "programs")
        """A key is of the factors (see factors.py), and of the trace's `Dependencies`."""
        self.tokenizers = Entries(self.folder / "tokenizers")
        self.kernels = self.folder / "kernels"
        self._subfolders = (self.programs.folder, self.tokenizers.folder, self.kernels)

    def open(self) -> bool:
        """Create the folders, private to this user. False if they are unreadable or unsafe."""
        for folder in (self.folder, *self._subfolders):
            with contextlib.suppress(OSError):  # reported if and when there is something to write
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                status = folder.stat()
                os.scandir(folder).close()
            except PermissionError:
                logger.warning("not using the compile cache: this user may not read %s", folder)
                return False
            except OSError:
                continue
            others_can_write = status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022
            if others_can_write and folder != self.folder:
                logger.warning("not using the compile cache: other users can write to %s", folder)
                return False
        return True

    def items(self) -> list[CachedItem]:
        """All that we wrote, least recently used first."""
        groups = {path: [path] for path in (*self.programs.paths(), *self.tokenizers.paths())}
        for path in filter(_is_kernel, self.kernels.glob("*/*")):
            groups.setdefault(path.parent, []).append(path)
        items = []
        for owner, files in groups.items():
            with contextlib.suppress(FileNotFoundError):  # another process has removed it
                size = sum(path.stat().st_size for path in files)
                items.append(CachedItem(owner.stat().st_mtime, size, files))
        return sorted(items)

    def prune(self, max_idle_seconds: float, max_bytes: float) -> list[CachedItem]:
        """Remove the least recently used items until both limits hold, and return them."""
        items = self.items()
        size = sum(item.size for item in items)
        removed = []
        for item in items:
            if size <= max_bytes and time.time() - item.last_used <= max_idle_seconds:
                break
            self._remove(item.files)
            size -= item.size
            removed.append(item)
        return removed

    def clear(self) -> int:
        """Remove the files that we wrote, and no others. Returns the number of programs."""
        count = len(self.programs.paths())
        for item in self.items():
            self._remove(item.files)
        for entries in (self.programs, self.tokenizers):
            self._remove(list(entries.folder.glob(f"{PARTIAL}*")))
        self._remove(list(self.kernels.glob(f"*/{PARTIAL}*")))
        for folder in self._subfolders:
            # A folder with other permissions than `open` gives was made by the user.
            if folder.is_dir() and stat.S_IMODE(folder.stat().st_mode) == 0o700:
                _remove_if_empty(folder)
        return count

    def _remove(self, files: list[Path]) -> None:
        for path in files:
            path.unlink(missing_ok=True)
            if path.parent.parent == self.kernels:
                _remove_if_empty(path.parent)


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
