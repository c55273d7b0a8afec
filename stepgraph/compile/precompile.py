"""Compiling Triton kernels on all cores. Left to itself, Triton compiles each at its launch."""

import contextvars
import functools
import importlib
import io
import logging
import os
import pkgutil
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import cloudpickle
import triton
from triton.runtime import JITFunction, driver
from triton.runtime.cache import triton_key

from stepgraph.compile import folders
from stepgraph.compile.fork_server import ForkServer
from stepgraph.compile.thread_pool import ThreadPool

logger = logging.getLogger("stepgraph")

_MAX_PROCESSES = 32

_seen_launches: contextvars.ContextVar[set[Hashable] | None]
_seen_launches = contextvars.ContextVar("seen_launches", default=None)
"""Set in a thread that is inside `precompile_kernels`."""


def precompile_kernels(run: Callable[[], None], server: ForkServer) -> None:
    """Call `run`, and compile the kernels that it asks for instead of launching them.

    Their outputs stay uninitialized, so `run` may neither index with them nor keep them.
    A kernel that fails to compile raises its error when it is really launched.
    """
    _install_launch_hook()
    server.start()

    def dry_run() -> None:
        _seen_launches.set(set())
        with _CompilePool(server) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            run()

    contextvars.copy_context().run(dry_run)  # Triton's mode stays set if Ctrl-C cuts its exit short


def prepare_server() -> None:
    """What every process that compiles a kernel would otherwise repeat."""
    importlib.import_module("stepgraph.kernels.triton_platform")
    importlib.import_module("stepgraph.compile.kernel_cache")
    triton_key()


class _CompilePool(ThreadPool):
    """Triton's front end holds the GIL, so a process fills the cache for each thread to read."""

    def __init__(self, server: ForkServer) -> None:
        super().__init__(min(_MAX_PROCESSES, len(os.sched_getaffinity(0))), "stepgraph compile")
        self._server = server

    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        folder = folders.active_kernel_folder.get()
        assert folder is not None
        launcher_class = driver.active.launcher_cls

        def build() -> Any:
            with folders.kernel_folder(folder):
                kernel = compile_kernel()
                launcher_class(kernel.src, kernel.metadata)  # caches its C launcher
            return kernel

        job = io.BytesIO()
        _KernelPickler(job).dump(build)

        def build_there_and_load() -> Any:
            if not self._server.run(job.getvalue()):
                logger.info("a kernel did not compile in its own process, and is tried in this one")
            return build()

        return super().submit(build_there_and_load)


class _KernelPickler(cloudpickle.Pickler):
    """Pickles a Triton kernel as its importable name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return _find_kernel, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
        return super().reducer_override(value)


def _find_kernel(name: str) -> Any:
    kernel = pkgutil.resolve_name(name)
    kernel.compile = triton.compile  # as its first launch would set it, but without a GPU
    return kernel


@functools.cache
def _install_launch_hook() -> None:
    """Triton's own hooks can skip only the launches of kernels that are not compiled yet."""
    launcher_for = JITFunction.__getitem__

    def launch_or_compile(kernel: Any, grid: Any) -> Callable[..., Any]:
        seen = _seen_launches.get()
        if seen is None:
            return launcher_for(kernel, grid)
        return functools.partial(_compile, seen, kernel, grid)

    JITFunction.__getitem__ = launch_or_compile


def _compile(seen: set[Hashable], kernel: Any, grid: Any, *arguments: Any, **options: Any) -> None:
    """Every layer repeats a launch, and Triton is slow to recognize one that is still compiling."""
    launch = (kernel, *map(_outline, (*arguments, *options.values())))
    if launch not in seen:
        seen.add(launch)
        kernel.warmup(*arguments, grid=grid, **options)


def _outline(argument: Any) -> Any:
    """A cheap key for a launch argument. A variant that it misses compiles at its launch."""
    if isinstance(argument, int | float | str | tuple):
        return argument
    return getattr(argument, "dtype", type(argument))
