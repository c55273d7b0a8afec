"""QK-norm and RoPE, as parts of the kernels that first read queries and keys."""

import triton
import triton.language as tl

from stepgraph.kernels.triton.rowwise import load_or


@triton.jit
def turn_at(
    table: tl.tensor, position: tl.tensor, gain: tl.tensor, HEAD: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[1, PADDED] factors for each element of a head, and for its partner in the other half."""
    dim = tl.arange(0, PADDED)[None, :]
    own = load_or(gain, dim, dim < HEAD, 1.0)
    other = load_or(gain, (dim + HEAD // 2) % HEAD, dim < HEAD, 1.0)
    if table is not None:
        angle = table + position * HEAD + dim % (HEAD // 2)
        own *= tl.load(angle)
        other *= tl.load(angle + HEAD // 2) * tl.where(dim < HEAD // 2, -1.0, 1.0)
    return own, other


@triton.jit
def load_heads(
    heads: tl.tensor, real: tl.tensor, own: tl.tensor, other: tl.tensor, eps: tl.tensor,
    HEAD: tl.constexpr, ROTATES: tl.constexpr, NORMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`heads` [n, 1] point at each head's start."""
    dim = tl.arange(0, own.shape[1])[None, :]
    real &= dim < HEAD
    x = tl.load(heads + dim, real, 0.0)
    if ROTATES:
        partner, wide = tl.load(heads + (dim + HEAD // 2) % HEAD, real, 0.0), x.to(tl.float32)
        turned = wide * own + partner * other
        if NORMS:
            turned *= tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / HEAD + eps)
        x = turned.to(x.dtype)
    return x
