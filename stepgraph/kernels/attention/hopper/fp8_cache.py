"""What Hopper's prefill kernel does differently with an FP8 cache: it multiplies in float16.

The producer copies a tile of keys or values into a staging buffer. One tile later it converts them
in registers, and stores them in the ring that the consumers read. FP8 converts to float16 in one
instruction for two elements, and to bfloat16 in four, so bfloat16 queries become float16 too.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from stepgraph.kernels.attention.hopper.kv_tiles import locate_kv_tile
from stepgraph.kernels.attention.hopper.query_tiles import QueryTile
from stepgraph.kernels.ring_buffer import wait_until_empty
from stepgraph.kernels.warpgroups import ROW_MAJOR

MAX_HEAD_DIM = 128
"""Larger heads leave no shared memory for the staging buffers."""
_CHUNK_ELEMENTS = gl.constexpr(4096)
"""Converted at once: 32 for each thread, which fit in the producer's few registers."""


@gluon.constexpr_function
def _whole_rows(per_thread: int, block_d: int) -> gl.BlockedLayout:
    """A warp takes whole rows, which avoids bank conflicts without a swizzle."""
    threads_per_row = block_d // per_thread
    return gl.BlockedLayout(
        [1, per_thread], [32 // threads_per_row, threads_per_row], [4, 1], [1, 0]
    )


@gluon.jit
def allocate_staging(DTYPE: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_D: gl.constexpr) -> gl.tuple:
    """A buffer for keys and one for values. Only the producer uses them."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(vec=16, per_phase=1, max_phase=1, order=[1, 0])
    return (
        gl.allocate_shared_memory(DTYPE, [BLOCK_N, BLOCK_D], LAYOUT),
        gl.allocate_shared_memory(DTYPE, [BLOCK_N, BLOCK_D], LAYOUT),
    )


@gluon.jit
def start_staging(
    staging: gl.shared_memory_descriptor,  # [BLOCK_N, BLOCK_D]
    head_cache_ptr: gl.tensor,  # the KV head's keys, or its values, in block 0
    blocks_ptr: gl.tensor,  # [max_blocks] the sequence's entry in the block table
    tile: QueryTile,
    start_n: gl.tensor,  # below `tile.kv_start` if no tile of keys is left
    # Constants
    KV_STRIDE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
) -> None:
    """Start copying a tile. `convert_staged` counts groups, so it commits even an empty one."""
    LAYOUT: gl.constexpr = _whole_rows(16, staging.shape[1])
    if start_n >= tile.kv_start:
        pointers, mask = locate_kv_tile(
            head_cache_ptr,
            blocks_ptr,
            tile,
            start_n,
            staging.shape[0],
            staging.shape[1],
            LAYOUT,
            KV_STRIDE,
            BLOCK_SIZE,
            HEAD_DIM,
        )
        async_copy.async_copy_global_to_shared(staging, pointers, mask, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def convert_staged(staging: gl.shared_memory_descriptor, ring: gl.tuple, turn: gl.tensor) -> None:
    """Fill the turn's stage from `staging`, which may then be overwritten.

    Keys and values alternate, so only the other buffer's group of copies is newer than this one's.
    """
    BLOCK_N: gl.constexpr = staging.shape[0]
    BLOCK_D: gl.constexpr = staging.shape[1]
    CHUNK_N: gl.constexpr = _CHUNK_ELEMENTS // BLOCK_D
    converted, full = wait_until_empty(ring, turn)
    async_copy.wait_group(1)
    tl.debug_barrier()  # a thread reads what others have copied
    for start_n in gl.static_range(0, BLOCK_N, CHUNK_N):
        chunk = staging.slice(start_n, CHUNK_N).load(_whole_rows(8, BLOCK_D))
        converted.slice(start_n, CHUNK_N).store(chunk.to(gl.float16))
    _publish_to_tensor_cores()
    mbarrier.arrive(full)  # one thread arrives for all four warps


@gluon.jit
def convert_queries(q: gl.shared_memory_descriptor) -> None:
    """In place. `q` is a consumer's float16 tile, into which the producer copied bfloat16 bits."""
    q.store(q.load(ROW_MAJOR).to(gl.bfloat16, bitcast=True).to(gl.float32).to(gl.float16))
    _publish_to_tensor_cores()


@gluon.jit
def _publish_to_tensor_cores() -> None:
    """`wgmma` reads through the async proxy, so every thread must fence its stores first."""
    fence_async_shared()
    tl.debug_barrier()
