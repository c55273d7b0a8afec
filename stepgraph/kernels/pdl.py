"""Programmatic dependent launch (PDL): a kernel starts while the previous one is still running.

`pdl_launch_dependents` lets the next kernel start. `pdl_wait` blocks until the previous kernel has
finished and its writes are visible. The rules for a kernel launched with `pdl_options()`:

- Before `pdl_wait`, a program may read only what no kernel of the model writes: weights, the
  step's work lists, and what an earlier forward cached. It may write nothing but recurrent state
  that no other kernel of the step touches. The kernels that prepare a forward's inputs have no PDL,
  so all before them have finished.
- If a kernel calls `pdl_wait` before `pdl_launch_dependents`, all earlier kernels have finished by
  the time the next one starts. That one may then read their results before its own `pdl_wait`.

On GPUs older than Hopper, the same kernels run one after another.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stepgraph.kernels.gpu import INTERPRETED, architecture


def pdl_options() -> dict[str, Any]:
    """The launch options of a kernel that has a `USE_PDL` parameter."""
    if architecture() >= 90 and not INTERPRETED.value:
        return {"USE_PDL": True, "launch_pdl": True}
    return {"USE_PDL": False}


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Every PDL kernel must call this in some program, or it could end before the previous one."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Prefetch `count` elements from each pointer in `start` into L2, in whole 16-byte units."""
    if USE_PDL:
        num_bytes = count * (start.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; mov.u32 $0, 0; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            constraints="=r,l,r",
            args=[start.to(tl.int64) // 16 * 16, num_bytes],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
