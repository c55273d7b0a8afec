"""Rules that choose the tile sizes, warps and pipeline stages of linear layers and experts.

They were measured on an H100 or H200, most with `bench/tuning/tune.py`. Nothing is autotuned at run
time.
"""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.gpu import architecture, has_large_shared_memory
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import UNQUANTIZED, Weight

NUM_SMS = 132  # an H100's. The rules use it on every GPU
_SMALL_4_BIT_WEIGHTS = 2**21
_MAX_GEMV_K = 16384
"""The longest weight row that a GEMV program can hold in registers."""


class GemvTiles(NamedTuple):
    """The launch configuration of a GEMV, whose tiles are whole rows of the weight."""

    block_n: int  # weight rows
    num_warps: int
    tiles_per_program: int = 1  # over 1 only for quantized weights


class GemmTiles(NamedTuple):
    """The launch configuration of a GEMM or a grouped GEMM."""

    block_m: int  # tokens
    block_n: int  # weight rows
    block_k: int  # input features
    num_stages: int
    split_k: int = 1
    num_warps: int = 4


_FLOAT32_GEMM = GemmTiles(block_m=16, block_n=32, block_k=64, num_stages=2)


def for_linear(
    x: Tensor, projection: Projection, allow_split_k: bool
) -> GemvTiles | GemmTiles | None:
    """None means cuBLAS, which wins once the arithmetic costs more than reading the weight."""
    num_tokens = x.shape[0]
    weight = projection.weight
    K = weight.in_features
    is_quantized = weight.format != UNQUANTIZED
    is_large = not is_quantized and weight.data.nbytes >= 2**25
    # An MoE router's weight has too few rows to fill the GPU with the usual GEMM tiles.
    is_router = not is_quantized and weight.num_rows <= min(256, K // 8)
    if num_tokens <= (32 if is_router else _max_gemv_tokens(weight)) and K <= _MAX_GEMV_K:
        return _for_gemv(projection, num_tokens)
    if projection.input_scheme:
        return _for_w8a8(num_tokens, projection, allow_split_k)
    if x.itemsize > 2 or num_tokens > (64 if is_large else 256):
        return None
    if is_router and not allow_split_k:
        return GemmTiles(block_m=16, block_n=16, block_k=256, num_stages=4)

    # Aim for one program on each SM: by split-K where it is allowed, or else by a smaller block_m.
    block_m = min(64, max(16, next_power_of_2(num_tokens)))
    block_n = 64
    block_k, num_stages = _block_k_and_stages(x, projection, allow_split_k)
    num_n_tiles = cdiv(weight.num_rows, block_n)
    if allow_split_k:
        # Dequantizing takes time, so a quantized weight gets several programs on each SM.
        target_programs = 4 * NUM_SMS if is_quantized else NUM_SMS
        num_tiles = num_n_tiles * cdiv(num_tokens, block_m)
        if num_tiles > NUM_SMS and num_tokens > 64 and not is_quantized:
            return None  # it would take two waves, and twice as long as cuBLAS
        split_k = _split_k(K, block_k, limit=min(target_programs // num_tiles, K // 256))
        return GemmTiles(block_m, block_n, block_k, num_stages, split_k)
    for smallest_block_m in (16, 32, 64, 128):
        if num_n_tiles * cdiv(num_tokens, smallest_block_m) <= NUM_SMS:
            return GemmTiles(smallest_block_m, block_n, block_k, num_stages)
    if num_tokens <= 64 or is_quantized:
        return GemmTiles(block_m, block_n, block_k, num_stages)
    return None


def _max_gemv_tokens(weight: Weight) -> int:
    """A small 4-bit layer, or an expert, is done before a GEMM has filled its pipeline."""
    K = weight.in_features
    is_small = K >= 1024 and weight.num_rows * K <= _SMALL_4_BIT_WEIGHTS
    return 4 if weight.bits == 4 and (is_small or weight.data.ndim == 3) else 2


def _for_w8a8(num_tokens: int, projection: Projection, allow_split_k: bool) -> GemmTiles:
    """Our GEMM takes any number of tokens, since cuBLAS takes few of the schemes."""
    weight = projection.weight
    K = weight.in_features
    block_m = min(128, max(16, next_power_of_2(num_tokens)))
    block_k = _w8a8_block_k(projection)
    if num_tokens > 256 and weight.group_size >= K:
        tiling = GemmTiles(block_m, 128, block_k, num_stages=3, num_warps=8)
    elif block_m == 128:
        tiling = GemmTiles(block_m, 64, block_k, num_stages=3)
    else:
        tiling = GemmTiles(block_m, 64, block_k, num_stages=6 if has_large_shared_memory() else 4)
    if not allow_split_k:
        return tiling
    num_tiles = cdiv(weight.num_rows, tiling.block_n) * cdiv(num_tokens, block_m)
    limit = min(2 * NUM_SMS // num_tiles, K // 256)
    return tiling._replace(split_k=_split_k(K, block_k, limit))


def _w8a8_block_k(projection: Projection) -> int:
    """A tile lies within one group of scales."""
    return min(128, max(32, projection.weight.group_size))


def _block_k_and_stages(x: Tensor, projection: Projection, allow_split_k: bool) -> tuple[int, int]:
    num_tokens, K = x.shape
    weight = projection.weight
    if not has_large_shared_memory():
        return 64, 4
    if weight.format != UNQUANTIZED:
        if weight.bits == 4 and num_tokens <= 32 and not allow_split_k:
            return 256, 3
        return 128, 4
    if K >= 4096 and num_tokens <= 32:
        # If there are several programs for each SM, shorter tiles let them all run at once.
        return (128 if weight.num_rows > 2 * 64 * NUM_SMS else 256), 3
    return (128, 5) if allow_split_k else (64, 8)


def _split_k(K: int, block_k: int, limit: int) -> int:
    """The most splits up to `limit`, preferring a number that cuts K into whole tiles."""
    for split_k in (8, 6, 4, 3, 2):
        if split_k <= limit and K % (split_k * block_k) == 0:
            return split_k
    return min(max(limit, 1), 8)


def for_batch_invariant_gemm(x: Tensor, projection: Projection) -> GemmTiles:
    """For a given dtype, all these sum over K in the same order, with one kind of instruction."""
    if x.itemsize > 2:
        return _FLOAT32_GEMM
    num_tokens = len(x) if len(x) <= 256 else next_power_of_2(len(x))
    num_stages = 8 if has_large_shared_memory() else 4
    num_n_tiles = cdiv(projection.weight.num_rows, 64)
    for block_m in (16, 32, 64, 128):
        num_programs = num_n_tiles * cdiv(num_tokens, block_m)
        if num_tokens <= min(block_m, 64) or num_programs <= NUM_SMS:
            return GemmTiles(block_m=block_m, block_n=64, block_k=64, num_stages=num_stages)
    return GemmTiles(block_m=128, block_n=128, block_k=64, num_stages=3, num_warps=8)


def experts_run_as_gemvs(num_tokens: int, up: Projection, down: Projection) -> bool:
    """A layer's up and down projections both get a GEMV, or both get a grouped GEMM."""
    return all(
        num_tokens <= _max_gemv_tokens(weight) and weight.in_features <= _MAX_GEMV_K
        for weight in (up.weight, down.weight)
    )


def for_experts(
    x: Tensor, top_k: int, projection: Projection, as_gemv: bool = False
) -> GemvTiles | GemmTiles:
    num_tokens = len(x)
    num_experts = len(projection.weight.data)
    if as_gemv:
        return _for_gemv(projection, num_tokens=1)
    if x.itemsize > 2 and not projection.input_scheme:
        return _FLOAT32_GEMM
    num_tokens = cdiv(num_tokens, 16) * 16 if num_tokens <= 256 else next_power_of_2(num_tokens)
    # Most experts get no more than 5/4 of the mean, and then need only one tile of tokens.
    tokens_per_expert = 5 * num_tokens * top_k // (4 * num_experts)
    max_block_m = 128 if has_large_shared_memory() else 64
    block_m = min(max(16, next_power_of_2(tokens_per_expert)), max_block_m)
    if projection.input_scheme:
        block_k = _w8a8_block_k(projection)
        return GemmTiles(block_m, block_n=64, block_k=block_k, num_stages=3)
    if block_m < 128:
        return GemmTiles(block_m=block_m, block_n=64, block_k=128, num_stages=3)
    if architecture() != 90 or projection.weight.format != UNQUANTIZED:
        return GemmTiles(block_m=128, block_n=128, block_k=64, num_stages=4, num_warps=8)
    if projection.activation:  # the up projection
        return GemmTiles(block_m=128, block_n=256, block_k=64, num_stages=4, num_warps=8)
    # K is short here. With two programs on an SM, one multiplies during the other's epilogue.
    return GemmTiles(block_m=128, block_n=128, block_k=64, num_stages=3, num_warps=4)


def warps_for_mxfp4_gemv(weight: Weight) -> int:
    """A warp takes 128 columns at a time. More than six turns leave too few programs on an SM."""
    return min(16, next_power_of_2(cdiv(weight.in_features, 6 * 128)))


def _for_gemv(projection: Projection, num_tokens: int) -> GemvTiles:
    weight = projection.weight
    block_k = next_power_of_2(weight.in_features)
    if weight.bits == 4:
        return _for_4_bit_gemv(weight, block_k, num_tokens)
    if weight.bits == 8:
        return _for_8_bit_gemv(projection, block_k, num_tokens)
    if num_tokens == 1 and block_k == 4096 <= weight.num_rows and weight.bits == 16:
        return GemvTiles(block_n=4, num_warps=8)
    tile_elements = 4096 if projection.gated else 8192
    block_n = min(16, max(2, tile_elements // block_k))
    return GemvTiles(block_n, num_warps=4 if weight.bits == 16 else 8)


def _for_4_bit_gemv(weight: Weight, block_k: int, num_tokens: int) -> GemvTiles:
    has_short_rows = block_k <= 8192
    # A thread takes 32 columns. With more threads than a row has work for, values move among them.
    num_warps = min(4, max(1, block_k // 1024))
    block_n = min(8, max(2, 32768 // block_k))
    if block_k <= 512 and weight.data.ndim == 3:  # fewer programs, so that they are one wave
        return GemvTiles(16, num_warps)
    if num_tokens == 2:  # two tokens' activations leave no registers for a second tile
        return GemvTiles(max(2, block_n // 2), num_warps if has_short_rows else 8)
    num_tiles = cdiv(weight.num_rows, block_n)
    resident_programs = (16 // num_warps if has_short_rows else 3) * NUM_SMS // num_tokens
    if num_tiles < 2 * resident_programs:
        return GemvTiles(block_n, num_warps)
    return GemvTiles(block_n, num_warps, cdiv(num_tiles, resident_programs))


def _for_8_bit_gemv(projection: Projection, block_k: int, num_tokens: int) -> GemvTiles:
    weight = projection.weight
    has_short_rows = block_k <= 8192
    num_warps = 4 if has_short_rows else 8
    block_n = min(32, max(2, 16384 // block_k))
    if num_tokens > 1 or weight.data.ndim == 3 or not projection.input_scheme:
        return GemvTiles(block_n, num_warps)
    # Each program quantizes the activations for itself, so one wave of programs does it all.
    resident_programs = (4 if has_short_rows else 2) * NUM_SMS
    for rows in (block_n, 2 * block_n):
        if cdiv(weight.num_rows, rows) <= resident_programs:
            return GemvTiles(rows, num_warps)
    if has_short_rows and weight.group_size >= weight.in_features:  # it needs fewer registers
        block_n = max(2, block_n // 2)
        resident_programs = 6 * NUM_SMS
    return GemvTiles(block_n, num_warps, cdiv(weight.num_rows, block_n * resident_programs))
