"""Where Inductor and Triton keep their files while they work for us.

Both look at environment variables, which are set only for the length of a `with` block.
"""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path


@functools.cache
def scratch_folder() -> Path:
    """One for the process: Inductor remembers the paths of files that it has loaded."""
    folder, owner = Path(tempfile.mkdtemp(prefix="stepgraph-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def inductor_folders() -> contextlib.AbstractContextManager[None]:
    """Inductor's own caches check nothing, so it works in scratch and our entry is what lasts."""
    return _environment(
        TORCHINDUCTOR_CACHE_DIR=str(scratch_folder() / "inductor"),
        TRITON_CACHE_DIR=str(scratch_folder() / "triton"),
        TRITON_CACHE_MANAGER="triton.runtime.cache:FileCacheManager",
        # Inductor sets these for good, which would change every later Triton kernel's key.
        kept=("TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH"),
    )


def kernel_folder(folder: Path) -> contextlib.AbstractContextManager[None]:
    return _environment(
        TRITON_CACHE_DIR=str(folder),
        TRITON_CACHE_MANAGER="stepgraph.compile.kernel_cache:CheckedKernelCache",
    )


def pack_libraries() -> dict[str, bytes]:
    """CPU artifacts hold only C++ source. With these beside them, a load needs no compiler run."""
    root = scratch_folder()
    built = (
        path for pattern in ("*.so", "*.load_ok") for path in root.glob(f"inductor/*/{pattern}")
    )
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in built}


def unpack_libraries(files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        path = scratch_folder() / name
        if name.startswith("inductor/") and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


@contextlib.contextmanager
def _environment(kept: tuple[str, ...] = (), **variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (*kept, *variables)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
