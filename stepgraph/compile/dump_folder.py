"""The folder of a debug dump, which may also hold the user's files."""

import json
import re
from pathlib import Path

from stepgraph.compile.cache import checksum, publishing

TITLE = "# How stepgraph compiled this model"

_FOLDERS = ("graphs", "pieces", "kernels", "depyf")
_INDEX = "index.md"
_LISTING = ".stepgraph-dump.json"
_LISTING_VERSION = 1
_OUR_NAMES = re.compile(
    r"index\.md|graphs/\d+_(traced|after_fuse_\w+)\.py|(pieces|kernels)/\d+\.py|pieces/order\.txt"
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

    def write(self, name: str, content: bytes) -> None:
        path = self._path / name
        path.parent.mkdir(exist_ok=True)
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            raise self._conflict_error(name) from None
        self._checksums[name] = checksum(content)
        self._write_listing()

    def _existing_names(self) -> list[str]:
        paths = [path for folder in _FOLDERS for path in self._path.glob(f"{folder}/*")]
        paths += self._path.glob(_INDEX)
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
        index = (self._path / _INDEX).read_bytes() if _INDEX in files else b""
        if index.startswith(TITLE.encode()):
            ours = [name for name in files if _OUR_NAMES.fullmatch(name)]
            unlinked = (_INDEX, "depyf/")
            return [
                name for name in ours if name.startswith(unlinked) or f"]({name})".encode() in index
            ]
        for name in (*_FOLDERS, _INDEX):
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
