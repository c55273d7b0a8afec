"""Rules that choose the recurrent kernels' tiles, as `kernels/tiles.py` does for the others."""

from typing import Any, NamedTuple

from stepgraph.kernels.gpu import architecture
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.recurrent.linear_attention_reference import Heads


class ScanTiles(NamedTuple):
    """The launch configuration of a kernel whose programs each hold a tile of a head's state."""

    block_v: int  # rows of the state
    num_warps: int
    num_stages: int = 1
    tiles_per_program: int = 1


class ConvTiles(NamedTuple):
    block_t: int  # tokens
    num_warps: int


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


def for_conv_prefill() -> ConvTiles:
    return ConvTiles(block_t=16, num_warps=4)


def for_decode(heads: Heads, num_rows: int, query_len: int) -> ScanTiles:
    if query_len > 2 or num_rows <= 8:
        return ScanTiles(block_v=min(64, _padded(heads.value_dim)), num_warps=4)
    return ScanTiles(
        block_v=32, num_warps=2, num_stages=3, tiles_per_program=cdiv(heads.value_dim, 32)
    )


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
