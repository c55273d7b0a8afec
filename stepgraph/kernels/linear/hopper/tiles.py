"""When Hopper's GEMM is the fastest, and its tiles. `kernels/tiles.py` has the other rules."""

from typing import NamedTuple

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import FP8, MXFP4, UNQUANTIZED, Weight
from stepgraph.kernels.tiles import NUM_SMS


class HopperTiles(NamedTuple):
    """The launch configuration of Hopper's GEMM."""

    block_m: int  # tokens
    block_n: int  # weight rows
    block_k: int  # input features
    num_stages: int
    split_k: int = 1
    consumer_warps: int = 4
    programs_per_sm: int = 1  # they share its registers equally
    swap_ab: bool = True  # whether the weight is the left operand
    min_block_m: int = 0  # at 4 bits, an expert's last tile may shrink to this; 0 for never


def for_linear(num_tokens: int, projection: Projection, allow_split_k: bool) -> HopperTiles | None:
    """None if the portable GEMM or cuBLAS is faster."""
    weight = projection.weight
    if weight.format == UNQUANTIZED:
        # It beats cuBLAS only by the activation that it fuses.
        return _for_long_step(weight) if projection.gated and num_tokens > 256 else None
    num_long_tiles = cdiv(num_tokens, 128) * cdiv(weight.num_rows, 256)
    # With swapped operands, a scale for each group costs twice the arithmetic.
    most_swapped = 64 if _has_fp8_groups(weight) else 256
    if projection.input_scheme and num_tokens > most_swapped and num_long_tiles > NUM_SMS // 2:
        return _for_long_step(weight)
    if weight.bits == 4 and _prefers_256_tokens(num_tokens, weight):
        return HopperTiles(256, 128, 64, num_stages=5, consumer_warps=8)

    tiling = _for_short_step(num_tokens, weight)
    if not allow_split_k:
        return tiling
    # One program on each SM reads FP8 as fast as memory gives it. Scaling groups takes more.
    has_groups = weight.bits == 4 or (_has_fp8_groups(weight) and num_tokens > 64)
    max_programs = NUM_SMS * (tiling.programs_per_sm if has_groups else 1)
    num_tiles = cdiv(weight.num_rows, tiling.block_n) * cdiv(num_tokens, tiling.block_m)
    for split_k in (8, 6, 4, 3, 2):
        is_even = weight.in_features % (tiling.block_k * split_k) == 0
        if is_even and num_tiles * split_k <= max_programs:
            return tiling._replace(split_k=split_k)
    return tiling


def for_experts(num_tokens: int, top_k: int, projection: Projection) -> HopperTiles | None:
    """None if the portable grouped GEMM is faster."""
    weight = projection.weight
    num_experts = len(weight.data)
    num_pairs = next_power_of_2(num_tokens) * top_k
    if weight.format == UNQUANTIZED:  # it wins once most experts fill two tiles or more
        is_long = num_tokens > 256 and num_pairs >= 256 * num_experts
        return _for_long_step(weight) if is_long else None
    if weight.format == MXFP4:
        return _for_mxfp4_experts(pairs_per_expert=num_pairs / num_experts)
    # Most experts get no more than 5/4 of the mean, and then need only one tile of tokens.
    block_m = _block_m(5 * num_pairs // (4 * num_experts))
    if block_m == 128 and weight.bits == 4:
        return HopperTiles(block_m, 128, 128, num_stages=4, consumer_warps=8)
    if block_m == 128:
        return _for_long_step(weight)
    if block_m == 64:
        return HopperTiles(block_m, 128, 128, num_stages=3, programs_per_sm=2)
    if weight.bits == 4:
        # Two programs must fit in shared memory, with their tables of up to 32 groups' scales.
        num_stages = 6 if block_m == 16 or weight.in_features <= 16 * weight.group_size else 5
        return HopperTiles(block_m, 128, 128, num_stages, programs_per_sm=2)
    if not projection.activation:  # the down projection
        return None
    # A tile of 128 outputs can quantize them for the down projection.
    if projection.gated:
        return HopperTiles(block_m, 256, 128, 4, consumer_warps=8)
    return HopperTiles(block_m, 128, 128, num_stages=4, programs_per_sm=2)  # not tuned


def _for_mxfp4_experts(pairs_per_expert: float) -> HopperTiles:
    if pairs_per_expert <= 4:
        return HopperTiles(16, 256, 128, num_stages=8, consumer_warps=8)
    if pairs_per_expert <= 16:
        return HopperTiles(32, 256, 128, num_stages=7, consumer_warps=8, min_block_m=16)
    return HopperTiles(128, 256, 64, num_stages=8, consumer_warps=8, min_block_m=32)


def _for_long_step(weight: Weight) -> HopperTiles:
    """The only tiles of the consumers that do not swap their operands. The stages take 192 KiB."""
    block_k = 64 if weight.format == UNQUANTIZED else 128
    return HopperTiles(128, 256, block_k, num_stages=4, consumer_warps=8, swap_ab=False)


def _for_short_step(num_tokens: int, weight: Weight) -> HopperTiles:
    """Memory's latency bounds these, so each SM has as much of the weight on its way as fits."""
    is_4_bit = weight.bits == 4
    block_m = _block_m(num_tokens)
    block_k = 256 if weight.in_features % 256 == 0 else 128
    if num_tokens > 64 and _has_fp8_groups(weight):  # one program multiplies while another scales
        if num_tokens > 128:
            return HopperTiles(128, 64, 128, num_stages=4, programs_per_sm=2)
        return HopperTiles(64, 64, block_k, num_stages=3, programs_per_sm=2)
    if num_tokens > 128:
        return HopperTiles(block_m, 128, 128, num_stages=4 if is_4_bit else 5, consumer_warps=8)
    if block_m == 128:
        return HopperTiles(block_m, 64, 128 if is_4_bit else block_k, num_stages=4)
    if cdiv(weight.num_rows, 64) <= 2 * NUM_SMS:
        programs_per_sm = 2 if block_m < 64 else 1
        return HopperTiles(block_m, 64, block_k, num_stages=4, programs_per_sm=programs_per_sm)
    if is_4_bit and block_m == 16:
        return HopperTiles(block_m, 64, block_k, num_stages=4, programs_per_sm=3)
    return HopperTiles(block_m, 64, 128, num_stages=5 if block_m < 64 else 3, programs_per_sm=3)


def _prefers_256_tokens(num_tokens: int, weight: Weight) -> bool:
    """Such tiles dequantize half as often, and take 1.8 times as long as those of 128."""
    num_n_tiles = cdiv(weight.num_rows, 128)
    large_waves = cdiv(cdiv(num_tokens, 256) * num_n_tiles, NUM_SMS)
    small_waves = cdiv(cdiv(num_tokens, 128) * num_n_tiles, NUM_SMS)
    return 1.8 * large_waves < small_waves


def _has_fp8_groups(weight: Weight) -> bool:
    return weight.format == FP8 and weight.group_size < weight.in_features


def _block_m(num_tokens: int) -> int:
    return min(128, max(16, next_power_of_2(num_tokens)))
