"""The arithmetic of the GEMV on quantized weights, whose kernel is in `gemv.py`.

A row is cut into chunks, and one thread loads one chunk: 8 FP8 or INT8 values, or a pack of
32 4-bit values in 4 int32 words. Tensors are [chunks, rows, words]. Triton spreads threads along
the first dimension, so all get one layout and no data moves between threads until the last sum.

At 4 bits, dequantizing each value could take as long as reading it. So it is avoided:

- A chunk has one scale and one zero point, which apply to its sum:
  `sum((q - zero) * scale * x) = (sum(q * x) - zero * sum(x)) * scale`.
- A nibble `q` at bit b is only masked. Its word then reads as the (subnormal) float32
  `q * 2^(b - 149)`. The activation was multiplied by `2^(100 - b)` beforehand, and the sum is
  multiplied by `2^49` afterwards. It takes two factors because float32 cannot hold `2^149`.
- An MXFP4 value is shifted and masked, and reads as `value * 2^-126`. Its factors are `2^100` and
  `2^26`.
"""

import triton
import triton.language as tl

from stepgraph.kernels.linear.dequantize import INT4_PACK_SIZE, SYMMETRIC_ZERO, is_4_bit, widen
from stepgraph.kernels.linear.mxfp4_bits import scale_as_float32, word_as_float32
from stepgraph.kernels.linear.norm_activation import load_norm_weight


