"""The producer warpgroup: it copies queries, keys and values into shared memory.

The copies are `cp.async`. For blocks of 16 tokens that measures faster than TMA, and its mask keeps
out unwritten cache, which may hold NaN.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from stepgraph.kernels.attention.hopper.fp8_cache import convert_staged, start_staging
from stepgraph.kernels.attention.hopper.kv_tiles import locate_kv_tile
from stepgraph.kernels.attention.hopper.query_tiles import (
    QueryTile,
    Work,
    count_waves,
    load_member_rows,
    load_tile,
)
from stepgraph.kernels.ring_buffer import fill
from stepgraph.kernels.warpgroups import ROW_MAJOR, WARPGROUP_M


@gluon.jit
def produce(
    work: Work,
    rings: gl.tuple,  # of queries, keys and values
    inputs: gl.tuple,  # the kernel's q_ptr, cache_ptr and block_table_ptr, then its strides
    # Constants
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    QUERY_LEN: gl.constexpr,
    WINDOW: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    """For each query tile, copy its queries, then its keys and values from last to first."""
    q_ring, k_ring, v_ring = rings
    _, cache_ptr, block_table_ptr, _, _, block_table_stride = inputs
    GROUP_SIZE: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    KV_STRIDE: gl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    BLOCK_D: gl.constexpr = k_ring[0].shape[2]
    q_turn = gl.to_tensor(0).to(gl.uint32)
    kv_turn = gl.to_tensor(0).to(gl.uint32)
    for wave in range(count_waves(work)):
        tile = load_tile(work, wave, NUM_HEADS, NUM_KV_HEADS, QUERY_LEN, WINDOW)
        if tile.start_m < tile.end_m:
            q_turn = _copy_queries(
                q_ring, q_turn, work, tile, inputs, GROUP_SIZE, HEAD_DIM, QUERY_LEN
            )
            blocks_ptr = block_table_ptr + tile.slot * block_table_stride
            k_ptr = cache_ptr + tile.kv_head * (BLOCK_SIZE * HEAD_DIM)
            num_kv_tiles = gl.cdiv(tile.kv_end - tile.kv_start, BLOCK_N)
            for step in range(num_kv_tiles):
                start_n = tile.kv_start + (num_kv_tiles - 1 - step) * BLOCK_N
                k_ptrs, mask = locate_kv_tile(
                    k_ptr,
                    blocks_ptr,
                    tile,
                    start_n,
                    BLOCK_N,
                    BLOCK_D,
                    ROW_MAJOR,
                    KV_STRIDE,
                    BLOCK_SIZE,
                    HEAD_DIM,
                )
                fill(k_ring, kv_turn, k_ptrs, mask)
                fill(v_ring, kv_turn, k_ptrs + KV_STRIDE, mask)
                kv_turn += 1
    # A thread must not exit before its copies have arrived on their barriers.
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def produce_from_fp8(
    work: Work,
    rings: gl.tuple,  # of queries, keys and values, all float16
    staging: gl.tuple,  # from `allocate_staging`
    inputs: gl.tuple,  # as in `produce`
    # Constants
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    QUERY_LEN: gl.constexpr,
    WINDOW: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    """`produce` for an FP8 cache. The next tile's copy runs while this one is converted."""
    q_ring, k_ring, v_ring = rings
    k_staging, v_staging = staging
    _, cache_ptr, block_table_ptr, _, _, block_table_stride = inputs
    GROUP_SIZE: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    KV_STRIDE: gl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM
    BLOCK_N: gl.constexpr = k_staging.shape[0]
    q_turn = gl.to_tensor(0).to(gl.uint32)
    kv_turn = gl.to_tensor(0).to(gl.uint32)
    for wave in range(count_waves(work)):
        tile = load_tile(work, wave, NUM_HEADS, NUM_KV_HEADS, QUERY_LEN, WINDOW)
        if tile.start_m < tile.end_m:
            blocks_ptr = block_table_ptr + tile.slot * block_table_stride
            k_ptr = cache_ptr + tile.kv_head * (BLOCK_SIZE * HEAD_DIM)
            v_ptr = k_ptr + KV_STRIDE
            start_n = tile.kv_start + (tile.kv_end - 1 - tile.kv_start) // BLOCK_N * BLOCK_N
            # These come first, because the queries must wait for the previous query tile's end.
            start_staging(
                k_staging, k_ptr, blocks_ptr, tile, start_n, KV_STRIDE, BLOCK_SIZE, HEAD_DIM
            )
            start_staging(
                v_staging, v_ptr, blocks_ptr, tile, start_n, KV_STRIDE, BLOCK_SIZE, HEAD_DIM
            )
            q_turn = _copy_queries(
                q_ring, q_turn, work, tile, inputs, GROUP_SIZE, HEAD_DIM, QUERY_LEN
            )
            while start_n >= tile.kv_start:
                start_n -= BLOCK_N
                convert_staged(k_staging, k_ring, kv_turn)
                start_staging(
                    k_staging, k_ptr, blocks_ptr, tile, start_n, KV_STRIDE, BLOCK_SIZE, HEAD_DIM
                )
                convert_staged(v_staging, v_ring, kv_turn)
                start_staging(
                    v_staging, v_ptr, blocks_ptr, tile, start_n, KV_STRIDE, BLOCK_SIZE, HEAD_DIM
                )
                kv_turn += 1
    async_copy.wait_group(0)  # the last queries' copies must arrive on their barriers


@gluon.jit
def _copy_queries(
    q_ring: gl.tuple,
    q_turn: gl.tensor,
    work: Work,
    tile: QueryTile,
    inputs: gl.tuple,
    # Constants
    GROUP_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    QUERY_LEN: gl.constexpr,
) -> gl.tensor:
    """Start copying each consumer's half of the tile's queries. Returns the next turn."""
    q_ptr, _, _, q_token_stride, q_head_stride, _ = inputs
    offs_d = gl.arange(0, q_ring[0].shape[2], gl.SliceLayout(0, ROW_MAJOR))[None, :]
    for consumer in gl.static_range(2):
        offs_m = gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, ROW_MAJOR))[:, None]
        offs_m += tile.start_m + consumer * WARPGROUP_M
        token = tile.first + offs_m // GROUP_SIZE
        if tile.partial >= 0:
            row = load_member_rows(work, tile, offs_m, QUERY_LEN * GROUP_SIZE)
            token = row * QUERY_LEN + offs_m // GROUP_SIZE % QUERY_LEN
        head = tile.kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
        q_ptrs = q_ptr + token.to(gl.int64) * q_token_stride + head * q_head_stride + offs_d
        fill(q_ring, q_turn, q_ptrs, (offs_m < tile.end_m) & (offs_d < HEAD_DIM))
        q_turn += 1
    return q_turn
