"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Until `pdl_wait` a program may read only what no kernel of the model writes: weights, and the
step's work lists. It may write nothing. A kernel that waits before it admits the next *vouches* to
that one for all earlier kernels' results, which may then be read early too.

Before Hopper the same kernels run one after another.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""The interpreter runs no assembly."""


def pdl_options() -> dict[str, Any]:
    """The launch options of a kernel that has a `USE_PDL` parameter."""
    if architecture() >= 90 and not triton.knobs.runtime.interpret:
        return {"USE_PDL": True, "launch_pdl": True}
    return {"USE_PDL": False}


def architecture() -> int:
    """The current card's compute capability. The interpreter follows the rules for Hopper's 90."""
    if triton.knobs.runtime.interpret:
        return 90
    return _architecture(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture(device: int) -> int:
    return triton.runtime.driver.active.get_current_target().arch


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Some program of every chained kernel must call it, or the next could overtake the last."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Ask the L2 cache for `count` elements from each `start`, in whole 16-byte pieces."""
    if USE_PDL:
        size = count * (start.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; mov.u32 $0, 0; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r", [start.to(tl.int64) // 16 * 16, size], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
