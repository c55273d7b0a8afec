"""A consumer warpgroup: it multiplies 64 of a tile's rows, and applies the epilogue to them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from stepgraph.kernels.linear.hopper.output_tiles import (
    BLOCK_K,
    HALF_N,
    Problem,
    count_m_tiles,
    count_n_tiles,
    find_tile,
    load_output_rows,
)
from stepgraph.kernels.linear.norm_activation import activate
from stepgraph.kernels.ring_buffer import release, stage_and_phase, wait_until_full
from stepgraph.kernels.warpgroups import ROW_MAJOR, WARPGROUP_M

_ACC_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * HALF_N.value, 16]))


@gluon.jit
def consume(
    problem: Problem,
    ring: gl.tuple,  # of the weight's tiles
    x_tiles: gl.shared_memory_descriptor,  # one for each of its stages
    outputs: gl.tuple,  # the kernel's out_ptr, topk_weights_ptr and factor
    # Constants
    K: gl.constexpr,
    N: gl.constexpr,
    NUM_EXPERTS: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    MUL_ROUTED_WEIGHT: gl.constexpr,
    CONSUMER: gl.constexpr,  # 0 or 1: which half of each tile's rows is this one's
) -> None:
    out_ptr, topk_weights_ptr, factor = outputs
    offs_m = CONSUMER * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, ROW_MAJOR))
    acc_offs_m = CONSUMER * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, _ACC_LAYOUT))
    NUM_N_TILES: gl.constexpr = count_n_tiles(N, GATED)
    m_tile_ends = count_m_tiles(problem, NUM_EXPERTS)
    num_tiles = gl.max(m_tile_ends, 0) * NUM_N_TILES
    turn = gl.to_tensor(0).to(gl.uint32)
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        # These loads finish during the multiplications.
        tile = find_tile(m_tile_ends, index, NUM_N_TILES, NUM_EXPERTS)
        rows = load_output_rows(problem, tile, offs_m, NUM_EXPERTS)
        if MUL_ROUTED_WEIGHT:
            pair_ids = load_output_rows(problem, tile, acc_offs_m, NUM_EXPERTS)
            topk_weights = gl.load(topk_weights_ptr + pair_ids, pair_ids >= 0, 0.0)

        acc, turn = _multiply(ring, x_tiles, turn, K, CONSUMER)

        if MUL_ROUTED_WEIGHT:
            acc *= (factor * topk_weights)[:, None]
        first, second = gl.split(acc.reshape(WARPGROUP_M, 2, HALF_N).permute(0, 2, 1))
        if GATED:
            _store(out_ptr, _activate(first, ACTIVATION) * second, rows, tile.n_tile * HALF_N, N)
        else:
            _store(out_ptr, first, rows, 2 * tile.n_tile * HALF_N, N)
            _store(out_ptr, second, rows, (2 * tile.n_tile + 1) * HALF_N, N)


@gluon.jit
def _multiply(
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    turn: gl.tensor,
    K: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """One tile's float32 accumulator, and the next turn."""
    acc = gl.zeros((WARPGROUP_M, 2 * HALF_N), gl.float32, _ACC_LAYOUT)
    for k in range(0, K, BLOCK_K):
        weight = wait_until_full(ring, turn)
        x = x_tiles.index(stage_and_phase(ring, turn)[0]).slice(CONSUMER * WARPGROUP_M, WARPGROUP_M)
        acc = warpgroup_mma(x, weight.permute((1, 0)), acc, is_async=True)
        acc = warpgroup_mma_wait(1, [acc])  # for the previous turn's
        release(ring, turn - 1, k > 0)
        turn += 1
    acc = warpgroup_mma_wait(0, [acc])
    release(ring, turn - 1)
    return acc, turn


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


@gluon.jit
def _store(
    out_ptr: gl.tensor, y: gl.tensor, rows: gl.tensor, start_n: gl.tensor, N: gl.constexpr
) -> None:
    offs_n = start_n + gl.arange(0, HALF_N, gl.SliceLayout(0, ROW_MAJOR))[None, :]
    y = gl.convert_layout(y.to(out_ptr.dtype.element_ty), ROW_MAJOR)
    mask = (rows >= 0)[:, None] & (offs_n < N)
    gl.store(out_ptr + rows.to(gl.int64)[:, None] * N + offs_n, y, mask)
