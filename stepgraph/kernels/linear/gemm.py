"""A tensor-core GEMM with optional split-K, for batches so small that reading the weight dominates.

It computes `x @ weight.T` for `x` [M, K]: M counts tokens, N output features and K input features.
The weight's tile is the left operand of `tl.dot`, because tensor cores need that operand to have
many rows and M may be small. So the accumulator is transposed: [BLOCK_N, BLOCK_M].

Quantized weights are dequantized in registers. The epilogue applies the bias, the activation and
the factor. With split-K, several programs share the K dimension of an output tile so that all SMs
have work. Each writes a float32 partial result, and the caller sums them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.dequantize import data_for_tiles, load_dequantized_tile
from stepgraph.kernels.linear.epilogue import activation_epilogue, weight_rows
from stepgraph.kernels.linear.norm_activation import load_optional
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch
from stepgraph.kernels.tiles import GemmTiles

_PREFETCH_K = tl.constexpr(1024)
"""Columns of each weight row that are prefetched into L2 while the previous kernel still runs."""
_PER_CHANNEL = tl.constexpr(2**30)
"""The `GROUP_SIZE` of a weight that has one scale for each row, or no scales."""


def gemm(
    x: Tensor, projection: Projection, tiling: GemmTiles, out_dtype: torch.dtype | None = None
) -> Tensor:
    """[split_k, num_tokens, out_features], in float32 if `split_k` is over 1.

    Split-K needs a projection without an epilogue. For an act-order weight, the columns of `x` must
    be permuted already.
    """
    M, K = x.shape
    N = projection.out_features
    weight = projection.weight
    if tiling.split_k > 1:
        out_dtype = torch.float32
    output = x.new_empty((tiling.split_k, M, N), dtype=out_dtype)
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
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        FORMAT=weight.format,
        GROUP_SIZE=kernel_group_size(weight),
        NUM_THREADS=32 * tiling.num_warps,
        EVEN_K=k_per_split * tiling.split_k == K,
        ACTIVATION=projection.activation,
        GATED=projection.gated,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **pdl_options(),
    )
    return output


def kernel_group_size(weight: Weight) -> int:
    """The `GROUP_SIZE` constant. Weights without groups share one, and so one compiled kernel."""
    return weight.group_size if weight.group_size < weight.in_features else _PER_CHANNEL.value


@triton.jit(do_not_specialize=["M"])
def _gemm(
    # Pointers. The weight has num_rows = N rows, or 2 * N if GATED.
    x_ptr: tl.tensor,  # [M, K]
    weight_ptr: tl.tensor,  # [num_rows, K] floats or FP8, or [num_rows, K / 4] int16 words of INT4
    scales_ptr: tl.tensor,  # [num_rows, num_groups], or None if not quantized
    zeros_ptr: tl.tensor,  # [num_rows, num_groups] INT4 zero points, or None
    bias_ptr: tl.tensor,  # [num_rows], or None
    out_ptr: tl.tensor,  # [SPLIT_K, M, N]
    # Scalars
    M: tl.tensor,  # tokens
    K: tl.tensor,  # input features
    N: tl.tensor,  # output features
    k_per_split: tl.tensor,  # a multiple of BLOCK_K
    factor: tl.tensor,  # multiplies the result
    # Constants
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # weight rows in a tile, which give half as many outputs if GATED
    BLOCK_K: tl.constexpr,
    FORMAT: tl.constexpr,  # the weight's: "unquantized", "fp8" or "int4"
    GROUP_SIZE: tl.constexpr,  # columns that share a scale
    NUM_THREADS: tl.constexpr,
    EVEN_K: tl.constexpr,  # the splits cover K exactly, so columns need no mask
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program multiplies BLOCK_M tokens by BLOCK_N weight rows, over one split of K.

    Grid: (tiles of tokens, SPLIT_K, tiles of weight rows).
    """
    VALUES_PER_WORD: tl.constexpr = 4 if FORMAT == "int4" else 1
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
        x_row_ptrs=x_ptr + offs_m * K,
        mask_m=offs_m < M,
        k_start=split * k_per_split,
        k_length=k_per_split,
        K=K,
        FORMAT=FORMAT,
        GROUP_SIZE=GROUP_SIZE,
        BLOCK_K=BLOCK_K,
        EVEN_K=EVEN_K,
        EVICTION_POLICY="evict_first",
    )

    y = activation_epilogue(tl.trans(acc + bias), ACTIVATION, GATED) * factor
    offs_n = tl.program_id(2) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    out_ptrs = out_ptr + (split * M + offs_m) * N + offs_n
    tl.store(out_ptrs, y, mask=(offs_m < M) & (offs_n < N))


@triton.jit
def gemm_main_loop(
    # The weight
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # None if not quantized
    zeros_ptr: tl.tensor,  # None unless it is asymmetric INT4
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
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,  # for loads of a weight that is not quantized
) -> tl.tensor:
    """The float32 accumulator [BLOCK_N, BLOCK_M], over `k_length` columns from `k_start`."""
    DTYPE: tl.constexpr = x_row_ptrs.dtype.element_ty
    # A per-channel FP8 scale is the same for all of K, so it is applied once, after the loop.
    SCALE_LAST: tl.constexpr = FORMAT == "fp8" and GROUP_SIZE == _PER_CHANNEL
    offs_k = k_start + tl.arange(0, BLOCK_K)[None, :]
    weight_ptrs = weight_ptr + rows * K + offs_k
    x_ptrs = x_row_ptrs + offs_k
    acc = tl.zeros((rows.shape[0], x_row_ptrs.shape[0]), tl.float32)
    for k in range(0, k_length, BLOCK_K):
        mask_k = True if EVEN_K else offs_k + k < K
        if SCALE_LAST:
            w = load_dequantized_tile(
                weight_ptr, None, None, rows, k_start + k, K, FORMAT, 0, BLOCK_K, DTYPE
            )
        elif FORMAT != "unquantized":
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
        elif EVEN_K:
            w = tl.load(weight_ptrs + k, eviction_policy=EVICTION_POLICY)
        else:
            w = tl.load(weight_ptrs + k, mask=mask_k, other=0.0)

        if order_ptr is None:
            x_tile_ptrs = x_ptrs + k
        else:
            x_tile_ptrs = x_row_ptrs + tl.load(order_ptr + offs_k + k, mask=mask_k, other=0)
        x = tl.load(x_tile_ptrs, mask=mask_m & mask_k, other=0.0)
        acc = tl.dot(w, tl.trans(x), acc, input_precision="ieee")
    if SCALE_LAST:
        acc *= tl.load(scales_ptr + rows)
    return acc
