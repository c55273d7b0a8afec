"""How kernels cut up their work. `bench/tune.py` measured these rules on an H100."""

from typing import NamedTuple

import triton

from stepgraph.kernels.twins.projection import Projection


class ReductionTiles(NamedTuple):
    lines: int
    warps: int
    early: int = 1


class DotTiles(NamedTuple):
    tokens: int
    lines: int
    inputs: int
    stages: int
    warps: int = 4
    splits: int = 1
    ahead: int = 1024  # inputs of each line that are fetched while the kernel before still runs
    early: int = 1


class DecodeTiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    transposed: bool = False
    ahead: int = 128
    early: int = 1


class PrefillTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def for_product(
    tokens: int, projection: Projection, may_split: bool
) -> ReductionTiles | DotTiles | None:
    """None leaves it to cuBLAS."""
    lines, inputs = projection.weight.shape
    padded = triton.next_power_of_2(inputs)
    if tokens <= 2 and padded <= 16384:
        return ReductionTiles(min(16, max(2, 8192 // padded)), 4 if padded <= 4096 else 8)
    if tokens > 256 or projection.weight.element_size() > 2:
        return None
    splits = max(1, min(8, triton.next_power_of_2(128 * 64 // lines))) if may_split else 1
    return DotTiles(min(64, max(16, triton.next_power_of_2(tokens))), 64, 128, 4, 4, splits)


def for_decode(rows: int, key_bytes: int) -> DecodeTiles:
    return DecodeTiles(max(16, min(64, 16384 // key_bytes)), 4, 3)


def for_prefill(tile: int, key_bytes: int, itemsize: int) -> PrefillTiles:
    queries = min(tile, 32768 // key_bytes) if itemsize == 2 else 32
    keys = max(16, min(64, queries, 16384 // key_bytes))
    return PrefillTiles(queries, keys, 8 if queries == 128 else 4, 3)
