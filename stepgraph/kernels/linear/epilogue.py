"""The activation epilogue of the GEMV and GEMM kernels, and the row order that it needs.

A gated weight holds N gate rows and then N up rows. Kernels read them interleaved (gate 0, up 0,
gate 1, up 1, ...), so that one tile holds both halves of SwiGLU and the epilogue can multiply them.
"""

import triton
import triton.language as tl

from stepgraph.kernels.linear.norm_activation import activate, activate_gated


@triton.jit
def weight_rows(index: tl.tensor, N: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """The weight's row at each `index` of the order in which kernels read them, as int64.

    N is the number of output features. Indices past the end clamp to the last output's rows, so
    loads need no row mask.
    """
    if GATED:
        return (tl.minimum(index // 2, N - 1) + index % 2 * N).to(tl.int64)
    else:
        return tl.minimum(index, N - 1).to(tl.int64)


@triton.jit
def activation_epilogue(
    acc: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Activate `acc` [tokens, BLOCK_N]. A gated layer's result is [tokens, BLOCK_N / 2]."""
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        return activate_gated(gate, up, ACTIVATION, LIMIT)
    else:
        return activate(acc, ACTIVATION)
