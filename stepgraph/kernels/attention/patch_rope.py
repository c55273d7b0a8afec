"""RoPE for a vision tower, whose patches each have their own cosines and sines."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def rotate_patches(heads: Tensor, cos_sin: Tensor) -> Tensor:
    num_patches, num_heads, head_dim = heads.shape
    rotated = heads.new_empty(heads.shape)
    _rotate_patches[(num_patches,)](
        heads_ptr=heads,
        cos_sin_ptr=cos_sin,
        out_ptr=rotated,
        PATCH_STRIDE=heads.stride(0),
        HEAD_STRIDE=heads.stride(1),
        NUM_HEADS=num_heads,
        HALF_DIM=head_dim // 2,
        PADDED_HEADS=next_power_of_2(num_heads),
        BLOCK_D=next_power_of_2(head_dim // 2),
        **pdl_options(),
    )
    return rotated


@triton.jit
def _rotate_patches(
    # Pointers
    heads_ptr: tl.tensor,  # [num_patches, NUM_HEADS, 2 * HALF_DIM]
    cos_sin_ptr: tl.tensor,  # [num_patches, 2 * HALF_DIM] cosines, then sines
    out_ptr: tl.tensor,  # like heads_ptr, but dense
    # Strides. As constants, they let Triton vectorize for a head of 72.
    PATCH_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    # Constants
    NUM_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,  # to a power of two
    BLOCK_D: tl.constexpr,  # HALF_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program rotates all heads of one patch.

    Grid: (patches,).
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    patch = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, PADDED_HEADS)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    cos_ptrs = cos_sin_ptr + patch * 2 * HALF_DIM + offs_d
    cos = tl.load(cos_ptrs, offs_d < HALF_DIM)
    sin = tl.load(cos_ptrs + HALF_DIM, offs_d < HALF_DIM)

    mask = (head < NUM_HEADS) & (offs_d < HALF_DIM)
    first_ptrs = heads_ptr + patch * PATCH_STRIDE + head * HEAD_STRIDE + offs_d
    first = tl.load(first_ptrs, mask).to(tl.float32)
    second = tl.load(first_ptrs + HALF_DIM, mask).to(tl.float32)
    out_ptrs = out_ptr + (patch * NUM_HEADS + head) * 2 * HALF_DIM + offs_d
    tl.store(out_ptrs, first * cos - second * sin, mask)
    tl.store(out_ptrs + HALF_DIM, second * cos + first * sin, mask)
