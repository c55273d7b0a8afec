"""GEMV: a linear layer for a few tokens, without tensor cores.

A program holds BLOCK_N whole rows of the weight in registers, multiplies them by a token's K input
features and sums along K. With PDL it loads those rows while the previous kernel still runs. The
norm before the layer is fused in: every program computes it again for itself. The epilogue applies
the bias, the activation and the factor, and adds the residual.

For MoE there is one GEMV for each (token, chosen expert) pair, on that expert's weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.dequantize import loadable_data
from stepgraph.kernels.linear.epilogue import activation_epilogue, weight_rows
from stepgraph.kernels.linear.gemv_quantized import (
    load_quantized_rows,
    prepare_activations,
    quantized_dot,
)
from stepgraph.kernels.linear.gemv_w8a8 import prepare_w8a8_activations, w8a8_dot, w8a8_words
from stepgraph.kernels.linear.norm_activation import (
    load_norm_weight,
    load_optional,
    normalize_unweighted,
)
from stepgraph.kernels.linear.projection_reference import NO_NORM, RMS_KINDS, Norm, Projection
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.tiles import GemvTiles


def can_fuse_norm(norm: Norm, projection: Projection) -> bool:
    """The quantized kernel fuses only an RMSNorm, and only without act-order."""
    weight = projection.weight
    return weight.format == UNQUANTIZED or (norm.kind in RMS_KINDS and weight.order is None)


def gemv(
    x: Tensor,
    projection: Projection,
    tiling: GemvTiles,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + projection(norm(x))`, as [M, out_features]. M is the number of tokens.

    For MoE, `topk_ids` [num_tokens, top_k] gives the experts and M is num_tokens * top_k. The up
    projection's `x` has a row for each token. The down projection's has one for each pair, and its
    results are multiplied by `topk_weights` [num_tokens, top_k].

    For W8A8, `x` may be floats or quantized activations. The result is never quantized.
    """
    weight = projection.weight
    norm = norm or NO_NORM
    if topk_ids is None:
        M = len(x)
        block_m = M if M <= 2 else 1
    else:
        M = topk_ids.numel()
        block_m = 1
    output = x.new_empty((M, projection.out_features), dtype=out_dtype)
    num_n_programs = cdiv(weight.num_rows, tiling.block_n * tiling.tiles_per_program)
    common_arguments = {
        "x_ptr": x,
        "norm_weight_ptr": norm.gain,
        "bias_ptr": projection.bias,
        "residual_ptr": residual,
        "topk_ids_ptr": topk_ids,
        "topk_weights_ptr": topk_weights,
        "out_ptr": output,
        "eps": norm.eps,
        "factor": projection.factor,
        "N": projection.out_features,
        "K": weight.in_features,
        "BLOCK_M": block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_K": next_power_of_2(weight.in_features),
        "X_REPEATS": M // len(x),
        "NORM": norm.kind,
        "ACTIVATION": projection.activation,
        "GATED": projection.gated,
        "LIMIT": projection.limit,
        "num_warps": tiling.num_warps,
        **pdl_options(),
    }
    if weight.format == UNQUANTIZED:
        _gemv[(num_n_programs, M // block_m)](
            weight_ptr=weight.data, norm_bias_ptr=norm.shift, **common_arguments
        )
    else:
        quant = projection.input_quant
        _gemv_quantized[(num_n_programs, M // block_m)](
            weight_ptr=w8a8_words(weight, output.dtype) if quant else loadable_data(weight),
            scales_ptr=weight.scales,
            zeros_ptr=weight.zeros,
            order_ptr=weight.order,
            input_scale_ptr=projection.input_scale,
            X_STRIDE=x.shape[1],
            X_GROUP_SIZE=quant and (quant.group_size or next_power_of_2(weight.in_features)),
            FORMAT=weight.format,
            GROUP_SIZE=weight.group_size,
            TILES_PER_PROGRAM=tiling.tiles_per_program,
            **common_arguments,
        )
    return output


@triton.jit
def _gemv(
    # Pointers. The weight has num_rows = N rows, or 2 * N if GATED.
    x_ptr: tl.tensor,  # [M / X_REPEATS, K]
    norm_weight_ptr: tl.tensor,  # [K], or None
    bias_ptr: tl.tensor,  # [num_rows] or [num_experts, num_rows], or None
    residual_ptr: tl.tensor,  # [M, N], or None
    topk_ids_ptr: tl.tensor,  # [M] each pair's expert; None unless MoE
    topk_weights_ptr: tl.tensor,  # [M] routing weights; None unless an MoE down projection
    out_ptr: tl.tensor,  # [M, N]
    # Scalars
    eps: tl.tensor,  # the norm's
    factor: tl.tensor,  # multiplies the result, before the residual is added
    # Pointers that differ from those of `_gemv_quantized`
    weight_ptr: tl.tensor,  # [num_rows, K], or [num_experts, num_rows, K]
    norm_bias_ptr: tl.tensor,  # [K], or None
    # Constants
    N: tl.constexpr,  # output features
    K: tl.constexpr,  # input features
    BLOCK_M: tl.constexpr,  # 1 or 2 tokens
    BLOCK_N: tl.constexpr,  # weight rows in a tile, which give half as many outputs if GATED
    BLOCK_K: tl.constexpr,  # K, rounded up to a power of two
    X_REPEATS: tl.constexpr,  # results for each row of `x`: top_k in an MoE up projection, else 1
    NORM: tl.constexpr,  # a `Norm.kind`, or "" for none
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,  # see `activate_gated`
    USE_PDL: tl.constexpr,
) -> None:
    """One program multiplies BLOCK_N whole weight rows by BLOCK_M tokens, one token at a time.

    Grid: (tiles of weight rows, M / BLOCK_M).
    """
    NUM_ROWS: tl.constexpr = 2 * N if GATED else N
    OUTPUTS_PER_TILE: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    expert, factor = _start_program(topk_ids_ptr, topk_weights_ptr, factor, USE_PDL)

    # Load all parameters before waiting for the kernel that writes `x`.
    rows = weight_rows(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), N, GATED)[:, None]
    rows += expert * NUM_ROWS
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    mask_k = offs_k < K
    weight_ptrs = weight_ptr + rows * K + offs_k
    w = tl.load(weight_ptrs, mask=mask_k, other=0.0, eviction_policy="evict_first")
    norm_weight = load_norm_weight(norm_weight_ptr, offs_k, mask_k, NORM)
    norm_bias = load_optional(norm_bias_ptr, offs_k, mask_k, 0.0)
    bias = load_optional(bias_ptr, rows, rows >= 0, 0.0)
    pdl_wait(USE_PDL)

    m_start = tl.program_id(1) * BLOCK_M
    offs_n = tl.program_id(0) * OUTPUTS_PER_TILE + tl.arange(0, OUTPUTS_PER_TILE)[None, :]
    for i in tl.static_range(BLOCK_M):
        m = m_start + i
        offs_out = m * N + offs_n
        residual = load_optional(residual_ptr, offs_out, offs_n < N, 0.0)
        x = tl.load(x_ptr + m // X_REPEATS * K + offs_k, mask=mask_k, other=0.0).to(tl.float32)
        if NORM != "":
            x = normalize_unweighted(x, mask_k, eps, K, NORM) * norm_weight
            if norm_bias_ptr is not None:
                x += norm_bias
        acc = tl.sum(w.to(tl.float32) * x, 1, keep_dims=True) + bias
        y = activation_epilogue(tl.trans(acc), ACTIVATION, GATED, LIMIT) * factor + residual
        out_ptrs = out_ptr + offs_out
        tl.store(out_ptrs, y, mask=offs_n < N)


@triton.jit
def _gemv_quantized(
    # Pointers. The weight has num_rows = N rows, or 2 * N if GATED.
    x_ptr: tl.tensor,  # [M / X_REPEATS, X_STRIDE] floats, or quantized activations
    norm_weight_ptr: tl.tensor,  # [K], or None
    bias_ptr: tl.tensor,  # [num_rows] or [num_experts, num_rows], or None
    residual_ptr: tl.tensor,  # [M, N], or None
    topk_ids_ptr: tl.tensor,  # [M] each pair's expert; None unless MoE
    topk_weights_ptr: tl.tensor,  # [M] routing weights; None unless an MoE down projection
    out_ptr: tl.tensor,  # [M, N]
    input_scale_ptr: tl.tensor,  # [1] W8A8's static scale, or None
    # Scalars
    eps: tl.tensor,  # the norm's
    factor: tl.tensor,  # multiplies the result, before the residual is added
    # Pointers to the weight. For MoE, each has a leading [num_experts] dimension.
    weight_ptr: tl.tensor,  # [num_rows, K]; at 4 bits, K / 8 int32 words
    scales_ptr: tl.tensor,  # [num_rows, num_groups]
    zeros_ptr: tl.tensor,  # [num_rows, num_groups] zero points, or None
    order_ptr: tl.tensor,  # [K] act-order: the column of `x` for each of the weight's, or None
    # Constants
    N: tl.constexpr,  # output features
    K: tl.constexpr,  # input features
    X_STRIDE: tl.constexpr,
    X_GROUP_SIZE: tl.constexpr,  # for W8A8, activations that share a scale; else None
    FORMAT: tl.constexpr,  # the weight's: a key of `QUANTIZED_BITS`
    GROUP_SIZE: tl.constexpr,  # columns that share a scale
    BLOCK_M: tl.constexpr,  # 1 or 2 tokens
    BLOCK_N: tl.constexpr,  # weight rows in a tile, which give half as many outputs if GATED
    BLOCK_K: tl.constexpr,  # K, rounded up to a power of two
    TILES_PER_PROGRAM: tl.constexpr,
    X_REPEATS: tl.constexpr,  # results for each row of `x`: top_k in an MoE up projection, else 1
    NORM: tl.constexpr,  # one of `RMS_KINDS`, or "" for none
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,  # see `activate_gated`
    USE_PDL: tl.constexpr,
) -> None:
    """One program multiplies several tiles of BLOCK_N quantized rows by BLOCK_M tokens.

    Preparing the activations is costly, so a program does it once for all its tiles. It loads the
    next tile while it multiplies the current one. `gemv_quantized.py` and `gemv_w8a8.py` have the
    arithmetic.

    Grid: (tiles of weight rows / TILES_PER_PROGRAM, M / BLOCK_M).
    """
    NUM_ROWS: tl.constexpr = 2 * N if GATED else N
    OUTPUTS_PER_TILE: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    expert, factor = _start_program(topk_ids_ptr, topk_weights_ptr, factor, USE_PDL)

    # Load the first tile before waiting for the kernel that writes `x`.
    expert_start = expert * NUM_ROWS
    offs_tile = tl.arange(0, BLOCK_N)[None, :]
    rows = weight_rows(tl.program_id(0) * BLOCK_N + offs_tile, N, GATED)
    next_tile = load_quantized_rows(
        weight_ptr, scales_ptr, zeros_ptr, expert_start + rows, True, K, BLOCK_K, FORMAT, GROUP_SIZE
    )
    if order_ptr is not None:
        order_ptr += expert * K
    pdl_wait(USE_PDL)

    m_start = tl.program_id(1) * BLOCK_M
    activations = ()
    for i in tl.static_range(BLOCK_M):
        x_row_ptr = x_ptr + (m_start + i) // X_REPEATS * X_STRIDE
        if X_GROUP_SIZE is None:
            prepared = prepare_activations(
                x_row_ptr, order_ptr, norm_weight_ptr, eps, next_tile[0], K, FORMAT, NORM
            )
        else:
            prepared = prepare_w8a8_activations(
                x_row_ptr,
                norm_weight_ptr,
                input_scale_ptr,
                eps,
                next_tile[0],
                K,
                FORMAT,
                X_GROUP_SIZE,
                NORM,
            )
        activations += (prepared,)  # type: ignore[assignment]

    for iteration in tl.range(TILES_PER_PROGRAM, num_stages=1):
        tile_id = tl.program_id(0) + iteration * tl.num_programs(0)
        tile = next_tile
        offs_n = tile_id * OUTPUTS_PER_TILE + tl.arange(0, OUTPUTS_PER_TILE)[None, :]
        bias = load_optional(bias_ptr, expert_start + rows, rows >= 0, 0.0)
        if TILES_PER_PROGRAM > 1:
            rows = weight_rows((tile_id + tl.num_programs(0)) * BLOCK_N + offs_tile, N, GATED)
            has_next = iteration + 1 < TILES_PER_PROGRAM
            next_rows = expert_start + rows
            next_tile = load_quantized_rows(
                weight_ptr,
                scales_ptr,
                zeros_ptr,
                next_rows,
                has_next,
                K,
                BLOCK_K,
                FORMAT,
                GROUP_SIZE,
            )
        for i in tl.static_range(BLOCK_M):
            offs_out = (m_start + i) * N + offs_n
            residual = load_optional(residual_ptr, offs_out, offs_n < N, 0.0)
            if X_GROUP_SIZE is None:
                acc = quantized_dot(tile, activations[i], FORMAT) + bias
            else:
                acc = w8a8_dot(tile, activations[i]) + bias
            y = activation_epilogue(acc, ACTIVATION, GATED, LIMIT)
            out_ptrs = out_ptr + offs_out
            y = y * factor + residual
            tl.store(out_ptrs, y, mask=offs_n < N)


@triton.jit
def _start_program(
    topk_ids_ptr: tl.tensor, topk_weights_ptr: tl.tensor, factor: tl.tensor, USE_PDL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Let the next kernel launch. Returns the expert, and `factor` times its routing weight.

    An MoE up projection must wait for the routing before it knows which weight to load. It waits
    before it lets the down projection launch, so that one may read the routing without waiting.
    """
    pdl_wait(USE_PDL and topk_ids_ptr is not None and topk_weights_ptr is None)
    pdl_launch_dependents(USE_PDL)
    expert = tl.zeros((), tl.int64)
    if topk_ids_ptr is not None:
        # Padding has expert -1. It runs on expert 0, and its result is ignored.
        expert = tl.maximum(tl.load(topk_ids_ptr + tl.program_id(1)), 0).to(tl.int64)
    if topk_weights_ptr is not None:
        factor *= tl.load(topk_weights_ptr + tl.program_id(1))
    return expert, factor
