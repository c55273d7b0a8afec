"""Quantizing attention's output for a W8A8 layer, in the split-KV kernels' final store.

`linear/quantize_reference.py` describes the rows of values and scales.
"""

import triton
import triton.language as tl

from stepgraph.kernels.attention.online_softmax import padded_head_dim
from stepgraph.kernels.linear.quantize import dynamic_scale, first_scale_ptrs, reciprocal, round_to
from stepgraph.kernels.linear.quantize_reference import ActivationQuant


def can_quantize_in_store(quant: ActivationQuant, head_dim: int) -> bool:
    """A program holds whole heads, but not all of a token's. So no scale may depend on two."""
    if not quant.group_size:
        return quant.static_scale is not None
    return head_dim % quant.group_size == 0 == padded_head_dim(head_dim) % quant.group_size


@triton.jit
def store_quantized_output(
    out_ptr: tl.tensor,  # [QUERY_LEN, OUT_STRIDE] the row's output, FP8 or INT8
    output: tl.tensor,  # [BLOCK_M, BLOCK_D] for GROUP_SIZE heads of each of QUERY_LEN tokens
    kv_head: tl.tensor,
    static_scale: tl.tensor,  # or None
    # Constants
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    QUANT_GROUP: tl.constexpr,  # columns that share a scale, or 0 for all
) -> None:
    """Quantize one KV head's output, and store its values and scales."""
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    BLOCK_M: tl.constexpr = output.shape[0]
    BLOCK_D: tl.constexpr = output.shape[1]
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_m = offs_m < QUERY_LEN * GROUP_SIZE
    head = kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
    row_ptrs = out_ptr + offs_m // GROUP_SIZE * OUT_STRIDE

    NUM_GROUPS: tl.constexpr = BLOCK_D // QUANT_GROUP if QUANT_GROUP else 1
    groups = tl.reshape(output, (BLOCK_M, NUM_GROUPS, BLOCK_D // NUM_GROUPS))
    if static_scale is None:
        scales = dynamic_scale(tl.max(tl.abs(groups), 2), DTYPE)
    else:
        scales = tl.full((BLOCK_M, NUM_GROUPS), static_scale, tl.float32)
    values = tl.reshape(groups * reciprocal(scales)[:, :, None], (BLOCK_M, BLOCK_D))
    value_mask = mask_m & (offs_d < HEAD_DIM)
    tl.store(row_ptrs + head * HEAD_DIM + offs_d, round_to(values, DTYPE), value_mask)

    scale_ptrs = first_scale_ptrs(row_ptrs, NUM_HEADS * HEAD_DIM)
    if QUANT_GROUP:
        GROUPS_PER_HEAD: tl.constexpr = HEAD_DIM // QUANT_GROUP
        offs_group = tl.arange(0, NUM_GROUPS)[None, :]
        scale_ptrs += head * GROUPS_PER_HEAD + offs_group
        tl.store(scale_ptrs, scales, mask_m & (offs_group < GROUPS_PER_HEAD))
    else:
        tl.store(scale_ptrs, scales, mask_m & (head == 0))
