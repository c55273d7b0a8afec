"""DeepSeek-V4's RoPE inside a kernel: interleaved, on a head's last elements."""

import triton
import triton.language as tl


@triton.jit
def load_tail_factors(
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM]
    position: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
) -> tuple[tl.tensor, tl.tensor]:
    """The cosine and sine of each pair of a head, [1, BLOCK_D / 2]. The leading pairs get 1, 0."""
    pair = tl.arange(0, BLOCK_D // 2)[None, :] - (HEAD_DIM - ROPE_DIM) // 2
    is_rotated = (pair >= 0) & (pair < ROPE_DIM // 2)
    cos_ptrs = cos_sin_ptr + position * ROPE_DIM + pair
    return tl.load(cos_ptrs, is_rotated, 1.0), tl.load(cos_ptrs + ROPE_DIM // 2, is_rotated, 0.0)


@triton.jit
def rotate_pairs(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """`x` is [rows, BLOCK_D] in float32. Negating `sin` undoes the rotation."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.interleave(even * cos - odd * sin, odd * cos + even * sin)


@triton.jit
def load_rotated(
    head_ptrs: tl.tensor,  # [rows, 1] where each head starts
    mask: tl.tensor,  # [rows, BLOCK_D]
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM]
    position: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
) -> tl.tensor:
    """Rotated heads in float32. After `rotate_pairs`, Triton would not pipeline their `tl.dot`."""
    offs_d = tl.arange(0, mask.shape[1])[None, :]
    is_rotated = (offs_d >= HEAD_DIM - ROPE_DIM) & (offs_d < HEAD_DIM)
    cos_ptrs = cos_sin_ptr + position * ROPE_DIM + (offs_d - (HEAD_DIM - ROPE_DIM)) // 2
    cos = tl.load(cos_ptrs, is_rotated, 1.0)
    sin = tl.load(cos_ptrs + ROPE_DIM // 2, is_rotated, 0.0)
    x = tl.load(head_ptrs + offs_d, mask, 0.0).to(tl.float32)
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2))
    partner = tl.reshape(tl.flip(pairs, 2), x.shape)
    return x * cos + partner * tl.where(offs_d % 2 == 0, -sin, sin)
