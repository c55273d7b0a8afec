"""How kernels cut up their work. The rules come from `bench/tune.py` on an H100."""

from typing import NamedTuple

import triton

from stepgraph.kernels.triton.chain import architecture
from stepgraph.kernels.twins.projection import Projection

_MULTIPROCESSORS = 132


class ReductionTiles(NamedTuple):
    lines: int
    warps: int


class DotTiles(NamedTuple):
    tokens: int
    lines: int
    inputs: int
    stages: int
    splits: int


class DecodeTiles(NamedTuple):
    keys: int
    warps: int
    stages: int


class PrefillTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def for_product(
    tokens: int, projection: Projection, may_split: bool
) -> ReductionTiles | DotTiles | None:
    """None leaves it to cuBLAS, which wins once arithmetic costs more than reading the weight."""
    weight = projection.weight
    lines, inputs = weight.shape
    padded = triton.next_power_of_2(inputs)
    if tokens <= 2 and padded <= 16384:
        elements = 4096 if projection.gated else 8192
        return ReductionTiles(min(16, max(2, elements // padded)), 4 if weight.itemsize == 2 else 8)
    if weight.itemsize > 2 or tokens > (64 if weight.nbytes >= 2**25 else 256):
        return None

    depth = (128, 5) if may_split else (64, 8)
    if inputs >= 4096 and tokens <= 32:
        depth = (256, 3)
    if not _has_large_shared_memory():
        depth = (64, 4)
    line_tiles, tallest = triton.cdiv(lines, 64), min(64, max(16, triton.next_power_of_2(tokens)))
    # The aim is one program on each multiprocessor: more tiles of tokens, or spans of the inputs.
    if may_split:
        room = min(_MULTIPROCESSORS // (line_tiles * triton.cdiv(tokens, tallest)), inputs // 256)
        even = (n for n in (8, 6, 4, 3, 2) if n <= room and inputs % (n * depth[0]) == 0)
        return DotTiles(tallest, 64, *depth, next(even, min(max(room, 1), 8)))
    for height in (16, 32, 64, 128):
        if line_tiles * triton.cdiv(tokens, height) <= _MULTIPROCESSORS:
            return DotTiles(height, 64, *depth, 1)
    return DotTiles(tallest, 64, *depth, 1) if tokens <= 64 else None


def for_decode(rows: int, heads: int, key_bytes: int) -> DecodeTiles:
    if key_bytes > 256:
        return DecodeTiles(max(16, 16384 // key_bytes), 4, 3 if key_bytes <= 1024 else 1)
    if rows > 2:
        return DecodeTiles(64, 2, 7 if _has_large_shared_memory() else 3)
    # With so little to read, small programs pay: they leave room to load the next weights.
    return DecodeTiles(64, 2, 3) if key_bytes == 256 and heads <= 16 else DecodeTiles(32, 1, 3)


def for_prefill(key_bytes: int, itemsize: int) -> PrefillTiles:
    if key_bytes > 1024:
        return PrefillTiles(16, 16, 4, 1)
    queries = min(64, 32768 // key_bytes) if itemsize == 2 else 32
    return PrefillTiles(queries, min(queries, 16384 // key_bytes), 4, 3)


def _has_large_shared_memory() -> bool:
    """Over 200 KiB a program. Other cards may have as little as 99."""
    return 90 <= architecture() < 120
