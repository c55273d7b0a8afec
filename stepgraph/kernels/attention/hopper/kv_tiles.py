"""Where a tile of keys or values lies in the paged cache."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.attention.hopper.query_tiles import QueryTile


@gluon.jit
def locate_kv_tile(
    head_cache_ptr: gl.tensor,  # the KV head's keys, or its values, in block 0
    blocks_ptr: gl.tensor,  # [max_blocks] the sequence's entry in the block table
    tile: QueryTile,
    start_n: gl.tensor,
    # Constants
    BLOCK_N: gl.constexpr,
    BLOCK_D: gl.constexpr,
    LAYOUT: gl.constexpr,
    KV_STRIDE: gl.constexpr,  # from a block's keys to its values
    BLOCK_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The pointers, and a mask that keeps out unwritten cache."""
    offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))[:, None]
    offs_d = gl.arange(0, BLOCK_D, gl.SliceLayout(0, LAYOUT))[None, :]
    mask_n = offs_n < tile.kv_end - start_n
    position = (start_n + offs_n).to(gl.uint32)  # unsigned divides with fewer registers
    block = gl.load(blocks_ptr + position // BLOCK_SIZE, mask_n, 0).to(gl.int64)
    pointers = head_cache_ptr + (position % BLOCK_SIZE).to(gl.int32) * HEAD_DIM + offs_d
    return pointers + block * (2 * KV_STRIDE), mask_n & (offs_d < HEAD_DIM)
