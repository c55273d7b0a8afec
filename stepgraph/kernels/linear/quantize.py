"""Quantizing activations for W8A8: a kernel of its own, and pieces that other kernels fuse.

`quantize_reference.py` describes the layout: each token's row holds its values and then its scales.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear import quantize_reference as reference
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.linear.weight import FP8, INT8
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_MAX_FP8 = tl.constexpr(reference.MAX_VALUES[FP8])
_MAX_INT8 = tl.constexpr(reference.MAX_VALUES[INT8])
_MIN_SCALE = tl.constexpr(reference.MIN_SCALE)
_MAX_BLOCK_N = 2048
"""Columns for one program, unless they share a scale with more."""


def quantize(x: Tensor, quant: ActivationQuant) -> Tensor:
    num_tokens, N = x.shape
    output = quant.empty(x, num_tokens, N)
    block_n = max(min(next_power_of_2(N), _MAX_BLOCK_N), columns_per_scale(quant, N))
    _quantize[(num_tokens, cdiv(N, block_n))](
        x_ptr=x,
        out_ptr=output,
        out_stride=output.stride(0),
        N=N,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 16),
        **quant_arguments(quant),
        **pdl_options(),
    )
    return output


def ensure_quantized(x: Tensor, quant: ActivationQuant | None) -> Tensor:
    """Quantize `x` if there is a `quant`, unless the kernel that wrote it has done so."""
    return x if quant is None or reference.is_quantized(x) else quantize(x, quant)


def fused_output_quant(projection: Projection, tile_width: int) -> ActivationQuant | None:
    """The layer's `output_quant`, if a program with so many output features can apply it."""
    quant = projection.output_quant
    if quant is None or columns_per_scale(quant, projection.out_features) > tile_width:
        return None
    return quant


def empty_result(
    like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None, quant: ActivationQuant | None
) -> Tensor:
    """For `store_result` to fill. `shape` ends in (tokens, features)."""
    if quant is None:
        return like.new_empty(shape, dtype=dtype)
    return quant.empty(like, *shape)


def columns_per_scale(quant: ActivationQuant, num_features: int) -> int:
    """The adjacent columns that one program must hold to quantize them. A power of two."""
    if quant.static_scale is not None:
        return 1
    return quant.group_size or next_power_of_2(num_features)


def quant_arguments(quant: ActivationQuant | None) -> dict[str, Any]:
    """For a kernel that can quantize its result."""
    if quant is None:
        return {"static_scale_ptr": None, "QUANT_GROUP": 0}
    return {"static_scale_ptr": quant.static_scale, "QUANT_GROUP": quant.group_size}


@triton.jit
def _quantize(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, N]
    out_ptr: tl.tensor,  # [num_tokens, out_stride] FP8 or INT8
    static_scale_ptr: tl.tensor,  # [1], or None
    # Strides
    out_stride: tl.tensor,
    # Constants
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    QUANT_GROUP: tl.constexpr,  # columns that share a scale, or 0 for all
    USE_PDL: tl.constexpr,
) -> None:
    """One program quantizes BLOCK_N features of one token. Grid: (tokens, tiles of N)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.full((1, 1), tl.program_id(0), tl.int64)
    start_n = tl.program_id(1) * BLOCK_N
    offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
    pdl_wait(USE_PDL)
    x = tl.load(x_ptr + token * N + offs_n, mask=offs_n < N, other=0.0)
    row_ptr = out_ptr + token * out_stride
    store_result(row_ptr, token >= 0, x, start_n, N, static_scale_ptr, QUANT_GROUP)


@triton.jit
def store_result(
    row_ptrs: tl.tensor,  # [BLOCK_M, 1] the start of each token's row
    mask_m: tl.tensor,  # [BLOCK_M, 1]
    y: tl.tensor,  # [BLOCK_M, BLOCK_N]; at least `columns_per_scale` wide
    start_n: tl.tensor,  # the first column, a multiple of BLOCK_N
    N: tl.tensor,  # features in a row
    static_scale_ptr: tl.tensor,  # [1], or None
    QUANT_GROUP: tl.constexpr,  # columns that share a scale, or 0 for all
) -> None:
    """Store a tile of activations. If the rows are of 8 bits, quantize it and store its scales."""
    DTYPE: tl.constexpr = row_ptrs.dtype.element_ty
    BLOCK_N: tl.constexpr = y.shape[1]
    offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
    if DTYPE.primitive_bitwidth == 8:
        NUM_GROUPS: tl.constexpr = BLOCK_N // QUANT_GROUP if QUANT_GROUP else 1
        static_scale = None if static_scale_ptr is None else tl.load(static_scale_ptr)
        y = tl.where(offs_n < N, y.to(tl.float32), 0.0)
        y, scales = quantize_tile(y, static_scale, NUM_GROUPS, DTYPE)
        if QUANT_GROUP:
            offs_group = start_n // QUANT_GROUP + tl.arange(0, NUM_GROUPS)[None, :]
            group_mask = mask_m & (offs_group * QUANT_GROUP < N)
            tl.store(first_scale_ptrs(row_ptrs, N) + offs_group, scales, mask=group_mask)
        else:
            tl.store(first_scale_ptrs(row_ptrs, N), scales, mask=mask_m & (start_n == 0))
    tl.store(row_ptrs + offs_n, y, mask=mask_m & (offs_n < N))


@triton.jit
def quantize_tile(
    y: tl.tensor,  # [BLOCK_M, BLOCK_N] float32
    static_scale: tl.tensor,  # or None
    NUM_GROUPS: tl.constexpr,  # of columns that share a scale
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The values, and their scales [BLOCK_M, NUM_GROUPS]."""
    BLOCK_M: tl.constexpr = y.shape[0]
    BLOCK_N: tl.constexpr = y.shape[1]
    groups = tl.reshape(y, (BLOCK_M, NUM_GROUPS, BLOCK_N // NUM_GROUPS))
    if static_scale is None:
        scales = dynamic_scale(tl.max(tl.abs(groups), 2), DTYPE)
    else:
        scales = tl.full((BLOCK_M, NUM_GROUPS), static_scale, tl.float32)
    values = round_to(groups * reciprocal(scales)[:, :, None], DTYPE)
    return tl.reshape(values, (BLOCK_M, BLOCK_N)), scales


@triton.jit
def first_scale_ptrs(row_ptrs: tl.tensor, N: tl.tensor) -> tl.tensor:
    """Where the scales begin, in rows of N quantized features."""
    return (row_ptrs + N).to(tl.pointer_type(tl.float32))


@triton.jit
def dynamic_scale(largest: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The scale that maps the magnitude `largest` to the largest value of DTYPE."""
    return tl.maximum(largest * (1 / (_MAX_INT8 if DTYPE.is_int() else _MAX_FP8)), _MIN_SCALE)


@triton.jit
def reciprocal(scales: tl.tensor) -> tl.tensor:
    """Correctly rounded, as the reference's is. `1 / scales` is only approximate."""
    return tl.div_rn(1.0, scales)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest FP8 or INT8 value, with ties to even.

    Adding 1.5 * 2^23 * step to a float32, and taking it away again, rounds to a multiple of step.
    """
    if DTYPE.is_int():
        x = tl.clamp(x, -_MAX_INT8, _MAX_INT8) + 1.5 * 2**23 - 1.5 * 2**23
    elif INTERPRETED:  # its conversion neither saturates nor carries into the exponent
        x = tl.clamp(x, -_MAX_FP8, _MAX_FP8)
        power_of_2 = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power_of_2, 2.0**-6) * (1.5 * 2**20)
        x = x + shift - shift
    return x.to(DTYPE)
