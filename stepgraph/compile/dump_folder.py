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
            for name in self._present():
                if name not in earlier and _OUR_NAMES.fullmatch(name):
                    raise self._in_the_way(name)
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
            raise self._in_the_way(name) from None
        self._checksums[name] = checksum(content)
        self._write_listing()

    def _present(self) -> list[str]:
        paths = [path for folder in _FOLDERS for path in self._path.glob(f"{folder}/*")]
        paths += self._path.glob(_INDEX)
        return [path.relative_to(self._path).as_posix() for path in paths]

    def _earlier_files(self) -> list[str]:
        """Those that are still as a dump wrote them."""
        files = [name for name in self._present() if (self._path / name).is_file()]
        if (self._path / _LISTING).exists():
            listed = self._read_listing()
            files = [name for name in files if name in listed]
            return [x for x in files if checksum((self._path / x).read_bytes()) == listed[x]]

        index = (self._path / _INDEX).read_bytes() if _INDEX in files else b""
        if index.startswith(TITLE.encode()):  # a dump of version 0.1, which kept no listing
            ours = [name for name in files if _OUR_NAMES.fullmatch(name)]
            unlinked = (_INDEX, "depyf/")
            return [x for x in ours if x.startswith(unlinked) or f"]({x})".encode() in index]
        for name in (*_FOLDERS, _INDEX):
            if (self._path / name).exists():
                raise self._in_the_way(name)
        return []

    def _read_listing(self) -> dict[str, str]:
        try:
            listing = json.loads((self._path / _LISTING).read_bytes())
            if listing["version"] == _LISTING_VERSION:
                return dict(listing["files"])
        except (ValueError, KeyError, TypeError):
            pass
        raise self._in_the_way(_LISTING)

    def _write_listing(self) -> None:
        listing = {"version": _LISTING_VERSION, "files": self._checksums}
        with publishing(self._path / _LISTING) as file:
            file.write(json.dumps(listing, indent=1).encode())

    def _in_the_way(self, name: str) -> ValueError:
        return ValueError(
            f"debug_dump_path {self._path} already holds {name}, which is not as a dump wrote it; "
            "move it, or choose another folder"
        )