@triton.jit
def load_quantized_rows(
    weight_ptr: tl.tensor,  # [num_rows, K]; at 4 bits, K / 8 int32 words
    scales_ptr: tl.tensor,  # [num_rows, num_groups]
    zeros_ptr: tl.tensor,  # [num_rows, num_groups] zero points, or None
    rows: tl.tensor,  # [1, BLOCK_N]
    enabled: tl.tensor,  # False masks the loads, for a tile that will not be used
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,  # K, rounded up to a power of two
    FORMAT: tl.constexpr,  # a key of `QUANTIZED_BITS`
    GROUP_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The words [chunks, BLOCK_N, words] of `rows`, and each chunk's scale and zero point."""
    IS_4_BIT: tl.constexpr = is_4_bit(FORMAT)
    tl.static_assert(IS_4_BIT or FORMAT == "fp8" or FORMAT == "int8")
    WORD_BITS: tl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth
    WORDS_PER_CHUNK: tl.constexpr = 4 if IS_4_BIT else 64 // WORD_BITS
    CHUNK_SIZE: tl.constexpr = INT4_PACK_SIZE if IS_4_BIT else 8
    WORDS_PER_ROW: tl.constexpr = K // CHUNK_SIZE * WORDS_PER_CHUNK
    chunk = tl.arange(0, BLOCK_K // CHUNK_SIZE)[:, None]
    mask = (chunk < K // CHUNK_SIZE) & enabled
    chunk_starts = rows * WORDS_PER_ROW + chunk * WORDS_PER_CHUNK
    word_ptrs = weight_ptr + (chunk_starts[:, :, None] + tl.arange(0, WORDS_PER_CHUNK))
    words = tl.load(word_ptrs, mask=mask[:, :, None], other=0.0, eviction_policy="evict_first")

    if GROUP_SIZE >= K:  # one scale for each row
        offs_group = rows
        group_mask = rows >= 0
    else:
        offs_group = rows * tl.cdiv(K, GROUP_SIZE) + chunk // (GROUP_SIZE // CHUNK_SIZE)
        group_mask = mask
    zeros = tl.full(offs_group.shape, SYMMETRIC_ZERO if FORMAT == "int4" else 0, tl.int8)
    if zeros_ptr is not None:
        zeros = tl.load(zeros_ptr + offs_group, mask=group_mask, other=0).to(tl.int8)
    scales = tl.load(scales_ptr + offs_group, mask=group_mask, other=0.0)
    return words, scales, zeros


@triton.jit
def prepare_activations(
    x_row_ptr: tl.tensor,  # [K] one token's input features
    order_ptr: tl.tensor,  # [K] act-order: the column of `x` for each of the weight's, or None
    norm_weight_ptr: tl.tensor,  # [K], or None
    eps: tl.tensor,
    words: tl.tensor,  # from `load_quantized_rows`; only its shape is used
    K: tl.constexpr,
    FORMAT: tl.constexpr,  # a key of `QUANTIZED_BITS`
    NORM: tl.constexpr,  # one of `RMS_KINDS`, or "" for none
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Load one token's activations, times the norm weight, as `quantized_dot` needs them.

    Returns three things:
    - a tuple of [chunks, 1, words] multipliers: one at 8 bits, and one for each of a word's
      eight values at 4 bits;
    - each chunk's sum [chunks, 1], for the zero points;
    - the RMSNorm's `1 / rms` [1, 1], which is applied last.
    """
    NUM_CHUNKS: tl.constexpr = words.shape[0]
    IS_4_BIT: tl.constexpr = is_4_bit(FORMAT)
    tl.static_assert(IS_4_BIT or FORMAT == "fp8" or FORMAT == "int8")
    CHUNK_SIZE: tl.constexpr = INT4_PACK_SIZE if IS_4_BIT else 8
    chunk_starts = tl.arange(0, NUM_CHUNKS)[:, None, None] * CHUNK_SIZE
    multipliers = ()
    squares = tl.zeros((NUM_CHUNKS, 1, 8), tl.float32)
    sums = squares
    # Eight columns at a time. At 4 bits, they are value `p` of each 16-bit half of the four words.
    for p in tl.static_range(CHUNK_SIZE // 8):
        offs_k = chunk_starts + 8 * p + tl.arange(0, 8)[None, None, :]
        if order_ptr is not None:
            order_ptrs = order_ptr + offs_k
            offs_k = tl.load(order_ptrs, mask=chunk_starts < K, other=0)
        x_ptrs = x_row_ptr + offs_k
        mask = chunk_starts < K
        x = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
        squares += x * x
        x *= load_norm_weight(norm_weight_ptr, offs_k, mask, NORM)
        sums += x
        if IS_4_BIT:
            # Even columns are in the low halves of the words, and odd columns in the high halves.
            low, high = tl.split(tl.reshape(x, (NUM_CHUNKS, 1, 4, 2)))
            low *= _compensation(4 * p, FORMAT)
            high *= _compensation(16 + 4 * p, FORMAT)
            multipliers += (low, high)  # type: ignore[assignment]
        else:
            multipliers += (x,)  # type: ignore[assignment]
    inv_rms = tl.full((1, 1), 1.0, tl.float32)
    if NORM != "":
        inv_rms = tl.rsqrt(tl.sum(tl.sum(squares, 2), 0, keep_dims=True) / K + eps)
    return multipliers, tl.sum(sums, 2), inv_rms


@triton.jit
def quantized_dot(tile: tl.tuple, activations: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """[1, BLOCK_N]: the result of `load_quantized_rows` times that of `prepare_activations`."""
    words, scales, zeros = tile
    multipliers, x_sums, inv_rms = activations
    if FORMAT == "int4":
        acc = tl.zeros(words.shape, tl.float32)
        for i in tl.static_range(8):  # nibble i // 2 of the low half, then of the high half
            acc += _nibble_as_float(words, i % 2 * 16 + i // 2 * 4) * multipliers[i]
        chunk_sums = tl.sum(acc, 2) * 2.0**49 - zeros.to(tl.float32) * x_sums
    elif FORMAT == "mxfp4":
        acc = tl.zeros(words.shape, tl.float32)
        for i in tl.static_range(8):
            acc += word_as_float32(words, i // 2, i % 2) * multipliers[i]
        chunk_sums = tl.sum(acc, 2) * 2.0**26
        scales = scale_as_float32(scales)
    else:
        chunk_sums = tl.sum(widen(words) * multipliers[0], 2)
        if FORMAT == "int8":
            chunk_sums -= zeros.to(tl.float32) * x_sums
    return tl.sum(chunk_sums * scales.to(tl.float32), 0, keep_dims=True) * inv_rms


@triton.jit
def _nibble_as_float(words: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Mask the nibble at `BIT`, and read the word as a float32."""
    SHIFT: tl.constexpr = 8 if BIT >= 24 else 0  # the top two nibbles must leave the exponent
    return ((words >> SHIFT) & (15 << (BIT - SHIFT))).to(tl.float32, bitcast=True)


@triton.jit
def _compensation(BIT: tl.constexpr, FORMAT: tl.constexpr) -> tl.constexpr:
    """`2^(100 - b)`, where b is the bit at which `_nibble_as_float` leaves the nibble at `BIT`."""
    if FORMAT == "mxfp4":  # its values all end in one place
        return 2.0**100
    else:
        return 2.0 ** (100 - (BIT - 8 if BIT >= 24 else BIT))
