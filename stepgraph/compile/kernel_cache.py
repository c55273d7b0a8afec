"""Triton's cache of our kernels, made to survive damaged files and a disk that takes no writes."""

import functools
import json
import logging
import os
from pathlib import Path

from triton.runtime.cache import CacheManager

from stepgraph.compile.cache import checksum, publishing
from stepgraph.compile.folders import scratch_folder

logger = logging.getLogger("stepgraph")


class CheckedKernelCache(CacheManager):
    """A file's name starts with its checksum, so one rename publishes both."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._root = Path(os.environ["TRITON_CACHE_DIR"])
        self._folders = (self._root / key, scratch_folder() / "kernels" / key)

    def get_file(self, filename: str) -> str | None:
        for folder in self._folders:
            for path in folder.glob(f"{'[0-9a-f]' * 16}.{filename}"):
                try:
                    if path.name.startswith(checksum(path.read_bytes())):
                        return str(path)
                    _warn_once(f"rebuilding damaged kernels in {self._root}")
                    path.unlink()
                except OSError:
                    continue
        return None

    def put(self, data: str | bytes, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        name = f"{checksum(content)}.{filename}"
        try:
            return _publish(self._folders[0] / name, content)
        except OSError as error:
            _warn_once(
                f"cannot write kernels to {self._root} ({error.strerror}), so they stay cold"
            )
            return _publish(self._folders[1] / name, content)

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = self.get_file(f"{filename}.group")
        if listing is None:
            return None
        paths = {name: self.get_file(name) for name in json.loads(Path(listing).read_text())}
        whole = {name: path for name, path in paths.items() if path}
        return whole if len(whole) == len(paths) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(sorted(group)), f"{filename}.group")


def _publish(path: Path, content: bytes) -> str:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with publishing(path) as file:
        file.write(content)
    return str(path)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
