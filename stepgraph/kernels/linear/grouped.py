"""A grouped linear layer: one GEMM launch for all groups, or cuBLAS for many tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.gpu import has_large_shared_memory
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.dequantize import data_for_tiles, dequantize_for_cublas
from stepgraph.kernels.linear.main_loop import format_constants, gemm_main_loop
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import UNQUANTIZED, Weight
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch

_PREFETCH_BYTES = tl.constexpr(2048)
"""Of each weight row, into L2 while the previous kernel still runs."""


def project_groups(x: Tensor, weight: Weight) -> Tensor:
    num_tokens, num_groups, K = x.shape
    N = weight.num_rows // num_groups
    if weight.order is not None:
        x = x[:, :, weight.order]
    output = x.new_empty((num_tokens, num_groups, N))
    is_quantized = weight.format != UNQUANTIZED
    if x.itemsize > 2 or num_tokens > (256 if is_quantized else 64):
        by_group = dequantize_for_cublas(weight, x.dtype).view(num_groups, N, K)
        torch.bmm(x.transpose(0, 1), by_group.mT, out=output.transpose(0, 1))
        return output.flatten(1)

    block_m = min(64, max(16, next_power_of_2(num_tokens)))
    # With few tokens, narrow tiles put several programs on each SM, which hides dequantizing.
    block_n = 16 if block_m == 16 else 64
    block_k = (256 if block_m == 16 else 128) if has_large_shared_memory() else 64
    _grouped_linear[(cdiv(num_tokens, block_m), cdiv(N, block_n), num_groups)](
        x_ptr=x,
        weight_ptr=data_for_tiles(weight),
        scales_ptr=weight.scales,
        zeros_ptr=weight.zeros,
        out_ptr=output,
        M=num_tokens,
        K=K,
        N=N,
        WORDS_PER_ROW=data_for_tiles(weight).shape[1],
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=2 if block_m == 16 else 4,
        num_stages=4,
        **format_constants(Projection(weight)),
        **pdl_options(),
    )
    return output.flatten(1)


@triton.jit(do_not_specialize=["M"])
def _grouped_linear(
    # Pointers
    x_ptr: tl.tensor,  # [M, groups, K]
    weight_ptr: tl.tensor,  # [groups * N, WORDS_PER_ROW]
    scales_ptr: tl.tensor,  # these two are as in `gemm_main_loop`
    zeros_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [M, groups, N]
    # Sizes
    M: tl.tensor,  # tokens
    K: tl.constexpr,  # a group's input features
    N: tl.constexpr,  # and its output features
    WORDS_PER_ROW: tl.constexpr,
    # Constants
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FORMAT: tl.constexpr,  # these three are from `format_constants`
    GROUP_SIZE: tl.constexpr,
    X_HAS_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes a tile of one group. Grid: (tiles of tokens, tiles of rows, groups)."""
    WORD_BYTES: tl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth // 8
    pdl_launch_dependents(USE_PDL)
    group = tl.program_id(2)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = group * N + tl.minimum(offs_n, N - 1)
    num_words = tl.full((BLOCK_N,), min(WORDS_PER_ROW, _PREFETCH_BYTES // WORD_BYTES), tl.int32)
    prefetch(weight_ptr + rows * WORDS_PER_ROW, num_words, USE_PDL)
    pdl_wait(USE_PDL)

    input_index = offs_m * tl.num_programs(2) + group
    acc = gemm_main_loop(
        weight_ptr=weight_ptr,
        scales_ptr=scales_ptr,
        zeros_ptr=zeros_ptr,
        order_ptr=None,
        rows=rows[:, None],
        x_row_ptrs=x_ptr + input_index * K,
        mask_m=offs_m < M,
        k_start=0,
        k_length=K,
        K=K,
        FORMAT=FORMAT,
        GROUP_SIZE=GROUP_SIZE,
        X_HAS_GROUPS=X_HAS_GROUPS,
        BLOCK_K=BLOCK_K,
        NUM_STAGES=None,
        EVEN_K=K % BLOCK_K == 0,
        EVICTION_POLICY="evict_first",
    )
    out_ptrs = out_ptr + input_index * N + offs_n[None, :]
    tl.store(out_ptrs, tl.trans(acc), (offs_m < M) & (offs_n < N)[None, :])
