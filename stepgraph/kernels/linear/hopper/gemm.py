"""Hopper's persistent, warp-specialized GEMM, for dense layers and for experts.

It does what cuBLAS cannot: apply a gated activation, gather an expert's tokens, and dequantize. In
each program the `producer` warpgroup fills a ring buffer in shared memory, and the others multiply
its tiles. All walk the same `output_tiles`. Long steps in 16 bits or FP8 have two `consumer`s.
4-bit weights, and FP8 in short steps, have a `swap_ab_consumer`.
"""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from stepgraph.kernels.gpu import INTERPRETED, architecture, num_sms
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.dequantize import data_for_tiles
from stepgraph.kernels.linear.expert_groups import ExpertGroups
from stepgraph.kernels.linear.hopper.consumer import consume
from stepgraph.kernels.linear.hopper.group_scales import prefetch_scales
from stepgraph.kernels.linear.hopper.layer import Layer, Operands, as_constants
from stepgraph.kernels.linear.hopper.output_tiles import (
    Problem,
    count_m_tiles,
    count_n_tiles,
    find_tile,
    weight_rows,
)
from stepgraph.kernels.linear.hopper.producer import produce
from stepgraph.kernels.linear.hopper.swap_ab_consumer import consume_swapped
from stepgraph.kernels.linear.hopper.tiles import HopperTiles
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize import empty_result
from stepgraph.kernels.linear.quantize_reference import (
    PER_BLOCK,
    PER_GROUP,
    SCALE_BLOCK,
    ActivationQuant,
)
from stepgraph.kernels.linear.weight import FP8, INT4, MXFP4
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch
from stepgraph.kernels.ring_buffer import allocate_ring, tile_layout
from stepgraph.kernels.warpgroups import WARPGROUP_THREADS

_REGISTERS_PER_SM = 65536
_PREFETCH_BYTES = gl.constexpr(512)
"""Of each weight row. More delays the previous kernel by as much as it saves."""
_cached_tile_layout = functools.cache(tile_layout)  # it is slow to make, and needed at each launch


def supports(x: Tensor, projection: Projection, tiling: HopperTiles, dtype: torch.dtype) -> bool:
    """`x` stands for the input's dtype and alignment. TMA and stores move 16 bytes at a time."""
    weight = projection.weight
    return (
        architecture() == 90
        and not INTERPRETED.value
        and dtype.itemsize == 2
        and _has_consumer(x, projection, tiling)
        and weight.in_features % _k_multiple(projection, tiling) == 0
        and (x.data_ptr() | weight.data.data_ptr() | projection.out_features) % 16 == 0
        and weight.data.is_contiguous()
    )


def _k_multiple(projection: Projection, tiling: HopperTiles) -> int:
    """Only MXFP4 may end inside a tile, as gpt-oss's rows of 2,880 do. It has pairs of groups."""
    if projection.weight.format == MXFP4 and tiling.split_k == 1:
        return 2 * projection.weight.group_size
    return tiling.block_k * tiling.split_k


def _has_consumer(x: Tensor, projection: Projection, tiling: HopperTiles) -> bool:
    weight = projection.weight
    if weight.format == MXFP4:
        return tiling.swap_ab and x.dtype == torch.bfloat16
    if weight.format == INT4:
        # A dense layer's input comes permuted for act-order, but each expert has its own order.
        return tiling.swap_ab and (weight.order is None or weight.data.ndim == 2)
    if not tiling.swap_ab and projection.activation and projection.factor != 1:
        return False
    if weight.scales is None:
        return not tiling.swap_ab
    if weight.format != FP8 or x.dtype != weight.data.dtype:
        return False
    if weight.scales.shape[-1] == 1:
        return True
    if tiling.swap_ab:
        return weight.group_size == SCALE_BLOCK and projection.input_scheme in (
            PER_GROUP,
            PER_BLOCK,
        )
    # Each half of a tile's rows must lie in one block.
    is_aligned = not projection.gated or projection.out_features % SCALE_BLOCK == 0
    return projection.input_scheme == PER_BLOCK and is_aligned


