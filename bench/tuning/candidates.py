"""The tile configurations that `tune.py` tries for each kernel."""

import itertools
from collections.abc import Iterable, Iterator

import torch
import triton

from bench.tuning.layer_chain import LayerChain, Requests
from stepgraph.kernels import tiles
from stepgraph.kernels.attention.tiles import DecodeTiles, PrefillTiles
from stepgraph.kernels.linear.hopper.tiles import HopperTiles
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.tiles import GemmTiles, GemvTiles

Tiling = GemvTiles | GemmTiles | HopperTiles | DecodeTiles | PrefillTiles | None
"""None stands for cuBLAS."""

# (BLOCK_N, num_warps)
_DECODE_SIZES = ((32, 1), (32, 2), (64, 2), (64, 4), (128, 4))
_MLA_DECODE_SIZES = ((16, 4), (32, 4), (32, 8), (64, 4), (64, 8))
# (BLOCK_K, num_stages)
_DENSE_PIPELINES = ((64, 4), (64, 8), (128, 3), (128, 5), (256, 3))
_QUANTIZED_OR_MOE_PIPELINES = ((64, 4), (128, 3), (128, 4), (256, 3))
# (BLOCK_N, BLOCK_K, num_stages, programs for each SM)
_HOPPER_PIPELINES = (
    (64, 128, 3, 3),
    (64, 128, 5, 3),
    (64, 128, 4, 2),
    (64, 256, 4, 2),
    (64, 256, 4, 1),
    (128, 128, 3, 2),
    (128, 128, 4, 1),
)


def candidates(chain: LayerChain, requests: Requests, kernel: str) -> Iterator[Tiling]:
    """`kernel` is "decode", "verify", "prefill", or the name of one of a layer's projections."""
    is_mla = chain.cached_shape[0] == 1
    if kernel in ("decode", "verify"):
        sizes = _MLA_DECODE_SIZES if is_mla else _DECODE_SIZES
        for (block_n, num_warps), num_stages in itertools.product(sizes, (3, 5, 7)):
            yield DecodeTiles(block_n, num_warps, num_stages)
        if kernel == "decode" and not is_mla:
            yield DecodeTiles(32, num_warps=1, num_stages=5, prefetch_tokens=0)
            yield DecodeTiles(64, num_warps=4, num_stages=3, preload=True)
        return
    if kernel == "prefill":
        for block_n, num_stages in itertools.product((32, 64), (2, 3, 5)):
            yield PrefillTiles(64, block_n, 8 if is_mla else 4, num_stages)
        return

    num_tokens = sum(query_len for _, query_len in requests)
    projection = chain.layers[0][kernel]
    allow_split_k = kernel in ("out", "down")
    if num_tokens == 1:
        yield from _gemvs(projection)
    elif projection.weight.data.ndim == 3:  # experts
        x = torch.empty(num_tokens, 0).half()
        block_m = tiles.for_experts(x, chain.top_k, projection).block_m
        yield from _quantized_or_moe_gemms({block_m, max(16, block_m // 2)}, projection, [1])
        yield from _hopper_gemms(block_m, projection, split_ks=[1])
    elif projection.weight.format != UNQUANTIZED:
        block_m = min(max(16, num_tokens), 64)
        split_ks = [2, 4, 8] if allow_split_k else [1]
        yield from _quantized_or_moe_gemms([block_m], projection, split_ks)
        yield from _hopper_gemms(min(max(16, num_tokens), 128), projection, split_ks)
    elif num_tokens <= 256:
        yield None
        yield from _dense_gemms(num_tokens, projection, allow_split_k)


def _gemvs(projection: Projection) -> Iterator[GemvTiles]:
    weight = projection.weight
    block_k = triton.next_power_of_2(weight.in_features)
    max_registers = 128 if weight.format == UNQUANTIZED else 32
    for block_n, num_warps in itertools.product((1, 2, 4, 8, 16, 32), (2, 4, 8)):
        # The 32-bit registers that each of a warp's 32 threads needs for the weight's tile.
        registers = block_n * block_k * weight.bits // (32 * 32 * num_warps)
        if not 8 <= registers <= max_registers:
            continue
        if projection.gated and block_n == 1:  # a tile must hold a gate row and its up row
            continue
        tile_counts = {1}
        if weight.format != UNQUANTIZED:
            for num_programs in (264, 396, 528, 792):  # 2, 3, 4 and 6 for each SM
                tile_counts.add(triton.cdiv(weight.num_rows, block_n * num_programs))
        for tiles_per_program in sorted(tile_counts):
            yield GemvTiles(block_n, num_warps, tiles_per_program)


def _quantized_or_moe_gemms(
    block_ms: Iterable[int], projection: Projection, split_ks: Iterable[int]
) -> Iterator[GemmTiles]:
    combinations = itertools.product(block_ms, (64, 128), _QUANTIZED_OR_MOE_PIPELINES, split_ks)
    for block_m, block_n, (block_k, num_stages), split_k in combinations:
        num_warps = 8 if block_m * block_n > 8192 else 4
        tiling = GemmTiles(block_m, block_n, block_k, num_stages, split_k, num_warps)
        spans_groups = projection.input_scheme and block_k > projection.weight.group_size
        if _fits_shared_memory(tiling) and not spans_groups:
            yield tiling


def _hopper_gemms(
    block_m: int, projection: Projection, split_ks: Iterable[int]
) -> Iterator[HopperTiles]:
    if projection.weight.format == UNQUANTIZED or torch.cuda.get_device_capability() != (9, 0):
        return
    for pipeline, split_k in itertools.product(_HOPPER_PIPELINES, split_ks):
        block_n, block_k, num_stages, programs_per_sm = pipeline
        warps = 8 if block_n == 128 and programs_per_sm == 1 else 4
        # More programs leave too few registers for a large accumulator.
        if block_m * block_n * programs_per_sm <= 16384:
            yield HopperTiles(
                block_m, block_n, block_k, num_stages, split_k, warps, programs_per_sm
            )


def _dense_gemms(
    num_tokens: int, projection: Projection, allow_split_k: bool
) -> Iterator[GemmTiles]:
    weight = projection.weight
    m_tile_counts = (1, 2, 4) if num_tokens > 64 else (1, 2)
    block_ms = {min(max(16, num_tokens // count), 128) for count in m_tile_counts}
    split_ks = (1, 2, 3, 4, 6, 8) if allow_split_k else (1,)
    max_programs = 400 if allow_split_k else 800
    combinations = itertools.product(block_ms, (16, 32, 64, 128), _DENSE_PIPELINES, split_ks)
    for block_m, block_n, (block_k, num_stages), split_k in combinations:
        tiling = GemmTiles(block_m, block_n, block_k, num_stages, split_k)
        num_programs = triton.cdiv(num_tokens, block_m) * weight.num_rows // block_n * split_k
        if (
            _fits_shared_memory(tiling)
            and 2 * block_n >= block_m
            and 60 <= num_programs <= max_programs
            and weight.in_features % (split_k * block_k) == 0
        ):
            yield tiling


def _fits_shared_memory(tiling: GemmTiles) -> bool:
    """Each pipeline stage holds a tile of both operands, at two bytes an element."""
    return (tiling.block_m + tiling.block_n) * tiling.block_k * tiling.num_stages <= 100_000
