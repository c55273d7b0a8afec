"""DeepSeek-V4's RoPE, which is interleaved and rotates a head's last elements."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.sparse_attention.calls import SparseAttentionParams


def normalize_and_rotate(
    query: Tensor, kv: Tensor, params: SparseAttentionParams, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The RMS norm and RoPE of each query head, and of `kv`."""
    num_tokens, num_heads, head_dim = query.shape
    rotated = query.new_empty((num_tokens, num_heads + 1, head_dim))
    block_m = 1 if num_tokens <= 2 else 8
    _normalize_and_rotate[(num_tokens, cdiv(num_heads + 1, block_m))](
        q_ptr=query,
        kv_ptr=kv,
        norm_weight_ptr=params.kv_norm_weight,
        cos_sin_ptr=params.table,
        positions_ptr=positions,
        out_ptr=rotated,
        eps=params.eps,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        kv_stride=kv.stride(0),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        ROPE_DIM=params.table.shape[1],
        BLOCK_M=block_m,
        BLOCK_D=next_power_of_2(head_dim),
        num_warps=1 if block_m == 1 else 4,
        **pdl_options(),
    )
    return rotated[:, :num_heads], rotated[:, num_heads]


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
def _normalize_and_rotate(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    kv_ptr: tl.tensor,  # [num_tokens, HEAD_DIM]
    norm_weight_ptr: tl.tensor,  # [HEAD_DIM] of `kv`. The queries' norm has none
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM]
    positions_ptr: tl.tensor,  # [num_tokens]
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS + 1, HEAD_DIM] with `kv` as the last head
    # Scalars and strides
    eps: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    kv_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # heads in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK_M heads of one token. Grid: (tokens, tiles of heads)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    is_kv = head == NUM_HEADS
    mask = (head <= NUM_HEADS) & (offs_d < HEAD_DIM)
    norm_weight = tl.where(is_kv, tl.load(norm_weight_ptr + offs_d, offs_d < HEAD_DIM, 0.0), 1.0)
    position = tl.load(positions_ptr + token)
    cos, sin = load_tail_factors(cos_sin_ptr, position, HEAD_DIM, ROPE_DIM, BLOCK_D)
    q_ptrs = q_ptr + token * q_token_stride + head * q_head_stride
    head_ptrs = tl.where(is_kv, kv_ptr + token * kv_stride + head * 0, q_ptrs)
    pdl_wait(USE_PDL)
    x = tl.load(head_ptrs + offs_d, mask, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps) * norm_weight
    out_ptrs = out_ptr + (token * (NUM_HEADS + 1) + head) * HEAD_DIM + offs_d
    tl.store(out_ptrs, rotate_pairs(x, cos, sin), mask)
