"""A consumer warpgroup: it multiplies 64 of a tile's rows, and applies the epilogue to them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from stepgraph.kernels.linear.hopper.layer import Operands
from stepgraph.kernels.linear.hopper.main_loop import multiply, start_multiplying
from stepgraph.kernels.linear.hopper.output_tiles import (
    Problem,
    count_m_tiles,
    count_n_tiles,
    find_tile,
    first_weight_rows,
    load_output_rows,
    weight_rows,
)
from stepgraph.kernels.linear.hopper.store import row_major, store_tile
from stepgraph.kernels.linear.norm_activation import activate, gate_operands
from stepgraph.kernels.linear.quantize import first_scale_ptrs
from stepgraph.kernels.ring_buffer import release
from stepgraph.kernels.warpgroups import WARPGROUP_M

_MIN_BLOCK_SCALE = gl.constexpr(1e-28)
"""A sum is held in units of a block's scale, and must stay finite if that scale is 0."""


@gluon.jit
def consume(
    problem: Problem,
    ring: gl.tuple,  # of the weight's tiles
    x_tiles: gl.shared_memory_descriptor,  # one for each of its stages
    operands: Operands,
    # Constants
    LAYER: gl.constexpr,
    CONSUMER: gl.constexpr,  # 0 or 1: which half of each tile's rows is this one's
) -> None:
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    BLOCK_N: gl.constexpr = ring[0].shape[1]
    N: gl.constexpr = LAYER.out_features
    NUM_EXPERTS: gl.constexpr = LAYER.num_experts
    NUM_N_TILES: gl.constexpr = count_n_tiles(N, LAYER.gated, BLOCK_N)
    INSTRUCTION_K: gl.constexpr = x_tiles.shape[2] // 4
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, INSTRUCTION_K])
    PER_THREAD: gl.constexpr = 128 // operands.out_ptr.dtype.element_ty.primitive_bitwidth
    STORED: gl.constexpr = row_major(BLOCK_N // 2, PER_THREAD, 4)
    offs_m = CONSUMER * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, STORED))
    acc_offs_m = CONSUMER * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, ACC))
    # Until the epilogue, a value for each column takes two registers this way rather than 64.
    offs_n = gl.arange(0, BLOCK_N, gl.BlockedLayout([2], [32], [4], [0]))
    m_tile_ends = count_m_tiles(problem, NUM_EXPERTS, BLOCK_M)
    num_tiles = gl.max(m_tile_ends, 0) * NUM_N_TILES
    turn = gl.to_tensor(0).to(gl.uint32)
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        # These loads finish during the multiplications.
        tile = find_tile(m_tile_ends, index, NUM_N_TILES, NUM_EXPERTS, BLOCK_M)
        rows = load_output_rows(problem, tile, offs_m, NUM_EXPERTS)
        acc_rows = gl.maximum(load_output_rows(problem, tile, acc_offs_m, NUM_EXPERTS), 0)
        channels = weight_rows(tile, offs_n, N, LAYER.gated, BLOCK_N)
        x_row_ptrs = operands.x_ptr + (acc_rows // LAYER.x_repeats).to(gl.int64) * LAYER.x_stride
        x_scale_ptrs = first_scale_ptrs(x_row_ptrs, LAYER.in_features)
        if LAYER.has_topk_weights:
            topk_weights = gl.load(operands.topk_weights_ptr + acc_rows)
        if LAYER.has_bias:
            bias = gl.load(operands.bias_ptr + channels).to(gl.float32)

        acc = gl.zeros((WARPGROUP_M, BLOCK_N), gl.float32, ACC)
        if LAYER.num_scale_groups > 1:
            first_rows = first_weight_rows(tile, N, LAYER.gated, BLOCK_N)
            last_row = (tile.expert + 1) * (2 * N if LAYER.gated else N) - 1
            scale_ptrs = (
                x_scale_ptrs,
                operands.scales_ptr + first_rows[0] * LAYER.num_scale_groups,
                operands.scales_ptr + gl.minimum(first_rows[1], last_row) * LAYER.num_scale_groups,
            )
            acc, turn = _multiply_blocks(ring, x_tiles, turn, acc, scale_ptrs, LAYER, CONSUMER)
        elif LAYER.num_scale_groups == 1:
            x_scales = gl.load(x_scale_ptrs)
            weight_scales = gl.load(operands.scales_ptr + channels)
            acc, turn = multiply(ring, x_tiles, turn, acc, LAYER, CONSUMER)
            acc = acc * x_scales[:, None] * _as_row(weight_scales, ACC)
        else:
            acc, turn = multiply(ring, x_tiles, turn, acc, LAYER, CONSUMER)

        if LAYER.has_bias:
            acc += _as_row(bias, ACC)
        if LAYER.has_topk_weights:
            acc *= (operands.factor * topk_weights)[:, None]
        elif LAYER.has_factor:
            acc *= operands.factor
        first, second = gl.split(acc.reshape(WARPGROUP_M, 2, BLOCK_N // 2).permute(0, 2, 1))
        if LAYER.gated:
            gate, up = gate_operands(first, second, LAYER.activation, LAYER.limit)
            _store(operands, _activate(gate, LAYER.activation) * up, rows, tile.n_tile, LAYER)
        else:
            _store(operands, _activate(first, LAYER.activation), rows, 2 * tile.n_tile, LAYER)
            _store(operands, _activate(second, LAYER.activation), rows, 2 * tile.n_tile + 1, LAYER)


@gluon.jit
def _multiply_blocks(
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    turn: gl.tensor,
    acc: gl.tensor,  # zeros
    scale_ptrs: gl.tuple,  # the first scale of each token, and of each half of the weight's rows
    LAYER: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """`multiply`, with scales that change at every turn.

    There are no registers for a second accumulator. So the one is kept in units of the current
    scales, and is rescaled between turns, while the other consumer has the tensor cores.
    """
    BLOCK_N: gl.constexpr = ring[0].shape[1]
    ACC: gl.constexpr = acc.type.layout
    is_first_half = gl.arange(0, BLOCK_N, gl.SliceLayout(0, ACC))[None, :] < BLOCK_N // 2
    first, second = _block_scales(_load_scales(scale_ptrs, 0, LAYER))
    upcoming = _load_scales(scale_ptrs, 1, LAYER)
    for group in range(LAYER.num_scale_groups):
        acc = start_multiplying(ring, x_tiles, turn, acc, CONSUMER)
        next_first, next_second = _block_scales(upcoming)
        upcoming = _load_scales(scale_ptrs, group + 2, LAYER)
        first_ratio = (first / next_first)[:, None]
        second_ratio = (second / next_second)[:, None]
        acc = warpgroup_mma_wait(0, [acc])
        release(ring, turn)
        acc *= gl.where(is_first_half, first_ratio, second_ratio)
        first = next_first
        second = next_second
        turn += 1
    return acc, turn


@gluon.jit
def _load_scales(scale_ptrs: gl.tuple, group: gl.tensor, LAYER: gl.constexpr) -> gl.tuple:
    """They are 1 past the last group, so the last rescaling gives the result itself."""
    exists = group < LAYER.num_scale_groups
    return (
        gl.load(scale_ptrs[0] + group, exists, 1.0),
        gl.load(scale_ptrs[1] + group, exists, 1.0),
        gl.load(scale_ptrs[2] + group, exists, 1.0),
    )


@gluon.jit
def _block_scales(scales: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """Each token's scale times that of each half of the weight's rows."""
    first = scales[0] * scales[1]
    second = scales[0] * scales[2]
    return _away_from_zero(first), _away_from_zero(second)


@gluon.jit
def _away_from_zero(scales: gl.tensor) -> gl.tensor:
    return gl.where(gl.abs(scales) < _MIN_BLOCK_SCALE, _MIN_BLOCK_SCALE, scales)


@gluon.jit
def _as_row(per_column: gl.tensor, ACC: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(per_column, gl.SliceLayout(0, ACC))[None, :]


@gluon.jit
def _store(
    operands: Operands, y: gl.tensor, rows: gl.tensor, half: gl.tensor, LAYER: gl.constexpr
) -> None:
    """`half` counts halves of tiles along the output features."""
    store_tile(operands.out_ptr, operands.static_scale_ptr, y, rows, half * y.shape[1], LAYER)


@gluon.jit
def _activate(x: gl.tensor, ACTIVATION: gl.constexpr) -> gl.tensor:
    """The tensor cores wait meanwhile, so SiLU skips the care that Triton takes of denormals."""
    if ACTIVATION == "silu":
        return x * gl.inline_asm_elementwise(
            "{ ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0; }",
            "=f,f",
            [x * -1.4426950408889634],  # log2(e)
            gl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        return activate(x, ACTIVATION)
