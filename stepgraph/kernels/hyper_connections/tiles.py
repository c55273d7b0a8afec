"""Rules that choose the tile sizes of the hyper-connections' kernels, measured on an H200."""

from typing import NamedTuple

from stepgraph.kernels.gpu import architecture
from stepgraph.kernels.host_math import cdiv


class WriteTiles(NamedTuple):
    """The launch configuration of the kernel that writes the streams and projects them."""

    block_m: int  # tokens
    block_k: int  # columns of each stream
    tiles_per_split: int  # of `block_k` columns, which one program loops over
    num_warps: int
    num_stages: int = 1


def for_write(num_tokens: int, itemsize: int) -> WriteTiles:
    # With few tokens, reading the projection's weights takes the time, so every SM gets some.
    if num_tokens <= 16:
        return WriteTiles(block_m=16, block_k=32, tiles_per_split=1, num_warps=4)
    if num_tokens <= 64 or itemsize > 2:
        return WriteTiles(block_m=16, block_k=64, tiles_per_split=1, num_warps=4)
    return WriteTiles(
        block_m=64,
        block_k=32,
        tiles_per_split=4 if num_tokens <= 1024 else 8,
        num_warps=4,
        num_stages=3 if architecture() <= 90 else 1,  # Blackwell's pipeliner fails on this loop
    )


def tokens_per_mix_program(num_tokens: int, block_splits: int) -> int:
    """For the programs that compute `post` and `comb`. Each reads all its tokens' splits."""
    return 1 if num_tokens <= 32 else min(16, cdiv(256, block_splits))
