"""Dequantize tiles of quantized weights to the activations' dtype: `(value - zero) * scale`.

The GEMM kernels do it in registers, with `load_dequantized_tile`. For cuBLAS, a kernel writes a
dequantized copy of the whole weight.

INT4 values come in packs of 32, read as eight int16 words. Nibble p of word j is value 8 * p + j.
MXFP4 has such packs too, and `mxfp4_bits.py` has its arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.gpu import INTERPRETED, architecture
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear import mxfp4_bits
from stepgraph.kernels.linear import weight as weight_formats
from stepgraph.kernels.linear.epilogue import weight_rows
from stepgraph.kernels.linear.weight import Weight

INT4_PACK_SIZE = tl.constexpr(weight_formats.INT4_PACK_SIZE)
SYMMETRIC_ZERO = tl.constexpr(weight_formats.SYMMETRIC_ZERO)


def data_for_tiles(weight: Weight) -> Tensor:
    """`weight.data` as `load_dequantized_tile` reads it: 4-bit values come in int16 words."""
    if weight.bits == 4:
        return weight.data.view(torch.int16)
    return loadable_data(weight)


def loadable_data(weight: Weight) -> Tensor:
    """Triton has no FP8 type before compute capability 8.9, so there `widen` gets the bytes."""
    if weight.format == weight_formats.FP8 and architecture() < 89:
        return weight.data.view(torch.uint8)
    return weight.data


def dequantize_for_cublas(weight: Weight, dtype: torch.dtype) -> Tensor:
    """A temporary [num_rows, in_features] copy. Act-order columns stay in their stored order."""
    if weight.format == weight_formats.UNQUANTIZED:
        return weight.data
    N = weight.num_rows
    K = weight.in_features
    block_n = 16
    block_k = 256
    output = weight.data.new_empty((N, K), dtype=dtype)
    _dequantize[(cdiv(N, block_n), cdiv(K, block_k))](
        weight_ptr=data_for_tiles(weight),
        scales_ptr=weight.scales,
        zeros_ptr=weight.zeros,
        out_ptr=output,
        N=N,
        K=K,
        FORMAT=weight.format,
        GROUP_SIZE=weight.group_size,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return output


@triton.jit
def _dequantize(
    # Pointers
    weight_ptr: tl.tensor,  # [N, K] FP8 or INT8, or [N, K / 4] int16 words of 4-bit values
    scales_ptr: tl.tensor,  # [N, num_groups]
    zeros_ptr: tl.tensor,  # [N, num_groups] zero points, or None
    out_ptr: tl.tensor,  # [N, K]
    # Scalars
    N: tl.tensor,  # the weight's rows
    K: tl.tensor,  # input features
    # Constants
    FORMAT: tl.constexpr,  # a key of `QUANTIZED_BITS`
    GROUP_SIZE: tl.constexpr,  # columns that share a scale
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program dequantizes one [BLOCK_N, BLOCK_K] tile. Grid: (tiles of N, tiles of K)."""
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = weight_rows(offs_n, N, GATED=False)[:, None]
    k_start = tl.program_id(1) * BLOCK_K
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    tile = load_dequantized_tile(
        weight_ptr, scales_ptr, zeros_ptr, rows, k_start, K, FORMAT, GROUP_SIZE, BLOCK_K, DTYPE
    )
    offs_k = k_start + tl.arange(0, BLOCK_K)[None, :]
    out_ptrs = out_ptr + rows * K + offs_k
    tl.store(out_ptrs, tile, mask=offs_k < K)


