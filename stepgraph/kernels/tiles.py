"""How kernels cut up their work. The rules come from `bench/tuning/tune.py` on an H100."""

from typing import NamedTuple

import triton
from torch import Tensor

from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.pdl import architecture

_MULTIPROCESSORS = 132
_LONGEST_LINE = 16384
"""That a reduction can hold in registers."""


class ReductionTiles(NamedTuple):
    lines: int
    warps: int
    rounds: int = 1  # of so many lines each, for packed weights


class DotTiles(NamedTuple):
    tokens: int
    lines: int
    inputs: int
    stages: int
    splits: int
    warps: int = 4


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
    x: Tensor, projection: Projection, may_split: bool
) -> ReductionTiles | DotTiles | None:
    """None leaves it to cuBLAS, which wins once arithmetic costs more than reading the weight."""
    (tokens, inputs), weight = x.shape, projection.weight
    lines, large = weight.lines, weight.scales is None and weight.data.nbytes >= 2**25
    is_router = weight.scales is None and lines <= min(256, inputs // 8)  # too few for tiles
    if tokens <= (32 if is_router else 2) and inputs <= _LONGEST_LINE:
        return _for_reduction(projection, tokens)
    if x.itemsize > 2 or tokens > (64 if large else 256):
        return None
    if is_router and not may_split:
        return DotTiles(16, 16, 256, 4, 1)

    depth = (128, 5) if may_split else (64, 8)
    if inputs >= 4096 and tokens <= 32:
        depth = (256, 3)
    if weight.scales is not None:
        depth = (256, 3) if weight.bits == 4 and tokens <= 32 and not may_split else (128, 4)
    if not _has_large_shared_memory():
        depth = (64, 4)
    line_tiles, tallest = triton.cdiv(lines, 64), min(64, max(16, triton.next_power_of_2(tokens)))
    # The aim is one program on each multiprocessor: more tiles of tokens, or spans of the inputs.
    if may_split:
        programs = _MULTIPROCESSORS * (1 if weight.scales is None else 4)  # unpacking takes time
        room = min(programs // (line_tiles * triton.cdiv(tokens, tallest)), inputs // 256)
        even = (n for n in (8, 6, 4, 3, 2) if n <= room and inputs % (n * depth[0]) == 0)
        return DotTiles(tallest, 64, *depth, next(even, min(max(room, 1), 8)))
    for height in (16, 32, 64, 128):
        if line_tiles * triton.cdiv(tokens, height) <= _MULTIPROCESSORS:
            return DotTiles(height, 64, *depth, 1)
    return DotTiles(tallest, 64, *depth, 1) if tokens <= 64 or weight.bits < 16 else None


def for_unsplit_product(x: Tensor, projection: Projection) -> DotTiles:
    """All take the inputs in the same order, with the same kind of instruction."""
    if x.itemsize > 2:
        return DotTiles(16, 32, 64, 2, 1)
    tokens = len(x) if len(x) <= 256 else triton.next_power_of_2(len(x))
    stages, line_tiles = (
        8 if _has_large_shared_memory() else 4,
        triton.cdiv(projection.weight.lines, 64),
    )
    for height in (16, 32, 64, 128):
        if (
            tokens <= min(height, 64)
            or line_tiles * triton.cdiv(tokens, height) <= _MULTIPROCESSORS
        ):
            return DotTiles(height, 64, 64, stages, 1)
    return DotTiles(128, 128, 64, 3, 1, 8)


def for_experts(x: Tensor, top_k: int, projection: Projection) -> ReductionTiles | DotTiles:
    """Both of a layer's products get the same kind."""
    tokens, experts = len(x), len(projection.weight.data)
    if tokens <= 2 and max(projection.weight.inputs, projection.outputs) <= _LONGEST_LINE:
        return _for_reduction(projection, 1)
    if x.itemsize > 2:
        return DotTiles(16, 32, 64, 2, 1)
    tokens = triton.cdiv(tokens, 16) * 16 if tokens <= 256 else triton.next_power_of_2(tokens)
    busy = 5 * tokens * top_k // (4 * experts)  # most experts get no more than this
    height = min(max(16, triton.next_power_of_2(busy)), 128 if _has_large_shared_memory() else 64)
    if height == 128:
        return DotTiles(128, 128, 64, 4, 1, 8)
    return DotTiles(height, 64, 128, 3, 1)


def _for_reduction(projection: Projection, tokens: int) -> ReductionTiles:
    weight = projection.weight
    padded = triton.next_power_of_2(weight.inputs)
    if weight.bits == 4:
        lines = min(32, max(2, 32768 // padded))
        if tokens > 1:  # their inputs leave no registers for rounds
            return ReductionTiles(max(2, lines // 2), 4 if padded <= 8192 else 8)
        blocks = triton.cdiv(weight.lines, lines)
        at_once = (4 if padded <= 8192 else 3) * _MULTIPROCESSORS
        rounds = triton.cdiv(blocks, at_once) if blocks >= 2 * at_once else 1
        return ReductionTiles(lines, 4, rounds)
    if weight.bits == 8:
        return ReductionTiles(min(32, max(2, 16384 // padded)), 4 if padded <= 8192 else 8)
    elements = 4096 if projection.gated else 8192
    return ReductionTiles(min(16, max(2, elements // padded)), 4 if weight.bits == 16 else 8)


def for_decode(rows: int, heads: int, key_bytes: int) -> DecodeTiles:
    if key_bytes > 256:
        return DecodeTiles(max(16, 16384 // key_bytes), 4, 3 if key_bytes <= 1024 else 1)
    if rows > 2:
        return DecodeTiles(64, 2, 7 if _has_large_shared_memory() else 3)
    # With so little to read, small programs pay: they leave room to load the next weights.
    return DecodeTiles(64, 2, 3) if key_bytes == 256 and heads <= 16 else DecodeTiles(32, 1, 3)


def for_spans(rows: int, heads: int, queries: int, key_bytes: int) -> DecodeTiles:
    if queries <= 16 and key_bytes <= 256:  # decoding pads its queries to as many
        return for_decode(rows, heads, key_bytes)
    # Not tuned: only the warps that more queries need for their registers.
    keys = max(16, min(64, 16384 // key_bytes))
    stages = 3 if queries * key_bytes <= 16384 and key_bytes <= 1024 else 1
    return DecodeTiles(keys, 4 if queries * key_bytes <= 8192 else 8, stages)


def for_unsplit_attention(heads: int, key_bytes: int) -> DecodeTiles:
    """Those of a large batch, for every step."""
    return for_decode(_MULTIPROCESSORS, heads, key_bytes)


def for_prefill(key_bytes: int, itemsize: int) -> PrefillTiles:
    if key_bytes > 1024:
        return PrefillTiles(16, 16, 4, 1)
    queries = min(64, 32768 // key_bytes) if itemsize == 2 else 32
    return PrefillTiles(queries, min(queries, 16384 // key_bytes), 4, 3)


def for_latent_decode(rows: int, itemsize: int) -> DecodeTiles:
    if itemsize > 2:
        return DecodeTiles(16, 8, 1)
    if not _has_large_shared_memory():
        return DecodeTiles(32, 4, 2)
    return DecodeTiles(64, 8, 3) if rows <= 8 else DecodeTiles(32, 4, 5)


def for_latent_prefill(itemsize: int) -> PrefillTiles:
    if itemsize > 2:
        return PrefillTiles(16, 16, 8, 1)
    # Blackwell stages the products' operands in shared memory too, which the wide tile overflows.
    return PrefillTiles(64, 64, 8, 2) if architecture() == 90 else PrefillTiles(32, 32, 8, 2)


def _has_large_shared_memory() -> bool:
    """Over 200 KiB a program. Other cards may have as little as 99."""
    return 90 <= architecture() < 120
