"""The consumer for quantized weights and few tokens: the weight is the left operand of `wgmma`.

That operand has 64 rows and may be in registers, while the right one may have as few as 16 tokens.
So the accumulator is transposed: [BLOCK_N, BLOCK_M].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.linear.hopper.layer import Operands
from stepgraph.kernels.linear.hopper.main_loop import multiply
from stepgraph.kernels.linear.hopper.output_tiles import (
    OutputTile,
    Problem,
    count_m_tiles,
    count_n_tiles,
    find_tile,
    load_output_rows,
    weight_rows,
)
from stepgraph.kernels.linear.hopper.store import row_major, store_tile
from stepgraph.kernels.linear.hopper.swap_ab_loops import multiply_4_bit, multiply_fp8_groups
from stepgraph.kernels.linear.norm_activation import activate, activate_gated
from stepgraph.kernels.linear.quantize import first_scale_ptrs


@gluon.jit
def consume_swapped(
    problem: Problem,
    ring: gl.tuple,  # of the weight's tiles, with at least 16 rows for each warp
    x_tiles: gl.shared_memory_descriptor,  # one for each of its stages
    operands: Operands,
    LAYER: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    NUM_EXPERTS: gl.constexpr = LAYER.num_experts
    NUM_N_TILES: gl.constexpr = count_n_tiles(LAYER.out_features, LAYER.gated, ring[0].shape[1])
    m_tile_ends = count_m_tiles(problem, NUM_EXPERTS, BLOCK_M)
    num_tiles = gl.max(m_tile_ends, 0) * NUM_N_TILES
    turn = gl.to_tensor(0).to(gl.uint32)
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = find_tile(m_tile_ends, index, NUM_N_TILES, NUM_EXPERTS, BLOCK_M)
        turn = _compute_fewest_rows(problem, ring, x_tiles, operands, tile, turn, LAYER, BLOCK_M)


@gluon.jit
def _compute_fewest_rows(
    problem: Problem,
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    operands: Operands,
    tile: OutputTile,
    turn: gl.tensor,
    LAYER: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> gl.tensor:
    """`_compute`, with BLOCK_M halved while that still covers the expert's remaining pairs.

    Experts' loads differ widely, so no one size suits most of their last tiles.
    """
    if LAYER.min_block_m and LAYER.min_block_m < BLOCK_M:
        if gl.load(problem.counts_ptr + tile.expert) - tile.start_m <= BLOCK_M // 2:
            turn = _compute_fewest_rows(
                problem, ring, x_tiles, operands, tile, turn, LAYER, BLOCK_M // 2
            )
        else:
            turn = _compute(problem, ring, x_tiles, operands, tile, turn, LAYER, BLOCK_M)
    else:
        turn = _compute(problem, ring, x_tiles, operands, tile, turn, LAYER, BLOCK_M)
    return turn


@gluon.jit
def _compute(
    problem: Problem,
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    operands: Operands,
    tile: OutputTile,
    turn: gl.tensor,
    LAYER: gl.constexpr,
    BLOCK_M: gl.constexpr,  # the first of the rows in `x_tiles`
) -> gl.tensor:
    """Multiply, apply the epilogue to and store one tile. Returns the next turn."""
    BLOCK_N: gl.constexpr = ring[0].shape[1]
    N: gl.constexpr = LAYER.out_features
    NUM_EXPERTS: gl.constexpr = LAYER.num_experts
    NUM_WARPS: gl.constexpr = gl.num_warps()
    BITS: gl.constexpr = x_tiles.dtype.primitive_bitwidth
    ACC: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [NUM_WARPS, 1], [16, BLOCK_M, 256 // BITS]
    )
    WIDTH: gl.constexpr = BLOCK_N // 2 if LAYER.gated else BLOCK_N
    OUT_DTYPE: gl.constexpr = operands.out_ptr.dtype.element_ty
    TRANSPOSED: gl.constexpr = (
        gl.zeros((BLOCK_N, BLOCK_M), gl.float32, ACC).permute(1, 0).type.layout
    )
    # Split-K stores float32, of which the accumulator's own layout fills whole sectors.
    STORED: gl.constexpr = TRANSPOSED if LAYER.split_k > 1 else row_major(WIDTH, 8, NUM_WARPS)
    offs_m = gl.arange(0, BLOCK_M, gl.SliceLayout(1, STORED))
    offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, ACC))
    out_ptr = operands.out_ptr + gl.program_id(1) * problem.num_tokens * LAYER.out_stride
    # These loads finish during the multiplications.
    rows = load_output_rows(problem, tile, offs_m, NUM_EXPERTS)
    channels = weight_rows(tile, offs_n, N, LAYER.gated, BLOCK_N)
    if LAYER.has_bias:
        bias = gl.load(operands.bias_ptr + channels).to(gl.float32)
    if LAYER.has_topk_weights:
        topk_weights = gl.load(operands.topk_weights_ptr + gl.maximum(rows, 0))

    acc = gl.zeros((BLOCK_N, BLOCK_M), gl.float32, ACC)
    if BITS == 16:
        acc, turn = multiply_4_bit(ring, x_tiles, turn, acc, operands, channels, LAYER)
    else:
        x_rows = (gl.maximum(rows, 0) // LAYER.x_repeats).to(gl.int64)
        x_row_ptrs = operands.x_ptr + x_rows * LAYER.x_stride
        x_scale_ptrs = first_scale_ptrs(x_row_ptrs, LAYER.in_features)
        weight_scale_ptrs = operands.scales_ptr + channels * LAYER.num_scale_groups
        if LAYER.num_scale_groups > 1:
            acc, turn = multiply_fp8_groups(
                ring, x_tiles, turn, acc, weight_scale_ptrs, x_scale_ptrs, LAYER
            )
        else:
            x_scales = gl.load(x_scale_ptrs)
            weight_scales = gl.load(weight_scale_ptrs)
            acc, turn = multiply(ring, x_tiles, turn, acc, LAYER, None)
            x_scales = gl.convert_layout(x_scales, gl.SliceLayout(0, ACC))
            acc = acc * weight_scales[:, None] * x_scales[None, :]

    if LAYER.has_bias:
        acc += bias[:, None]
    y = acc.permute(1, 0)
    if LAYER.gated:
        pairs = y.reshape(BLOCK_M, 2, WIDTH).permute(0, 2, 1)
        if WIDTH < 16 * NUM_WARPS:  # gate and up rows are in different warps
            pairs = pairs.to(gl.float16 if gl.float16 == OUT_DTYPE else gl.bfloat16)
            pairs = gl.convert_layout(pairs, _with_pairs(STORED)).to(gl.float32)
        gate, up = gl.split(pairs)
        y = activate_gated(gate, up, LAYER.activation, LAYER.limit)
    else:
        y = activate(y, LAYER.activation)
    if LAYER.has_topk_weights:
        topk_weights = gl.convert_layout(topk_weights, gl.SliceLayout(1, y.type.layout))
        y *= (operands.factor * topk_weights)[:, None]
    elif LAYER.has_factor:
        y *= operands.factor
    store_tile(out_ptr, operands.static_scale_ptr, y, rows, tile.n_tile * WIDTH, LAYER)
    return turn


@gluon.constexpr_function
def _with_pairs(layout: gl.BlockedLayout) -> gl.BlockedLayout:
    """With a last dimension of two, which each thread holds whole."""
    return gl.BlockedLayout(
        [*layout.size_per_thread, 2],
        [*layout.threads_per_warp, 1],
        [*layout.warps_per_cta, 1],
        [2, 1, 0],
    )
