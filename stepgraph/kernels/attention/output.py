"""The split-KV kernels' final store, which can quantize the output for a W8A8 layer.

`linear/quantize_reference.py` describes the rows of values and scales.
"""

import triton
import triton.language as tl

from stepgraph.kernels.attention.online_softmax import padded_head_dim
from stepgraph.kernels.linear.quantize import first_scale_ptrs, quantize_tile
from stepgraph.kernels.linear.quantize_reference import ActivationQuant


def can_quantize_in_store(quant: ActivationQuant, head_dim: int) -> bool:
    """A program holds whole heads, but not all of a token's. So no scale may depend on two."""
    if not quant.group_size:
        return quant.static_scale is not None
    return head_dim % quant.group_size == 0 and padded_head_dim(head_dim) % quant.group_size == 0


@triton.jit
def store_output(
    out_ptr: tl.tensor,  # [QUERY_LEN, OUT_STRIDE] the row's output; quantized if of 8 bits
    output: tl.tensor,  # [BLOCK_M, BLOCK_D] for GROUP_SIZE heads of each of QUERY_LEN tokens
    first_head: tl.tensor,
    static_scale: tl.tensor,  # of a quantized output; or None
    # Constants
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,  # NUM_HEADS * HEAD_DIM, unless the output is quantized
    QUANT_GROUP: tl.constexpr,  # columns of a quantized output that share a scale, or 0 for all
) -> None:
    """Store the output of consecutive heads, and their scales if it is quantized."""
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    BLOCK_M: tl.constexpr = output.shape[0]
    BLOCK_D: tl.constexpr = output.shape[1]
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_m = offs_m < QUERY_LEN * GROUP_SIZE
    head = first_head + offs_m % GROUP_SIZE
    row_ptrs = out_ptr + offs_m // GROUP_SIZE * OUT_STRIDE

    if DTYPE.primitive_bitwidth == 8:
        NUM_GROUPS: tl.constexpr = BLOCK_D // QUANT_GROUP if QUANT_GROUP else 1
        output, scales = quantize_tile(output, static_scale, NUM_GROUPS, DTYPE)
        scale_ptrs = first_scale_ptrs(row_ptrs, NUM_HEADS * HEAD_DIM)
        if QUANT_GROUP:
            GROUPS_PER_HEAD: tl.constexpr = HEAD_DIM // QUANT_GROUP
            offs_group = tl.arange(0, NUM_GROUPS)[None, :]
            scale_ptrs += head * GROUPS_PER_HEAD + offs_group
            tl.store(scale_ptrs, scales, mask_m & (offs_group < GROUPS_PER_HEAD))
        else:
            tl.store(scale_ptrs, scales, mask_m & (head == 0))
    tl.store(row_ptrs + head * HEAD_DIM + offs_d, output, mask_m & (offs_d < HEAD_DIM))
