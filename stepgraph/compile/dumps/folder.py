"""The folder of a debug dump, which may also hold the user's files."""

import json
import re
from pathlib import Path

from stepgraph.compile.cache import REPORT
from stepgraph.compile.dumps.page import TITLE
from stepgraph.compile.entries import checksum, publishing

HTML = "index.html"
MARKDOWN = "index.md"
TRACE = "trace.json"

_FOLDERS = ("graphs", "pieces", "kernels", "depyf")
_FILES = (HTML, MARKDOWN, REPORT, TRACE)
_LISTING = ".stepgraph-dump.json"
_LISTING_VERSION = 1
_OUR_NAMES = re.compile(
    r"index\.(md|html)|report\.json|graphs/\d+_(traced|after_fuse_\w+)\.py"
    r"|(pieces|kernels)/\d+(_at_\d+_tokens)?\.py|pieces/order\.txt"
    r"|depyf/(__compiled_fn|__transformed_code|full_code_for)_[^/]+"
)


class DumpFolder:
    """Owns the files that a dump wrote, which it lists with their checksums."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._checksums: dict[str, str] = {}

    def start(self) -> None:
        """Remove an earlier dump's files. If one of the user's is in the way, touch nothing."""
        try:
            earlier = self._earlier_files()
            for name in self._existing_names():
                if name not in earlier and _OUR_NAMES.fullmatch(name):
                    raise self._conflict_error(name)
            for name in earlier:
                (self._path / name).unlink()
            self._path.mkdir(parents=True, exist_ok=True)
            self._write_listing()
        except OSError as error:
            raise ValueError(f"cannot write to debug_dump_path {self._path}: {error}") from error

    def resume(self) -> None:
        """Go on with the dump that is in the folder."""
        self._checksums = self._read_listing()

    @property
    def names(self) -> set[str]:
        return set(self._checksums)

    def write(self, name: str, text: str | bytes) -> None:
        """Write a file. Raises if one of that name exists and is not of this dump."""
        content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
        path = self._path / name
        path.parent.mkdir(exist_ok=True)
        try:
            with path.open("wb" if name in self._checksums else "xb") as file:
                file.write(content)
        except FileExistsError:
            raise self._conflict_error(name) from None
        self._checksums[name] = checksum(content)
        self._write_listing()

    def _existing_names(self) -> list[str]:
        paths = [path for folder in _FOLDERS for path in self._path.glob(f"{folder}/*")]
        paths += [path for name in _FILES for path in self._path.glob(name)]
        return [path.relative_to(self._path).as_posix() for path in paths]

    def _earlier_files(self) -> list[str]:
        """The files that an earlier dump wrote and nobody has changed since."""
        files = [name for name in self._existing_names() if (self._path / name).is_file()]
        if (self._path / _LISTING).exists():
            listed = self._read_listing()
            return [
                name
                for name in files
                if name in listed and checksum((self._path / name).read_bytes()) == listed[name]
            ]

        # A dump of version 0.1 kept no listing. Its index links to all but itself and depyf/.
        index = (self._path / MARKDOWN).read_bytes() if MARKDOWN in files else b""
        if index.startswith(f"# {TITLE}".encode()):
            ours = [name for name in files if _OUR_NAMES.fullmatch(name)]
            unlinked = (MARKDOWN, "depyf/")
            return [
                name for name in ours if name.startswith(unlinked) or f"]({name})".encode() in index
            ]
        for name in (*_FOLDERS, MARKDOWN):
            if (self._path / name).exists():
                raise self._conflict_error(name)
        return []

    def _read_listing(self) -> dict[str, str]:
        try:
            listing = json.loads((self._path / _LISTING).read_bytes())
            if listing["version"] == _LISTING_VERSION:
                return dict(listing["files"])
        except (ValueError, KeyError, TypeError):
            pass
        raise self._conflict_error(_LISTING)

    def _write_listing(self) -> None:
        listing = {"version": _LISTING_VERSION, "files": self._checksums}
        with publishing(self._path / _LISTING) as file:
            file.write(json.dumps(listing, indent=1).encode())

    def _conflict_error(self, name: str) -> ValueError:
        return ValueError(
            f"debug_dump_path {self._path} already holds {name}, which is not as a dump wrote it; "
            "move it, or choose another folder"
        )
