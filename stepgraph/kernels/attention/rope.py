"""QK-norm and RoPE, as device functions of the kernels that first read queries and keys.

RoPE rotates each element of a head with its *partner*, the element half a head away. With the RMS
norm's weight `w` multiplied into the cosines and sines, the two operations together are

    y[i] = (x[i] * w[i] * cos[i] +- x[partner] * w[partner] * sin[i]) / rms(x)

with a minus in the first half. The factors do not depend on `x`, so kernels load them before
`pdl_wait`. With partial RoPE, only the first ROTARY_DIM elements have partners, half of that away.
The others have a cosine of 1 and a sine of 0.

`offs_d` is [heads, BLOCK_D], and numbers the elements of every head. With that one shape
throughout, and partners loaded from memory, no value has to move between threads.
"""

from typing import Any

import triton
import triton.language as tl

from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.linear.norm_activation import load_norm_weight


def rope_arguments(rotation: RopeParams, head_dim: int) -> dict[str, Any]:
    """For a kernel that applies QK-norm and RoPE."""
    return {
        "cos_sin_ptr": rotation.table,
        "q_norm_weight_ptr": rotation.query_gain,
        "k_norm_weight_ptr": rotation.key_gain,
        "eps": rotation.eps,
        "ROTARY_DIM": head_dim if rotation.table is None else rotation.table.shape[1],
        "ROPE_BY_TOKEN": rotation.by_token,
        "QK_NORM": rotation.norm_kind,
    }


@triton.jit
def load_rope_factors(
    cos_sin_ptr: tl.tensor,  # [positions, ROTARY_DIM] cosines, then sines; None without RoPE
    position: tl.tensor,
    norm_weight_ptr: tl.tensor,  # [HEAD_DIM]; None without QK-norm
    offs_d: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    QK_NORM: tl.constexpr,  # the norm's kind
) -> tuple[tl.tensor, tl.tensor]:
    """What each element and its partner are multiplied by."""
    own_factor = load_norm_weight(norm_weight_ptr, offs_d, offs_d < HEAD_DIM, QK_NORM)
    partner_factor = load_norm_weight(
        norm_weight_ptr, (offs_d + ROTARY_DIM // 2) % ROTARY_DIM, offs_d < ROTARY_DIM, QK_NORM
    )
    if cos_sin_ptr is not None:
        cos_ptrs = cos_sin_ptr + position * ROTARY_DIM + offs_d % (ROTARY_DIM // 2)
        if ROTARY_DIM < HEAD_DIM:  # masked loads would take registers for each head apart
            own_factor *= tl.where(offs_d < ROTARY_DIM, tl.load(cos_ptrs), 1.0)
            sin = tl.where(offs_d < ROTARY_DIM, tl.load(cos_ptrs + ROTARY_DIM // 2), 0.0)
        else:
            own_factor *= tl.load(cos_ptrs)
            sin = tl.load(cos_ptrs + ROTARY_DIM // 2)
        partner_factor *= sin * tl.where(offs_d < ROTARY_DIM // 2, -1.0, 1.0)
    return own_factor, partner_factor


@triton.jit
def load_rope_pairs(
    head_ptrs: tl.tensor,  # the first element of each head
    mask: tl.tensor,
    offs_d: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HAS_ROPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each element of some heads, and its partner."""
    x = tl.load(head_ptrs + offs_d, mask, 0.0)
    partner = x
    if HAS_ROPE:
        if ROTARY_DIM < HEAD_DIM:
            mask &= offs_d < ROTARY_DIM
        partner = tl.load(head_ptrs + (offs_d + ROTARY_DIM // 2) % ROTARY_DIM, mask, 0.0)
    return x, partner


@triton.jit
def norm_and_rope(
    pairs: tl.tuple,  # from `load_rope_pairs`
    factors: tl.tuple,  # from `load_rope_factors`
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    HAS_ROPE: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
) -> tl.tensor:
    """The normalized and rotated heads, in the dtype that they were loaded in."""
    x = pairs[0].to(tl.float32)
    y = x
    if HAS_ROPE:
        y = x * factors[0] + pairs[1] * factors[1]
    if HAS_QK_NORM:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    return y.to(pairs[0].dtype)
