"""Rules that choose the recurrent kernels' tiles, as `kernels/tiles.py` does for the others."""

from typing import Any, NamedTuple

from stepgraph.kernels.gpu import architecture
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.recurrent.linear_attention_reference import Heads


class ScanTiles(NamedTuple):
    """The launch configuration of a kernel whose programs each hold a tile of a head's state."""

    block_v: int  # rows of the state
    num_warps: int
    num_stages: int = 1
    tiles_per_program: int = 1


def head_constants(heads: Heads) -> dict[str, Any]:
    """Those that every kernel of linear attention takes."""
    return {
        "NUM_KEY_HEADS": heads.num_key_heads,
        "NUM_HEADS": heads.num_value_heads,
        "KEY_DIM": heads.key_dim,
        "QUERY_START": heads.query_start,
        "KEY_START": heads.key_start,
        "BLOCK_K": _padded(heads.key_dim),
    }


def for_decode(heads: Heads, num_rows: int, query_len: int, itemsize: int) -> ScanTiles:
    value_dim = _padded(heads.value_dim)
    if itemsize > 2:
        return ScanTiles(block_v=16, num_warps=4)
    # More tokens need more warps' registers. With 64 rows Triton would use wgmma, and in 3.6 that
    # build of the kernel makes an illegal memory access from 9 tokens on.
    if query_len > 2:
        return ScanTiles(block_v=min(32, value_dim), num_warps=4)
    # With few rows, latency counts: a program loads its one tile while the previous kernel runs.
    if num_rows * heads.num_value_heads <= 512:
        return ScanTiles(block_v=min(32, value_dim), num_warps=2)
    # Otherwise it takes a whole head, so that the convolution and the ring's scores are done once.
    block_v, num_warps = (32, 2) if value_dim >= 128 else (16, 1)
    return ScanTiles(block_v, num_warps, num_stages=3, tiles_per_program=value_dim // block_v)


def for_chunk_scan(heads: Heads, itemsize: int) -> ScanTiles:
    key_bytes = _padded(heads.key_dim) * itemsize
    if itemsize > 2:
        return ScanTiles(block_v=16, num_warps=4)
    block_v = min(64, _padded(heads.value_dim))
    if architecture() == 90:
        return ScanTiles(block_v, num_warps=4, num_stages=3 if key_bytes <= 256 else 2)
    return ScanTiles(min(block_v, 32), num_warps=4)


def _padded(size: int) -> int:
    return max(16, next_power_of_2(size))
