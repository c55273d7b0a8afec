"""The producer warpgroup: it copies tiles of the input and of the weight into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from stepgraph.kernels.linear.hopper.output_tiles import (
    BLOCK_K,
    BLOCK_M,
    HALF_N,
    Problem,
    count_m_tiles,
    count_n_tiles,
    find_tile,
    load_output_rows,
)
from stepgraph.kernels.ring_buffer import stage_and_phase, start_copy, wait_until_empty
from stepgraph.kernels.warpgroups import ROW_MAJOR


@gluon.jit
def produce(
    problem: Problem,
    ring: gl.tuple,  # of the weight's tiles
    x_tiles: gl.shared_memory_descriptor,  # one for each of its stages
    x: gl.tensor,  # see the kernel's arguments
    weight_desc: tma.tensor_descriptor,
    # Constants
    K: gl.constexpr,
    N: gl.constexpr,
    NUM_EXPERTS: gl.constexpr,
    X_REPEATS: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """Hopper's TMA cannot gather, so an expert's inputs are copied with `cp.async`."""
    TMA_ROWS: gl.constexpr = 2 * HALF_N + (0 if NUM_EXPERTS else BLOCK_M)
    offs_m = gl.arange(0, BLOCK_M, gl.SliceLayout(1, ROW_MAJOR))
    offs_k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, ROW_MAJOR))[None, :]
    NUM_N_TILES: gl.constexpr = count_n_tiles(N, GATED)
    m_tile_ends = count_m_tiles(problem, NUM_EXPERTS)
    num_tiles = gl.max(m_tile_ends, 0) * NUM_N_TILES
    turn = gl.to_tensor(0).to(gl.uint32)
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = find_tile(m_tile_ends, index, NUM_N_TILES, NUM_EXPERTS)
        # Rows past the weight's end give outputs that are never stored.
        if GATED:
            first_half = tile.expert * 2 * N + tile.n_tile * HALF_N
            second_half = first_half + N
        else:
            first_half = tile.expert * N + tile.n_tile * 2 * HALF_N
            second_half = first_half + HALF_N
        if NUM_EXPERTS:
            x_rows = gl.maximum(load_output_rows(problem, tile, offs_m, NUM_EXPERTS), 0)
            x_ptrs = x + (x_rows // X_REPEATS).to(gl.int64)[:, None] * K + offs_k

        for k in range(0, K, BLOCK_K):
            weight, full = wait_until_empty(ring, turn)
            x_tile = x_tiles.index(stage_and_phase(ring, turn)[0])
            mbarrier.expect(full, 2 * TMA_ROWS * BLOCK_K)  # bytes
            first, second = weight.slice(0, HALF_N), weight.slice(HALF_N, HALF_N)
            tma.async_copy_global_to_shared(weight_desc, [first_half, k], full, first)
            tma.async_copy_global_to_shared(weight_desc, [second_half, k], full, second)
            if NUM_EXPERTS:
                start_copy(x_tile, full, x_ptrs + k, None)
            else:
                tma.async_copy_global_to_shared(x, [tile.start_m, k], full, x_tile)
            turn += 1
    # A thread must not exit before its copies have arrived on their barriers.
    async_copy.commit_group()
    async_copy.wait_group(0)