@triton.jit
def load_dequantized_tile(
    weight_ptr: tl.tensor,  # [N, K] FP8 or INT8, or [N, K / 4] int16 words of 4-bit values
    scales_ptr: tl.tensor,  # [N, num_groups], or None to leave 8-bit values unscaled
    zeros_ptr: tl.tensor,  # [N, num_groups] zero points, or None
    rows: tl.tensor,  # [BLOCK_N, 1]
    k_start: tl.tensor,  # the first column, a multiple of BLOCK_K
    K: tl.tensor,
    FORMAT: tl.constexpr,  # a key of `QUANTIZED_BITS`
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] of the weight in `DTYPE`. Columns past K are zero."""
    IS_4_BIT: tl.constexpr = is_4_bit(FORMAT)
    tl.static_assert(IS_4_BIT or FORMAT == "fp8" or FORMAT == "int8")
    VALUES_PER_WORD: tl.constexpr = 4 if IS_4_BIT else 1
    # Offsets are computed in 16-byte vectors, so that the compiler sees that loads are aligned.
    WORDS_PER_VECTOR: tl.constexpr = 8 if IS_4_BIT else 16
    VALUES_PER_VECTOR: tl.constexpr = VALUES_PER_WORD * WORDS_PER_VECTOR
    first_word = k_start // VALUES_PER_VECTOR * WORDS_PER_VECTOR
    offs_word = first_word + tl.arange(0, BLOCK_K // VALUES_PER_WORD)[None, :]
    words_per_row = K // VALUES_PER_VECTOR * WORDS_PER_VECTOR
    word_ptrs = weight_ptr + rows * words_per_row + offs_word
    words = tl.load(word_ptrs, mask=offs_word < words_per_row, other=0.0)
    if scales_ptr is None:
        return widen(words).to(DTYPE)
    else:
        GROUPS_PER_TILE: tl.constexpr = max(1, BLOCK_K // max(GROUP_SIZE, INT4_PACK_SIZE))
        group_starts = k_start + tl.arange(0, GROUPS_PER_TILE)[None, :] * GROUP_SIZE
        offs_group = rows * tl.cdiv(K, GROUP_SIZE) + group_starts // GROUP_SIZE
        scale_ptrs = scales_ptr + offs_group
        group_mask = group_starts < K
        scales = tl.load(scale_ptrs, mask=group_mask, other=0.0)
        if FORMAT == "mxfp4":
            return mxfp4_bits.dequantize_tile(words, _per_column(scales, BLOCK_K // 4), DTYPE)
        elif FORMAT == "int4":
            zeros = tl.full(offs_group.shape, SYMMETRIC_ZERO, tl.uint8)
            if zeros_ptr is not None:
                zeros = tl.load(zeros_ptr + offs_group, mask=group_mask, other=0)
            return _dequantize_int4(words, scales.to(tl.float32), zeros, DTYPE)
        else:
            values = widen(words)
            if zeros_ptr is not None:
                zeros = tl.load(zeros_ptr + offs_group, mask=group_mask, other=0)
                values -= _per_column(zeros.to(tl.float32), BLOCK_K)
            return (values * _per_column(scales.to(tl.float32), BLOCK_K)).to(DTYPE)


@triton.constexpr_function
def is_4_bit(weight_format: str) -> bool:
    return weight_format in ("int4", "mxfp4")


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """The 8-bit values of `loadable_data`, in float32."""
    if values.dtype == tl.uint8:
        # E4M3's fields, moved to their places in a float16, whose exponent's bias is 8 larger.
        bits = values.to(tl.uint16)
        bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        return values.to(tl.float32)


@triton.jit
def _dequantize_int4(
    words: tl.tensor,  # [BLOCK_N, BLOCK_K / 4] int16
    scales: tl.tensor,  # [BLOCK_N, groups in the tile]
    zeros: tl.tensor,  # [BLOCK_N, groups in the tile]
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K]. For 16-bit dtypes it needs no integer-to-float conversion.

    The last mantissa bit of 128 in bfloat16, and of 1024 in float16, is worth 1. So OR-ing a nibble
    into that base gives the float `base + nibble`, and one addition of `-(base + zero)` removes
    both the base and the zero point.
    """
    BLOCK_N: tl.constexpr = words.shape[0]
    BLOCK_K: tl.constexpr = 4 * words.shape[1]
    # Give each column the word that holds its nibble, and the shift that extracts it.
    packs = tl.reshape(words, (BLOCK_N, BLOCK_K // INT4_PACK_SIZE, 1, 8))
    packs = tl.broadcast_to(packs, (BLOCK_N, BLOCK_K // INT4_PACK_SIZE, 4, 8))
    words = tl.reshape(packs, (BLOCK_N, BLOCK_K))
    shifts = tl.arange(0, BLOCK_K)[None, :] // 8 % 4 * 4
    if INTERPRETED or DTYPE.primitive_bitwidth == 32:
        values = ((words >> shifts) & 15).to(tl.float32) - _per_column(zeros, BLOCK_K)
        return (values * _per_column(scales, BLOCK_K)).to(DTYPE)
    else:
        IS_BF16: tl.constexpr = DTYPE.is_bf16()
        MINUS_BASE_BITS: tl.constexpr = 0xC300 if IS_BF16 else 0xE400
        offsets = (zeros.to(tl.uint16) | MINUS_BASE_BITS).to(DTYPE, bitcast=True)
        column_offsets = _per_column(offsets, BLOCK_K)
        column_scales = _per_column(scales.to(DTYPE), BLOCK_K)
        ASM: tl.constexpr = _dequantize_pair_asm(IS_BF16)
        return tl.inline_asm_elementwise(
            ASM,
            "=r,r,r,r,r,r",
            (words, shifts, column_offsets, column_scales),
            offsets.dtype,
            is_pure=True,
            pack=2,
        )


@triton.constexpr_function
def _dequantize_pair_asm(is_bf16: bool) -> str:
    """PTX that dequantizes two adjacent values at once.

    $0 is the two results, $1 their words, $2 and $3 their shifts (which are equal), $4 their
    offsets and $5 their scales. The `lop3` is `(q & 0x000F000F) | base`, and `nil` is -0.0.
    """
    dtype = "bf16" if is_bf16 else "f16"
    one = "3F80" if is_bf16 else "3C00"
    base = "4300" if is_bf16 else "6400"
    return (
        "{ .reg .b32 q, one, nil; "
        f"mov.b32 one, 0x{one}{one}; "
        "mov.b32 nil, 0x80008000; "
        "shr.u32 q, $1, $2; "
        f"lop3.b32 q, q, 0x000F000F, 0x{base}{base}, 0xEA; "
        f"fma.rn.{dtype}x2 q, q, one, $4; "
        f"fma.rn.{dtype}x2 $0, q, $5, nil; }}"
    )


@triton.jit
def _per_column(per_group: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Repeat each group's value over its columns: [BLOCK_N, groups] to [BLOCK_N, BLOCK_K]."""
    BLOCK_N: tl.constexpr = per_group.shape[0]
    NUM_GROUPS: tl.constexpr = per_group.shape[1]
    repeated = tl.broadcast_to(per_group[:, :, None], (BLOCK_N, NUM_GROUPS, BLOCK_K // NUM_GROUPS))
    return tl.reshape(repeated, (BLOCK_N, BLOCK_K))