def gemm(
    x: Tensor,
    projection: Projection,
    tiling: HopperTiles,
    dtype: torch.dtype,
    groups: ExpertGroups | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """As the portable `gemm` or, with `groups`, as `grouped_gemm` with a first dimension of 1."""
    weight = projection.weight
    K = weight.in_features
    N = projection.out_features
    num_x_rows, x_stride = x.shape
    if groups is None:
        M = num_x_rows
        num_m_tiles = cdiv(M, tiling.block_m)
    else:
        M = groups.num_pairs
        num_m_tiles = groups.max_m_tiles(tiling.block_m)
    quant = _fused_output_quant(projection, tiling)
    out_dtype = dtype if tiling.split_k == 1 else torch.float32
    output = empty_result(x, (tiling.split_k, M, N), out_dtype, quant)

    layer = Layer(
        in_features=K,
        out_features=N,
        num_experts=0 if groups is None else len(groups.counts),
        split_k=tiling.split_k,
        min_block_m=tiling.min_block_m,
        x_repeats=M // num_x_rows,
        x_stride=x_stride,
        out_stride=output.shape[2],
        activation=projection.activation,
        gated=projection.gated,
        limit=projection.limit,
        weight_format=weight.format,
        group_size=weight.group_size,
        num_scale_groups=0 if weight.scales is None else weight.scales.shape[-1],
        quant_group=0 if quant is None else quant.group_size,
        has_zeros=weight.zeros is not None,
        has_bias=projection.bias is not None,
        has_topk_weights=topk_weights is not None,
        has_factor=projection.factor != 1,
    )
    optional = {
        "scales_ptr": weight.scales,
        "zeros_ptr": weight.zeros,
        "bias_ptr": projection.bias,
        "topk_weights_ptr": topk_weights,
        "static_scale_ptr": quant and quant.static_scale,
        "counts_ptr": groups and groups.counts,
        "pair_ids_ptr": groups and groups.pair_ids,
    }
    words = data_for_tiles(weight)
    row_words = words.shape[-1]
    weight_desc = _describe(words, row_words, tiling.block_n // 2, tiling.block_k * row_words // K)
    num_tiles = num_m_tiles * cdiv(weight.num_rows, tiling.block_n)
    max_programs = num_sms() * tiling.programs_per_sm // tiling.split_k
    num_threads = 32 * tiling.consumer_warps + WARPGROUP_THREADS.value
    _hopper_gemm[(min(num_tiles, max_programs), tiling.split_k)](
        x_desc=weight_desc if groups else _describe(x, K, tiling.block_m, tiling.block_k),
        weight_desc=weight_desc,
        x_ptr=x,
        weight_ptr=words,
        out_ptr=output,
        **{name: output if tensor is None else tensor for name, tensor in optional.items()},
        num_tokens=M if groups is None else groups.pair_ids.shape[1],
        factor=float(projection.factor),
        LAYER=as_constants(layer),
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        NUM_STAGES=tiling.num_stages,
        SWAP_AB=tiling.swap_ab,
        num_warps=tiling.consumer_warps if tiling.swap_ab else 4,
        maxnreg=_REGISTERS_PER_SM // (tiling.programs_per_sm * num_threads) // 8 * 8,  # the mean
        **pdl_options(),
    )
    return output


def _fused_output_quant(projection: Projection, tiling: HopperTiles) -> ActivationQuant | None:
    """The layer's `output_quant`, if `store_tile` can apply it."""
    quant = projection.output_quant
    if quant is None or quant.static_scale is not None:
        return quant
    stores_halves = projection.gated or not tiling.swap_ab
    width = tiling.block_n // (1 + stores_halves)
    # A partial tile has columns past the end, which must not set a group's scale.
    return quant if quant.group_size == width and projection.out_features % width == 0 else None


def _describe(rows: Tensor, num_columns: int, block_rows: int, block_k: int) -> TensorDescriptor:
    """For TMA: the first `num_columns` of a contiguous tensor's rows."""
    stride = rows.shape[-1]
    shape = [rows.numel() // stride, num_columns]
    layout = _cached_tile_layout(8 * rows.itemsize, block_k)
    return TensorDescriptor(rows, shape, [stride, 1], [block_rows, block_k], layout)


@gluon.jit(do_not_specialize=["num_tokens"])
def _hopper_gemm(
    # Descriptors
    x_desc: tma.tensor_descriptor,  # [num_tokens, in_features]; not used for experts
    weight_desc: tma.tensor_descriptor,  # [rows of all experts, words]; int16 words at 4 bits
    # Pointers
    weight_ptr: gl.tensor,
    x_ptr: gl.tensor,  # see `Operands`
    scales_ptr: gl.tensor,
    zeros_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    topk_weights_ptr: gl.tensor,
    out_ptr: gl.tensor,
    static_scale_ptr: gl.tensor,
    counts_ptr: gl.tensor,  # see `Problem`
    pair_ids_ptr: gl.tensor,
    # Scalars
    num_tokens: gl.tensor,
    factor: gl.tensor,
    # Constants
    LAYER: gl.constexpr,
    BLOCK_M: gl.constexpr,  # the rest are those of `HopperTiles`
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    SWAP_AB: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """One program computes one output tile after another, over one split of K.

    Grid: (programs, splits), which all fit on the GPU at once.
    """
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    WORD: gl.constexpr = weight_ptr.dtype.element_ty
    BLOCK_WORDS: gl.constexpr = weight_desc.block_shape[1]
    problem = Problem(counts_ptr, pair_ids_ptr, num_tokens)
    operands = Operands(
        x_ptr, scales_ptr, zeros_ptr, bias_ptr, topk_weights_ptr, out_ptr, static_scale_ptr, factor
    )
    STARTS_EARLY: gl.constexpr = SWAP_AB and not LAYER.num_experts
    if STARTS_EARLY:
        pdl_launch_dependents(USE_PDL)
        ROW_WORDS: gl.constexpr = LAYER.in_features * BLOCK_WORDS // BLOCK_K
        _prefetch_first_tile(problem, weight_ptr, scales_ptr, LAYER, BLOCK_M, BLOCK_N, ROW_WORDS)
    # A stage is a tile of each operand, under one barrier. All TMA copies make one arrival.
    NUM_ARRIVALS: gl.constexpr = 1 + (WARPGROUP_THREADS if LAYER.num_experts else 0)
    NUM_READERS: gl.constexpr = 1 if SWAP_AB else 2
    ring = allocate_ring(WORD, NUM_STAGES, BLOCK_N, BLOCK_WORDS, NUM_READERS, NUM_ARRIVALS)
    X_LAYOUT: gl.constexpr = tile_layout(DTYPE.primitive_bitwidth, BLOCK_K)
    x_tiles = gl.allocate_shared_memory(DTYPE, [NUM_STAGES, BLOCK_M, BLOCK_K], X_LAYOUT)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL and not STARTS_EARLY)

    if SWAP_AB:
        gl.warp_specialize(
            [
                (consume_swapped, (problem, ring, x_tiles, operands, LAYER)),
                (produce, (problem, ring, x_tiles, operands, x_desc, weight_desc, LAYER)),
            ],
            worker_num_warps=[4],
            worker_num_regs=[56 if LAYER.num_experts and BLOCK_M > 32 else 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (problem, ring, x_tiles, operands, LAYER, 0)),
                (consume, (problem, ring, x_tiles, operands, LAYER, 1)),
                (produce, (problem, ring, x_tiles, operands, x_desc, weight_desc, LAYER)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[216, 72],
        )


@gluon.jit
def _prefetch_first_tile(
    problem: Problem,
    weight_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    LAYER: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    ROW_WORDS: gl.constexpr,
) -> None:
    """While the previous kernel runs, bring the start of each row and its scales into L2."""
    NUM_N_TILES: gl.constexpr = count_n_tiles(LAYER.out_features, LAYER.gated, BLOCK_N)
    NUM_WARPS: gl.constexpr = gl.num_warps()
    SPLIT_WORDS: gl.constexpr = ROW_WORDS // LAYER.split_k
    WORD_BITS: gl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth
    COUNT: gl.constexpr = min(SPLIT_WORDS, 8 * _PREFETCH_BYTES // WORD_BITS)
    tile = find_tile(count_m_tiles(problem, 0, BLOCK_M), gl.program_id(0), NUM_N_TILES, 0, BLOCK_M)
    if tile.start_m == 0:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [NUM_WARPS], [0])
        offs_n = gl.arange(0, max(BLOCK_N, 32 * NUM_WARPS), LAYOUT)
        is_row = (offs_n < BLOCK_N).to(gl.int32)
        rows = weight_rows(tile, offs_n, LAYER.out_features, LAYER.gated, BLOCK_N).to(gl.int64)
        prefetch_scales(scales_ptr, tile, LAYER, BLOCK_N)
        row_ptrs = weight_ptr + rows * ROW_WORDS + gl.program_id(1) * SPLIT_WORDS
        prefetch(row_ptrs, is_row * COUNT, True)
