"""The loop over K that the portable GEMM and grouped GEMM share.

The weight's tile is the left operand of `tl.dot`, because tensor cores need that operand to have
many rows and there may be few tokens. So the accumulator is transposed: [BLOCK_N, BLOCK_M].

With activations in floats, a quantized weight is dequantized in registers. With quantized
activations (W8A8), tensor cores multiply the 8-bit values, and the scales apply to their sums.
"""

from typing import Any

import triton
import triton.language as tl

from stepgraph.kernels.linear.dequantize import load_dequantized_tile
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize import first_scale_ptrs

_PER_CHANNEL = tl.constexpr(2**30)
"""The `GROUP_SIZE` of a weight that has one scale for each row, or no scales."""


def format_constants(projection: Projection) -> dict[str, Any]:
    """Weights without groups share one `GROUP_SIZE`, and so one compiled kernel."""
    weight = projection.weight
    has_groups = weight.scales is not None and weight.scales.shape[-1] > 1
    quant = projection.input_quant
    return {
        "FORMAT": weight.format,
        "GROUP_SIZE": weight.group_size if has_groups else _PER_CHANNEL.value,
        "X_HAS_GROUPS": quant is not None and quant.group_size > 0,
    }


@triton.jit
def gemm_main_loop(
    # The weight
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # None if not quantized
    zeros_ptr: tl.tensor,  # None unless it is asymmetric
    order_ptr: tl.tensor,  # [K] the column of `x` for each of the weight's, or None if the same
    rows: tl.tensor,  # [BLOCK_N, 1] the weight rows to read
    # The tokens
    x_row_ptrs: tl.tensor,  # [BLOCK_M, 1] the start of each token's row of `x`
    mask_m: tl.tensor,  # [BLOCK_M, 1] False for tokens past the end
    # The columns to sum over
    k_start: tl.tensor,
    k_length: tl.tensor,
    K: tl.tensor,
    # Constants
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    X_HAS_GROUPS: tl.constexpr,  # whether quantized activations have the weight's groups
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    EVEN_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,  # for loads of a weight that is not dequantized
) -> tl.tensor:
    """The float32 accumulator [BLOCK_N, BLOCK_M], over `k_length` columns from `k_start`."""
    DTYPE: tl.constexpr = x_row_ptrs.dtype.element_ty
    IS_W8A8: tl.constexpr = DTYPE.primitive_bitwidth == 8
    # A per-channel scale is the same for all of K, so it is applied once, after the loop.
    IS_8_BIT: tl.constexpr = FORMAT == "fp8" or FORMAT == "int8"
    SCALE_LAST: tl.constexpr = IS_8_BIT and GROUP_SIZE == _PER_CHANNEL and zeros_ptr is None
    DOT_DTYPE: tl.constexpr = tl.int32 if DTYPE.is_int() else tl.float32
    offs_k = k_start + tl.arange(0, BLOCK_K)[None, :]
    weight_ptrs = weight_ptr + rows * K + offs_k
    x_ptrs = x_row_ptrs + offs_k
    x_scale_ptrs = first_scale_ptrs(x_row_ptrs, K)  # read only for W8A8
    acc = tl.zeros((rows.shape[0], x_row_ptrs.shape[0]), DOT_DTYPE if SCALE_LAST else tl.float32)
    # Only if the loop names its stages does Triton pipeline loads that feed no `tl.dot`.
    LOOP_STAGES: tl.constexpr = NUM_STAGES if IS_W8A8 and not SCALE_LAST else None
    for k in tl.range(0, k_length, BLOCK_K, num_stages=LOOP_STAGES):
        mask_k = True if EVEN_K else offs_k + k < K
        if FORMAT == "unquantized" or IS_W8A8:
            if EVEN_K:
                w = tl.load(weight_ptrs + k, eviction_policy=EVICTION_POLICY)
            else:
                w = tl.load(weight_ptrs + k, mask=mask_k, other=0.0)
        elif SCALE_LAST:
            w = load_dequantized_tile(
                weight_ptr, None, None, rows, k_start + k, K, FORMAT, 0, BLOCK_K, DTYPE
            )
        else:
            w = load_dequantized_tile(
                weight_ptr,
                scales_ptr,
                zeros_ptr,
                rows,
                k_start + k,
                K,
                FORMAT,
                GROUP_SIZE,
                BLOCK_K,
                DTYPE,
            )

        if order_ptr is None:
            x_tile_ptrs = x_ptrs + k
        else:
            x_tile_ptrs = x_row_ptrs + tl.load(order_ptr + offs_k + k, mask=mask_k, other=0)
        x = tl.load(x_tile_ptrs, mask=mask_m & mask_k, other=0.0)
        if IS_W8A8 and not SCALE_LAST:
            tl.static_assert(BLOCK_K <= GROUP_SIZE)
            acc += tl.dot(w, tl.trans(x), out_dtype=DOT_DTYPE) * _product_of_scales(
                scales_ptr, rows, x_scale_ptrs, mask_m, k_start + k, K, GROUP_SIZE, X_HAS_GROUPS
            )
        else:
            acc = tl.dot(w, tl.trans(x), acc, input_precision="ieee", out_dtype=DOT_DTYPE)
    if SCALE_LAST and IS_W8A8:
        acc *= _product_of_scales(scales_ptr, rows, x_scale_ptrs, mask_m, 0, K, GROUP_SIZE, False)
    elif SCALE_LAST:
        acc *= tl.load(scales_ptr + rows)
    return acc


@triton.jit
def _product_of_scales(
    scales_ptr: tl.tensor,
    rows: tl.tensor,  # [BLOCK_N, 1]
    x_scale_ptrs: tl.tensor,  # [BLOCK_M, 1] each token's first scale
    mask_m: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    X_HAS_GROUPS: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M]: the weight's scales times the activations', at column `k`."""
    group = tl.minimum(k, K - 1) // GROUP_SIZE
    weight_scales = tl.load(scales_ptr + rows * tl.cdiv(K, GROUP_SIZE) + group)
    x_scales = tl.load(tl.trans(x_scale_ptrs) + group * X_HAS_GROUPS, tl.trans(mask_m), other=0.0)
    return weight_scales * x_scales
