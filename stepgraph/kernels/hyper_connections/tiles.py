"""Rules that choose the tile sizes of the hyper-connections' kernels, measured on an H200."""

from typing import NamedTuple

from stepgraph.kernels.host_math import cdiv


class WriteTiles(NamedTuple):
    """The launch configuration of the kernel that writes the streams and projects them."""

    block_m: int  # tokens
    block_k: int  # columns of each stream
    tiles_per_split: int  # of `block_k` columns, which one program loops over
    num_warps: int
    num_stages: int = 1


def for_write(num_tokens: int, hidden_size: int, itemsize: int) -> WriteTiles:
    # With few tokens, reading the projection's weights takes the time, so every SM gets some.
    if num_tokens <= 64:
        return WriteTiles(block_m=16, block_k=32, tiles_per_split=1, num_warps=4)
    if num_tokens <= 512 or itemsize > 2:
        return WriteTiles(block_m=32, block_k=64, tiles_per_split=2, num_warps=4)
    return WriteTiles(64, 64, tiles_per_split=min(8, cdiv(hidden_size, 64)), num_warps=8)


def warps_for_read(num_tokens: int, block_d: int) -> int:
    return min(max(block_d // 512, 1), 8)
