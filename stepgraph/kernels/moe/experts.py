"""Fused MoE: the experts' up and down projections, and the sum over each token's top-k experts.

Both projections give a row for each (token, chosen expert) pair. For a few tokens, each pair is a
GEMV. For more, the pairs are grouped by expert and each projection is one grouped GEMM. The down
projection's epilogue applies its bias and the routing weights, so the last kernel only adds.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.gemv import gemv
from stepgraph.kernels.linear.norm_activation import load_optional
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize import ensure_quantized
from stepgraph.kernels.moe import gemv_mxfp4
from stepgraph.kernels.moe.grouped_gemm import group_by_expert, grouped_gemm
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    addends: tuple[Tensor | None, Tensor | None],
) -> Tensor:
    """`chosen` and `shares` are the top-k expert ids and routing weights, [num_tokens, top_k]."""
    num_tokens, hidden_size = x.shape
    top_k = chosen.shape[1]
    down_quant = down.input_quant
    if down_quant is not None:
        up = up._replace(output_quant=down_quant)
    as_gemv = tiles.experts_run_as_gemvs(num_tokens, up, down)
    up_tiling = tiles.for_experts(x, top_k, up, as_gemv)
    down_tiling = tiles.for_experts(x, top_k, down, as_gemv)
    if isinstance(up_tiling, tiles.GemvTiles):
        assert isinstance(down_tiling, tiles.GemvTiles)
        intermediate = _gemv(x, up, up_tiling, chosen)
        expert_outputs = _gemv(intermediate, down, down_tiling, chosen, shares)
    else:
        assert isinstance(down_tiling, tiles.GemmTiles)
        inputs = ensure_quantized(x, up.input_quant)
        groups = group_by_expert(chosen, num_experts=len(up.weight.data))
        intermediate = grouped_gemm(inputs, up, up_tiling, groups, x.dtype)
        intermediate = ensure_quantized(intermediate, down_quant)
        expert_outputs = grouped_gemm(intermediate, down, down_tiling, groups, x.dtype, shares)

    output = x.new_empty(x.shape)
    block_n = 1024
    _moe_sum[(num_tokens, cdiv(hidden_size, block_n))](
        expert_outputs_ptr=expert_outputs,
        topk_ids_ptr=chosen,
        first_addend_ptr=addends[0],
        second_addend_ptr=addends[1],
        out_ptr=output,
        TOP_K=top_k,
        N=hidden_size,
        BLOCK_N=block_n,
        **pdl_options(),
    )
    return output


def _gemv(
    x: Tensor,
    projection: Projection,
    tiling: tiles.GemvTiles,
    topk_ids: Tensor,
    topk_weights: Tensor | None = None,
) -> Tensor:
    if gemv_mxfp4.supports(x, projection):
        return gemv_mxfp4.gemv_mxfp4(x, projection, topk_ids, topk_weights)
    return gemv(x, projection, tiling, topk_ids=topk_ids, topk_weights=topk_weights)


@triton.jit
def _moe_sum(
    # Pointers
    expert_outputs_ptr: tl.tensor,  # [num_tokens, TOP_K, N] with the routing weights applied
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K] expert ids; the output of -1 is garbage
    first_addend_ptr: tl.tensor,  # [num_tokens, N], or None
    second_addend_ptr: tl.tensor,  # [num_tokens, N], or None
    out_ptr: tl.tensor,  # [num_tokens, N]
    # Constants
    TOP_K: tl.constexpr,
    N: tl.constexpr,  # the hidden size
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program sums BLOCK_N features of one token's addends and expert outputs.

    The order of the sum is fixed, so results are deterministic. Grid: (tokens, tiles of N).
    """
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    offs = token * N + offs_n
    pdl_wait(USE_PDL)

    acc = load_optional(first_addend_ptr, offs, mask, 0.0) + load_optional(
        second_addend_ptr, offs, mask, 0.0
    )
    for k in tl.static_range(TOP_K):
        y = tl.load(expert_outputs_ptr + (token * TOP_K + k) * N + offs_n, mask=mask).to(tl.float32)
        expert = tl.load(topk_ids_ptr + token * TOP_K + k)
        acc += tl.where(expert >= 0, y, 0.0)
    tl.store(out_ptr + offs, acc, mask=mask)
