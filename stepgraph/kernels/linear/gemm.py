"""The portable tensor-core GEMM, with optional split-K.

It computes `x @ weight.T` for `x` [M, K]: M counts tokens, N output features and K input features.
`main_loop.py` multiplies, and the epilogue applies the bias, the activation and the factor.

With split-K, several programs share the K dimension of an output tile so that all SMs have work.
Each writes a float32 partial result, and the caller sums them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.dequantize import data_for_tiles, is_4_bit
from stepgraph.kernels.linear.epilogue import activation_epilogue, weight_rows
from stepgraph.kernels.linear.main_loop import format_constants, gemm_main_loop
from stepgraph.kernels.linear.norm_activation import load_optional
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize import (
    empty_result,
    fused_output_quant,
    quant_arguments,
    store_result,
)
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch
from stepgraph.kernels.tiles import GemmTiles

_PREFETCH_K = tl.constexpr(1024)
"""Columns of each weight row that are prefetched into L2 while the previous kernel still runs."""


def gemm(
    x: Tensor, projection: Projection, tiling: GemmTiles, out_dtype: torch.dtype | None = None
) -> Tensor:
    """[split_k, num_tokens, out_features], in float32 if `split_k` is over 1.

    Split-K needs a projection without an epilogue. For an act-order weight, the columns of `x` must
    be permuted already. For W8A8, `x` must be quantized already, and `out_dtype` given. The result
    is quantized if a tile is wide enough for the projection's `output_quant`.
    """
    weight = projection.weight
    M, x_stride = x.shape
    K = weight.in_features
    N = projection.out_features
    if tiling.split_k > 1:
        out_dtype = torch.float32
    quant = fused_output_quant(projection, tiling.block_n // (1 + projection.gated))
    output = empty_result(x, (tiling.split_k, M, N), out_dtype, quant)
    k_per_split = cdiv(K, tiling.split_k * tiling.block_k) * tiling.block_k
    num_m_tiles = cdiv(M, tiling.block_m)
    num_n_tiles = cdiv(weight.num_rows, tiling.block_n)
    _gemm[(num_m_tiles, tiling.split_k, num_n_tiles)](
        x_ptr=x,
        weight_ptr=data_for_tiles(weight),
        scales_ptr=weight.scales,
        zeros_ptr=weight.zeros,
        bias_ptr=projection.bias,
        out_ptr=output,
        M=M,
        K=K,
        N=N,
        k_per_split=k_per_split,
        factor=projection.factor,
        x_stride=x_stride,
        out_stride=output.shape[2],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        NUM_STAGES=tiling.num_stages,
        NUM_THREADS=32 * tiling.num_warps,
        EVEN_K=k_per_split * tiling.split_k == K,
        ACTIVATION=projection.activation,
        GATED=projection.gated,
        LIMIT=projection.limit,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **format_constants(projection),
        **quant_arguments(quant),
        **pdl_options(),
    )
    return output


@triton.jit(do_not_specialize=["M"])
def _gemm(
    # Pointers. The weight has num_rows = N rows, or 2 * N if GATED.
    x_ptr: tl.tensor,  # [M, x_stride] floats, or quantized activations
    weight_ptr: tl.tensor,  # [num_rows, K]; at 4 bits, K / 4 int16 words
    scales_ptr: tl.tensor,  # [num_rows, num_groups], or None if not quantized
    zeros_ptr: tl.tensor,  # [num_rows, num_groups] zero points, or None
    bias_ptr: tl.tensor,  # [num_rows], or None
    out_ptr: tl.tensor,  # [SPLIT_K, M, out_stride]
    static_scale_ptr: tl.tensor,  # see `store_result`
    # Scalars
    M: tl.tensor,  # tokens
    K: tl.tensor,  # input features
    N: tl.tensor,  # output features
    k_per_split: tl.tensor,  # a multiple of BLOCK_K
    factor: tl.tensor,  # multiplies the result
    # Strides
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    # Constants
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # weight rows in a tile, which give half as many outputs if GATED
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    FORMAT: tl.constexpr,  # the weight's: a key of `WEIGHT_CLASSES`
    GROUP_SIZE: tl.constexpr,  # columns that share a scale
    X_HAS_GROUPS: tl.constexpr,  # see `gemm_main_loop`
    QUANT_GROUP: tl.constexpr,  # see `store_result`
    NUM_THREADS: tl.constexpr,
    EVEN_K: tl.constexpr,  # the splits cover K exactly, so columns need no mask
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,  # see `activate_gated`
    USE_PDL: tl.constexpr,
) -> None:
    """One program multiplies BLOCK_M tokens by BLOCK_N weight rows, over one split of K.

    Grid: (tiles of tokens, SPLIT_K, tiles of weight rows).
    """
    VALUES_PER_WORD: tl.constexpr = 4 if is_4_bit(FORMAT) else 1
    pdl_launch_dependents(USE_PDL)
    split = tl.program_id(1)
    n_start = tl.program_id(2) * BLOCK_N

    # Until `pdl_wait`, `x` may be incomplete. Meanwhile the programs of the first token tile
    # prefetch the start of their weight rows, with each thread asking for one piece of one row.
    if tl.program_id(0) == 0:
        thread = tl.arange(0, NUM_THREADS)
        piece_size = tl.minimum(k_per_split, _PREFETCH_K) // (NUM_THREADS // BLOCK_N)
        piece_start = split * k_per_split + thread // BLOCK_N * piece_size
        piece_row = weight_rows(n_start + thread % BLOCK_N, N, GATED)
        piece_ptrs = weight_ptr + (piece_row * K + piece_start) // VALUES_PER_WORD
        prefetch(piece_ptrs, tl.minimum(piece_size, K - piece_start) // VALUES_PER_WORD, USE_PDL)
    rows = weight_rows(n_start + tl.arange(0, BLOCK_N), N, GATED)[:, None]
    bias = load_optional(bias_ptr, rows, rows >= 0, 0.0)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    if BLOCK_M >= 128:  # only these tiles are used for so many tokens that int32 could overflow
        offs_m = offs_m.to(tl.int64)
    pdl_wait(USE_PDL)

    acc = gemm_main_loop(
        weight_ptr=weight_ptr,
        scales_ptr=scales_ptr,
        zeros_ptr=zeros_ptr,
        order_ptr=None,
        rows=rows,
        x_row_ptrs=x_ptr + offs_m * x_stride,
        mask_m=offs_m < M,
        k_start=split * k_per_split,
        k_length=k_per_split,
        K=K,
        FORMAT=FORMAT,
        GROUP_SIZE=GROUP_SIZE,
        X_HAS_GROUPS=X_HAS_GROUPS,
        BLOCK_K=BLOCK_K,
        NUM_STAGES=NUM_STAGES,
        EVEN_K=EVEN_K,
        EVICTION_POLICY="evict_first" if BLOCK_M < 128 or FORMAT == "unquantized" else "",
    )

    y = activation_epilogue(tl.trans(acc + bias), ACTIVATION, GATED, LIMIT) * factor
    row_ptrs = out_ptr + (split * M + offs_m) * out_stride
    start_n = tl.program_id(2) * y.shape[1]
    store_result(row_ptrs, offs_m < M, y, start_n, N, static_scale_ptr, QUANT_GROUP)
