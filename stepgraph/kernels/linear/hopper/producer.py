"""The producer warpgroup: it copies tiles of the input and of the weight into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from stepgraph.kernels.linear.hopper.group_scales import prefetch_scales
from stepgraph.kernels.linear.hopper.layer import Operands
from stepgraph.kernels.linear.hopper.output_tiles import (
    Problem,
    count_m_tiles,
    count_n_tiles,
    find_tile,
    first_weight_rows,
    load_output_rows,
)
from stepgraph.kernels.linear.hopper.store import row_major
from stepgraph.kernels.ring_buffer import stage_and_phase, start_copy, wait_until_empty


@gluon.jit
def produce(
    problem: Problem,
    ring: gl.tuple,  # of the weight's tiles
    x_tiles: gl.shared_memory_descriptor,  # one for each of its stages
    operands: Operands,
    x_desc: tma.tensor_descriptor,  # see the kernel's arguments
    weight_desc: tma.tensor_descriptor,
    LAYER: gl.constexpr,
) -> None:
    """Hopper's TMA cannot gather, so an expert's inputs are copied with `cp.async`."""
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    BLOCK_K: gl.constexpr = x_tiles.shape[2]
    BLOCK_N: gl.constexpr = ring[0].shape[1]
    HALF_N: gl.constexpr = BLOCK_N // 2
    NUM_EXPERTS: gl.constexpr = LAYER.num_experts
    NUM_N_TILES: gl.constexpr = count_n_tiles(LAYER.out_features, LAYER.gated, BLOCK_N)
    K_PER_SPLIT: gl.constexpr = LAYER.in_features // LAYER.split_k
    VALUES_PER_WORD: gl.constexpr = BLOCK_K // ring[0].shape[2]
    X_BYTES: gl.constexpr = 0 if NUM_EXPERTS else x_desc.block_type.nbytes
    LAYOUT: gl.constexpr = row_major(BLOCK_K, 128 // x_tiles.dtype.primitive_bitwidth, 4)
    k_start = gl.program_id(1) * K_PER_SPLIT
    offs_m = gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))
    offs_k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :]
    m_tile_ends = count_m_tiles(problem, NUM_EXPERTS, BLOCK_M)
    num_tiles = gl.max(m_tile_ends, 0) * NUM_N_TILES
    turn = gl.to_tensor(0).to(gl.uint32)
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = find_tile(m_tile_ends, index, NUM_N_TILES, NUM_EXPERTS, BLOCK_M)
        first_half, second_half = first_weight_rows(tile, LAYER.out_features, LAYER.gated, BLOCK_N)
        prefetch_scales(operands.scales_ptr, tile, LAYER, BLOCK_N)
        if NUM_EXPERTS:
            rows = load_output_rows(problem, tile, offs_m, NUM_EXPERTS)
            x_rows = (gl.maximum(rows, 0) // LAYER.x_repeats).to(gl.int64)
            x_ptrs = operands.x_ptr + x_rows[:, None] * LAYER.x_stride + offs_k

        for k in range(k_start, k_start + K_PER_SPLIT, BLOCK_K):
            weight, full = wait_until_empty(ring, turn)
            x_tile = x_tiles.index(stage_and_phase(ring, turn)[0])
            mbarrier.expect(full, 2 * weight_desc.block_type.nbytes + X_BYTES)
            word = k // VALUES_PER_WORD
            first, second = weight.slice(0, HALF_N), weight.slice(HALF_N, HALF_N)
            tma.async_copy_global_to_shared(weight_desc, [first_half, word], full, first)
            tma.async_copy_global_to_shared(weight_desc, [second_half, word], full, second)
            if NUM_EXPERTS:
                mask = (rows >= 0)[:, None] if LAYER.min_block_m else None
                if K_PER_SPLIT % BLOCK_K:  # as TMA does, fill with zeros past a row's end
                    mask = (rows >= 0)[:, None] & (offs_k + k < K_PER_SPLIT)
                start_copy(x_tile, full, x_ptrs + k, mask)
            else:
                tma.async_copy_global_to_shared(x_desc, [tile.start_m, k], full, x_tile)
            turn += 1
    # A thread must not exit before its copies have arrived on their barriers.
    async_copy.commit_group()
    async_copy.wait_group(0)
