"""Where Inductor and Triton keep their files while they work for us."""

import atexit
import contextlib
import functools
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path

active_kernel_folder: ContextVar[Path | None] = ContextVar("active_kernel_folder", default=None)
"""Where this thread's Triton kernels are cached. None leaves the choice to Triton."""


@functools.cache
def scratch_folder() -> Path:
    """A temporary folder, one per process because Inductor remembers the paths that it loaded."""
    folder = Path(tempfile.mkdtemp(prefix="stepgraph-"))
    owner_pid = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner_pid:  # a forked child must not remove its parent's folder
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def kernel_folder(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Cache in `folder` the Triton kernels that this thread compiles inside the block.

    Other threads and the environment are not affected.
    """
    _install_triton_hook()
    return _using_kernel_folder(folder)


@contextlib.contextmanager
def inductor_folders() -> Iterator[None]:
    """Send Inductor's files, and those of its Triton kernels, to the scratch folder.

    Inductor does not check its cached files for damage, so only our own cache entry outlives the
    process. It takes its folders from the environment alone, which all threads share: enter this
    to compile or load code, never to run it.
    """
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(scratch_folder() / "inductor"),
        "TRITON_CACHE_DIR": str(scratch_folder() / "triton"),
        "TRITON_CACHE_MANAGER": "triton.runtime.cache:FileCacheManager",
    }
    # Inductor sets these and leaves them set, which would change every later Triton kernel's key.
    set_by_inductor = ("TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH")
    # Inductor reads its kernels' files by name, so they must be in Triton's own layout.
    with _environment(variables, also_restore=set_by_inductor), _using_kernel_folder(None):
        yield


def pack_libraries() -> dict[str, bytes]:
    """The shared libraries that Inductor has built, by their paths in the scratch folder.

    A CPU artifact holds only C++ source. With these beside it, loading it runs no compiler.
    """
    root = scratch_folder()
    paths = [*root.glob("inductor/*/*.so"), *root.glob("inductor/*/*.load_ok")]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def unpack_libraries(files: Mapping[str, bytes]) -> None:
    """Put the files from `pack_libraries` back where Inductor looks for them."""
    for name, data in files.items():
        path = scratch_folder() / name
        if name.startswith("inductor/") and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


@functools.cache
def _install_triton_hook() -> None:
    if importlib.util.find_spec("triton") is not None:
        from stepgraph.compile import kernel_cache  # it imports Triton, which is slow

        kernel_cache.install()


@contextlib.contextmanager
def _using_kernel_folder(folder: Path | None) -> Iterator[None]:
    token = active_kernel_folder.set(folder)
    try:
        yield
    finally:
        active_kernel_folder.reset(token)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str], also_restore: Sequence[str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (*also_restore, *variables)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
