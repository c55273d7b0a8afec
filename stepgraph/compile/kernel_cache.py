"""Triton's cache of our kernels, which survives damaged files and an unwritable disk."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import CacheManager
from triton.runtime.jit import DependenciesFinder

from stepgraph.compile.entries import checksum, mark_used, publishing
from stepgraph.compile.folders import active_kernel_folder, scratch_folder

logger = logging.getLogger("stepgraph")


def install() -> None:
    """Have Triton use `CheckedKernelCache` in any thread that is inside `kernel_folder`.

    Triton reads `knobs.cache.manager_class` at each cache lookup. A value assigned to that knob
    would hold for every thread and hide the user's own, so its descriptor is replaced instead.
    """
    knob = _ManagerClassKnob("TRITON_CACHE_MANAGER", "CacheManager")
    knob.__set_name__(knobs.cache_knobs, "manager_class")
    knobs.cache_knobs.manager_class = knob
    _leave_constants_to_callees()


def _leave_constants_to_callees() -> None:
    """Keep the global constants of our device functions out of the kernels that call them.

    A callee's own key covers them. Before 3.9, Triton adds them to the caller's only if it has
    hashed that callee already, so a key would depend on which kernels ran first. It also compares
    each of them again at every launch, which takes a microsecond apiece.
    """
    add_callee = DependenciesFinder._update_hash

    def add_only_its_key(finder: Any, callee: Any) -> None:
        _ = callee.cache_key  # so that a library's callee always adds its constants
        own_constants = dict(finder.used_global_vals)
        add_callee(finder, callee)
        if str(callee.__module__).startswith("stepgraph."):
            finder.used_global_vals = own_constants

    DependenciesFinder._update_hash = add_only_its_key


class _ManagerClassKnob(knobs.env_class):
    """Outside `kernel_folder`, it is read and set exactly as Triton's own knob is."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if active_kernel_folder.get() is not None:
            return CheckedKernelCache
        return super().__get__(instance, owner)


class CheckedKernelCache(CacheManager):
    """Owns the cached files of one Triton kernel, in the active kernel folder.

    A file's name starts with its checksum, so one rename publishes both.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        root = active_kernel_folder.get()
        assert root is not None
        self._root = root
        self._folder = root / key
        self._fallback_folder = scratch_folder() / "kernels" / key  # for when writing fails

    def get_file(self, filename: str) -> str | None:
        for folder in (self._folder, self._fallback_folder):
            for path in folder.glob(f"{'[0-9a-f]' * 16}.{filename}"):
                try:
                    if path.name.startswith(checksum(path.read_bytes())):
                        mark_used(folder)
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
            return _publish(self._folder / name, content)
        except OSError as error:
            _warn_once(
                f"cannot write kernels to {self._root} ({error.strerror}), "
                "so they are compiled again at every start"
            )
            return _publish(self._fallback_folder / name, content)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The paths of all of a kernel's files, or None if any is missing or damaged."""
        listing = self.get_file(f"{filename}.group")
        if listing is None:
            return None
        paths = {name: self.get_file(name) for name in json.loads(Path(listing).read_text())}
        found = {name: path for name, path in paths.items() if path}
        return found if len(found) == len(paths) else None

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
