"""QK-norm and RoPE, as parts of the kernels that first read queries and keys.

Each function takes `dim` [heads, padded head size], which numbers the elements of every head. With
one shape throughout, no value has to move between threads.
"""

import triton
import triton.language as tl

from stepgraph.kernels.linear.norm_activation import load_or


@triton.jit
def turn_at(
    table: tl.tensor, position: tl.tensor, gain: tl.tensor, dim: tl.tensor, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factors of each element of a head, and of its partner in the other half."""
    own = load_or(gain, dim, dim < HEAD, 1.0)
    other = load_or(gain, (dim + HEAD // 2) % HEAD, dim < HEAD, 1.0)
    if table is not None:
        angle = table + position * HEAD + dim % (HEAD // 2)
        own *= tl.load(angle)
        other *= tl.load(angle + HEAD // 2) * tl.where(dim < HEAD // 2, -1.0, 1.0)
    return own, other


@triton.jit
def load_heads(
    starts: tl.tensor, real: tl.tensor, dim: tl.tensor, HEAD: tl.constexpr, ROTATES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each element, and its partner."""
    x = tl.load(starts + dim, real, 0.0)
    partner = x
    if ROTATES:
        partner = tl.load(starts + (dim + HEAD // 2) % HEAD, real, 0.0)
    return x, partner


@triton.jit
def turned(
    heads: tl.tuple, turn: tl.tuple, eps: tl.tensor,
    HEAD: tl.constexpr, ROTATES: tl.constexpr, NORMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = heads[0].to(tl.float32)
    y = x
    if ROTATES:
        y = x * turn[0] + heads[1] * turn[1]
    if NORMS:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + eps)
    return y.to(heads[0].dtype)
