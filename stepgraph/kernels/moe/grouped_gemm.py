"""The grouped GEMM of MoE: one launch multiplies each expert's weight by that expert's tokens.

A *pair* is a token and one of its top-k experts. Its id, `token * top_k + k`, is its row in the
result. `group_by_expert` lists each expert's pairs, and the GEMM gathers its inputs and scatters
its results through those lists, so activations are never permuted in memory.

The host never learns how many pairs an expert has, which lets a CUDA graph hold both kernels. The
grid is sized for the worst case, and each program finds its own expert from the counts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.dequantize import data_for_tiles
from stepgraph.kernels.linear.epilogue import activation_epilogue, weight_rows
from stepgraph.kernels.linear.expert_groups import ExpertGroups
from stepgraph.kernels.linear.hopper import gemm as hopper
from stepgraph.kernels.linear.hopper import tiles as hopper_tiles
from stepgraph.kernels.linear.main_loop import format_constants, gemm_main_loop
from stepgraph.kernels.linear.norm_activation import load_optional
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize import (
    empty_result,
    fused_output_quant,
    quant_arguments,
    store_result,
)
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.tiles import GemmTiles


def group_by_expert(topk_ids: Tensor, num_experts: int) -> ExpertGroups:
    """`topk_ids` is [num_tokens, top_k]. Pairs with expert -1 are in no group."""
    num_tokens, top_k = topk_ids.shape
    counts = topk_ids.new_empty(num_experts)
    pair_ids = topk_ids.new_empty((num_experts, num_tokens))
    is_small = num_tokens <= 128
    _group_by_expert[(num_experts,)](
        topk_ids_ptr=topk_ids,
        counts_ptr=counts,
        pair_ids_ptr=pair_ids,
        num_tokens=num_tokens,
        TOP_K=top_k,
        PADDED_TOP_K=next_power_of_2(top_k),
        BLOCK_M=128 if is_small else 1024,
        num_warps=4 if is_small else 16,
        **pdl_options(),
    )
    return ExpertGroups(counts, pair_ids, top_k)


def grouped_gemm(
    x: Tensor,
    projection: Projection,
    tiling: GemmTiles,
    groups: ExpertGroups,
    dtype: torch.dtype,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """[num_pairs, out_features]. The rows of pairs that are in no group are not written.

    The up projection's `x` has a row for each token. The down projection's has one for each pair,
    and its results are multiplied by `topk_weights` [num_tokens, top_k]. W8A8 is as in `gemm`.
    """
    weight = projection.weight
    num_experts, num_tokens = groups.pair_ids.shape
    num_pairs = num_tokens * groups.top_k
    hopper_tiling = hopper_tiles.for_experts(num_tokens, groups.top_k, projection)
    if hopper_tiling is not None and hopper.supports(x, projection, hopper_tiling, dtype):
        return hopper.gemm(x, projection, hopper_tiling, dtype, groups, topk_weights)[0]

    quant = fused_output_quant(projection, tiling.block_n // (1 + projection.gated))
    output = empty_result(x, (num_pairs, projection.out_features), dtype, quant)
    max_m_tiles = groups.max_m_tiles(tiling.block_m)
    num_n_tiles = cdiv(weight.num_rows, tiling.block_n)
    _grouped_gemm[(max_m_tiles * num_n_tiles,)](
        x_ptr=x,
        weight_ptr=data_for_tiles(weight),
        scales_ptr=weight.scales,
        zeros_ptr=weight.zeros,
        order_ptr=weight.order,
        bias_ptr=projection.bias,
        counts_ptr=groups.counts,
        pair_ids_ptr=groups.pair_ids,
        topk_weights_ptr=topk_weights,
        out_ptr=output,
        num_tokens=num_tokens,
        K=weight.in_features,
        N=projection.out_features,
        factor=projection.factor,
        NUM_EXPERTS=num_experts,
        PADDED_EXPERTS=next_power_of_2(num_experts),
        X_REPEATS=num_pairs // len(x),
        x_stride=x.shape[1],
        out_stride=output.shape[1],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        NUM_STAGES=tiling.num_stages,
        EVEN_K=weight.in_features % tiling.block_k == 0,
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


@triton.jit(do_not_specialize=["num_tokens"])
def _group_by_expert(
    # Pointers
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K]
    counts_ptr: tl.tensor,  # [num_experts] written
    pair_ids_ptr: tl.tensor,  # [num_experts, num_tokens] written
    # Scalars
    num_tokens: tl.tensor,
    # Constants
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,  # rounded up to a power of two
    BLOCK_M: tl.constexpr,  # tokens scanned at a time
    USE_PDL: tl.constexpr,
) -> None:
    """One program scans all tokens, and lists the pairs of one expert. Grid: (experts,)."""
    pdl_launch_dependents(USE_PDL)
    expert = tl.program_id(0)
    offs_k = tl.arange(0, PADDED_TOP_K)[None, :]
    count = 0
    pdl_wait(USE_PDL)
    for m_start in range(0, num_tokens, BLOCK_M):
        offs_m = m_start + tl.arange(0, BLOCK_M)[:, None]
        id_ptrs = topk_ids_ptr + offs_m * TOP_K + offs_k
        topk_ids = tl.load(id_ptrs, mask=(offs_m < num_tokens) & (offs_k < TOP_K), other=-1)
        # A token chooses an expert at most once, so it has one pair here or none (-1).
        pair_ids = tl.max(tl.where(topk_ids == expert, offs_m * TOP_K + offs_k, -1), 1)
        mask = pair_ids >= 0
        found = mask.to(tl.int32)
        list_end_ptr = pair_ids_ptr + expert * num_tokens + count
        tl.store(list_end_ptr + tl.cumsum(found, 0) - 1, pair_ids, mask=mask)
        count += tl.sum(found)
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_gemm(
    # Pointers. An expert's weight has num_rows = N rows, or 2 * N if GATED.
    x_ptr: tl.tensor,  # [num_pairs / X_REPEATS, x_stride] floats, or quantized activations
    weight_ptr: tl.tensor,  # [NUM_EXPERTS, num_rows, K]; at 4 bits, K / 4 int16 words
    scales_ptr: tl.tensor,  # [NUM_EXPERTS, num_rows, scale groups], or None if not quantized
    zeros_ptr: tl.tensor,  # [NUM_EXPERTS, num_rows, scale groups] zero points, or None
    order_ptr: tl.tensor,  # [NUM_EXPERTS, K] act-order permutations, or None
    bias_ptr: tl.tensor,  # [NUM_EXPERTS, num_rows], or None
    counts_ptr: tl.tensor,  # [NUM_EXPERTS] each expert's number of pairs
    pair_ids_ptr: tl.tensor,  # [NUM_EXPERTS, num_tokens] each expert's pairs
    topk_weights_ptr: tl.tensor,  # [num_pairs] routing weights; None for the up projection
    out_ptr: tl.tensor,  # [num_pairs, out_stride]
    static_scale_ptr: tl.tensor,  # see `store_result`
    # Scalars
    num_tokens: tl.tensor,
    K: tl.tensor,  # input features
    N: tl.tensor,  # output features
    factor: tl.tensor,  # multiplies the result
    # Strides
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    # Constants
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,  # rounded up to a power of two
    X_REPEATS: tl.constexpr,  # pairs for each row of `x`: top_k for the up projection, else 1
    BLOCK_M: tl.constexpr,  # pairs in a tile
    BLOCK_N: tl.constexpr,  # weight rows in a tile, which give half as many outputs if GATED
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    FORMAT: tl.constexpr,  # the weight's: a key of `WEIGHT_CLASSES`
    GROUP_SIZE: tl.constexpr,  # columns that share a scale
    X_HAS_GROUPS: tl.constexpr,  # see `gemm_main_loop`
    QUANT_GROUP: tl.constexpr,  # see `store_result`
    EVEN_K: tl.constexpr,  # BLOCK_K divides K, so columns need no mask
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,  # see `activate_gated`
    USE_PDL: tl.constexpr,
) -> None:
    """One program multiplies BLOCK_M of one expert's pairs by BLOCK_N rows of that expert's weight.

    Grid: (most tiles of pairs * tiles of weight rows,). Tiles of pairs are numbered expert after
    expert, and programs past the last one do nothing.
    """
    # The up projection waits for the groups before it lets the down projection launch. So that one
    # may read them at once, and waits only before it reads `x`.
    pdl_wait(USE_PDL and topk_weights_ptr is None)
    pdl_launch_dependents(USE_PDL)
    num_rows = 2 * N if GATED else N
    m_tile = tl.program_id(0) // tl.cdiv(num_rows, BLOCK_N)
    n_tile = tl.program_id(0) % tl.cdiv(num_rows, BLOCK_N)

    # This tile's expert is the number of experts whose tiles all come before it.
    offs_expert = tl.arange(0, PADDED_EXPERTS)
    count_ptrs = counts_ptr + offs_expert
    counts = tl.load(count_ptrs, mask=offs_expert < NUM_EXPERTS, other=0)
    tile_ends = tl.cumsum(tl.cdiv(counts, BLOCK_M), 0)
    is_earlier = tile_ends <= m_tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < NUM_EXPERTS:
        count = tl.load(counts_ptr + expert)
        first_tile = tl.max(tl.where(is_earlier, tile_ends, 0))
        offs_m = (m_tile - first_tile) * BLOCK_M + tl.arange(0, BLOCK_M)
        mask_m = (offs_m < count)[:, None]
        pair_id_ptrs = pair_ids_ptr + expert * num_tokens + offs_m
        pair_ids = tl.load(pair_id_ptrs, mask=offs_m < count, other=0).to(tl.int64)[:, None]
        rows = weight_rows(n_tile * BLOCK_N + tl.arange(0, BLOCK_N), N, GATED)[:, None]
        if order_ptr is not None:
            order_ptr += expert * K
        pdl_wait(USE_PDL and topk_weights_ptr is not None)

        acc = gemm_main_loop(
            weight_ptr=weight_ptr,
            scales_ptr=scales_ptr,
            zeros_ptr=zeros_ptr,
            order_ptr=order_ptr,
            rows=rows + expert * num_rows,
            x_row_ptrs=x_ptr + pair_ids // X_REPEATS * x_stride,
            mask_m=mask_m,
            k_start=0,
            k_length=K,
            K=K,
            FORMAT=FORMAT,
            GROUP_SIZE=GROUP_SIZE,
            X_HAS_GROUPS=X_HAS_GROUPS,
            BLOCK_K=BLOCK_K,
            NUM_STAGES=NUM_STAGES,
            EVEN_K=EVEN_K,
            EVICTION_POLICY="evict_first" if BLOCK_M <= 32 else "",
        )

        if bias_ptr is not None:
            acc += tl.load(bias_ptr + expert * num_rows + rows).to(tl.float32)
        y = activation_epilogue(tl.trans(acc), ACTIVATION, GATED, LIMIT)
        y *= factor * load_optional(topk_weights_ptr, pair_ids, mask_m, 1)
        row_ptrs = out_ptr + pair_ids * out_stride
        store_result(row_ptrs, mask_m, y, n_tile * y.shape[1], N, static_scale_ptr, QUANT_GROUP)
    elif tl.program_id(0) == 0:  # PDL needs some program to wait, even if the step is all padding
        pdl_wait(USE_PDL)
