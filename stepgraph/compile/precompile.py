"""Compiling Triton kernels on all cores. Left to itself, Triton compiles each at its launch."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime import JITFunction, driver

_seen_launches: contextvars.ContextVar[set[Hashable] | None]
_seen_launches = contextvars.ContextVar("seen_launches", default=None)
"""Set in a thread that is inside `precompile_kernels`."""


def precompile_kernels(run: Callable[[], None]) -> None:
    """Call `run`, and compile the kernels that it asks for instead of launching them.

    Their outputs stay uninitialized, so `run` may neither index with them nor keep them.
    A kernel that fails to compile raises its error when it is really launched.
    """
    _install_launch_hook()

    def dry_run() -> None:
        _seen_launches.set(set())
        with _CompilePool() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            run()

    contextvars.copy_context().run(dry_run)  # Triton's mode stays set if Ctrl-C cuts its exit short


class _CompilePool(ThreadPoolExecutor):
    """Threads are enough: Triton's passes release the GIL, and ptxas and gcc are processes."""

    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        def build() -> Any:
            kernel = compile_kernel()
            driver.active.launcher_cls(kernel.src, kernel.metadata)  # caches its C launcher
            return kernel

        return super().submit(contextvars.copy_context().run, build)  # it has the cache's folder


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
    """If this hides a difference that Triton minds, that variant compiles at its launch."""
    if isinstance(argument, int | float | str):
        return argument
    return getattr(argument, "dtype", type(argument))
