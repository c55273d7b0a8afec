"""The compile cache's folder and entries. It imports no torch, so the command line is quick.

An entry is one zip file: renaming it into place is atomic, and its checksums reveal damage.
"""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger("stepgraph")

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class EntryInfo:
    key: str
    factors: dict[str, Any]
    summary: dict[str, Any]
    size: int
    modified: float


def cache_key(factors: Mapping[str, Any]) -> str:
    text = json.dumps([FORMAT_VERSION, factors], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def default_folder() -> Path:
    if chosen := os.environ.get("STEPGRAPH_CACHE_DIR"):
        return Path(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual, "stepgraph")


class CompileCache:
    def __init__(self, folder: str | None = None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()
        self._programs = self.folder / "programs"
        self.kernels = self.folder / "kernels"

    def open(self) -> bool:
        """Create it, private to this user. False if others could have put code in it."""
        for folder in (self.folder, self._programs, self.kernels):
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                status = folder.stat()
            except OSError:
                continue  # reported if and when there is something to write
            foreign = status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022
            if foreign and folder != self.folder:
                logger.warning("not using the compile cache: other users can write to %s", folder)
                return False
        return True

    def read(self, key: str) -> tuple[dict[str, Any], dict[str, bytes]] | None:
        """An entry's summary and files; None if it is absent. Raises if it is damaged."""
        if not os.path.isfile(self.path(key)):
            return None
        with zipfile.ZipFile(self.path(key)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(files.pop(_MANIFEST))
        if cache_key(manifest["factors"]) != key:
            raise ValueError("it belongs to another key")
        return manifest["summary"], files

    def write(
        self, factors: Mapping[str, Any], summary: Mapping[str, Any], files: Mapping[str, bytes]
    ) -> bool:
        manifest = {"version": FORMAT_VERSION, "factors": factors, "summary": summary}
        try:
            with tempfile.TemporaryDirectory(dir=self._programs) as scratch:
                partial = Path(scratch, "entry")
                with zipfile.ZipFile(partial, "w") as archive:
                    archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
                    for name, data in files.items():
                        archive.writestr(name, data)
                partial.replace(self.path(cache_key(factors)))
        except OSError as error:
            logger.warning("cannot write to the compile cache, so it stays cold: %s", error)
            return False
        return True

    def path(self, key: str) -> Path:
        return self._programs / f"{key}.zip"

    def entries(self) -> list[EntryInfo]:
        """Those that can be read, newest first."""
        found = []
        for path in self._programs.glob("*.zip"):
            try:
                with zipfile.ZipFile(path) as archive:
                    manifest, status = json.loads(archive.read(_MANIFEST)), path.stat()
                factors, summary = manifest["factors"], manifest["summary"]
            except (OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile):
                continue
            found.append(EntryInfo(path.stem, factors, summary, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.modified)

    def why_missing(self, factors: Mapping[str, Any]) -> str:
        """How the most similar entry differs."""
        changes = [
            [name for name in {**old, **factors} if old.get(name) != factors.get(name)]
            for old in (entry.factors for entry in self.entries())
        ]
        if not changes:
            return "the cache is empty"
        fewest = min(changes, key=len)
        return f"the nearest entry differs in {', '.join(fewest)}"

    def clear(self) -> None:
        """Only our own two folders go: the cache may have been pointed at one with other files."""
        for folder in (self._programs, self.kernels):
            if folder.exists():
                shutil.rmtree(folder)
