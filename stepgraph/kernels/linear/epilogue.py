"""A weight's lines, for every kind of product: their order, and what follows their sums."""

import triton
import triton.language as tl

from stepgraph.kernels.linear.norm_activation import activated


@triton.jit
def line_at(index: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """A gate's line and its partner take turns, so that one tile has both. The last one repeats."""
    if GATED:
        return (tl.minimum(index // 2, outputs - 1) + index % 2 * outputs).to(tl.int64)
    else:
        return tl.minimum(index, outputs - 1).to(tl.int64)


@triton.jit
def finished(y: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """From [tokens, lines] to [tokens, outputs]."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        return activated(gate, ACTIVATION) * up
    else:
        return activated(y, ACTIVATION)
