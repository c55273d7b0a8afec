"""Rules that choose the tiles of the sparse attention kernels."""

from typing import NamedTuple

from stepgraph.kernels.gpu import architecture, has_large_shared_memory
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.tiles import NUM_SMS

_MAX_SPLITS = 32


class SparseTiles(NamedTuple):
    """The launch configuration of a kernel in which a program serves one token."""

    block_m: int  # heads
    block_n: int  # keys
    num_splits: int  # programs that share a token's keys
    num_warps: int
    num_stages: int


def for_attention(num_tokens: int, num_heads: int, max_keys: int, itemsize: int) -> SparseTiles:
    if itemsize > 2:
        tiling = SparseTiles(block_m=16, block_n=16, num_splits=1, num_warps=8, num_stages=1)
    elif not has_large_shared_memory():
        tiling = SparseTiles(block_m=16, block_n=32, num_splits=1, num_warps=4, num_stages=2)
    elif num_heads >= 64 and num_tokens >= 16 and architecture() == 90:
        tiling = SparseTiles(block_m=64, block_n=64, num_splits=1, num_warps=8, num_stages=2)
    else:
        tiling = SparseTiles(block_m=16, block_n=64, num_splits=1, num_warps=8, num_stages=2)
    num_key_tiles = cdiv(max_keys, tiling.block_n)
    if num_key_tiles <= 2:  # merging would take as long as the second tile
        return tiling
    num_programs = num_tokens * cdiv(num_heads, tiling.block_m)
    num_splits = min(NUM_SMS // num_programs, num_key_tiles, _MAX_SPLITS)
    return tiling._replace(num_splits=max(1, num_splits))


def for_indexer(num_tokens: int, num_heads: int, max_keys: int, itemsize: int) -> SparseTiles:
    block_m = max(16, next_power_of_2(num_heads))
    block_n = 128 if itemsize == 2 and has_large_shared_memory() else 64
    num_splits = min(cdiv(2 * NUM_SMS, num_tokens), cdiv(max_keys, block_n))
    return SparseTiles(block_m, block_n, num_splits, 4, num_stages=3 if itemsize == 2 else 1)


def for_top_k(top_k: int) -> tuple[int, int]:
    """The scores that a program holds in registers, and its warps."""
    block_n = min(8192, 16 * next_power_of_2(top_k))
    return block_n, max(1, block_n // 512)
