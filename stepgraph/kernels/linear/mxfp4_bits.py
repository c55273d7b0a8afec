"""Turning the words of `mxfp4.py` into floats, for the GEMV and both GEMMs.

A value's bits are moved to bits 15, 8, 7 and 6, and the others are masked. The fourth value's are
13, 14, 10 and 11. Shifted right by 7, its mantissa and low exponent bit are where they belong, and
the other two are in bits 3 and 4. A product with 1 + 2^5 + 2^11 then copies those to bits 8 and 15.
"""

import triton
import triton.language as tl

from stepgraph.kernels.gpu import INTERPRETED

DEFERRED_SCALE = tl.constexpr(2.0**32)
"""What `dequantize_ptx` leaves out of its results, so that it multiplies only once."""


@triton.jit
def word_as_float32(words: tl.tensor, INDEX: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """2^-126 times value number `INDEX` of the low (0) or high (1) word in each int32."""
    TO_HIGH_HALF: tl.constexpr = 16 - 16 * HALF
    if INDEX < 3:
        bits = words << (3 * INDEX + TO_HIGH_HALF)
    else:
        bits = (words >> 7 & 0x00D800D8) * (2081 << TO_HIGH_HALF)
    return (bits & (0x81C00000 - 2**32)).to(tl.float32, bitcast=True)


@triton.jit
def scale_as_float32(scale_bytes: tl.tensor) -> tl.tensor:
    return (scale_bytes.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def multiplier_bits(scale_bytes: tl.tensor) -> tl.tensor:
    """The bits of the bfloat16 `scale * 2^126 / DEFERRED_SCALE`."""
    return (scale_bytes + 94) << 7


@triton.constexpr_function
def dequantize_ptx(name: str, words: str, multipliers: str) -> str:
    """PTX for two adjacent words and their `multiplier_bits`, in the registers of those names.

    It declares four registers, `name` and a digit, which take each of the words' four values.
    """
    lines = [
        f".reg .b32 {name}<4>, {name}_nil;",
        f"mov.b32 {name}_nil, 0x80008000;",
        f"mov.b32 {name}0, {words};",
        f"shl.b32 {name}1, {words}, 3;",
        f"shl.b32 {name}2, {words}, 6;",
        f"shr.u32 {name}3, {words}, 7;",
        f"and.b32 {name}3, {name}3, 0x00D800D8;",
        f"mul.lo.u32 {name}3, {name}3, 2081;",
    ]
    for value in (f"{name}{index}" for index in range(4)):
        lines.append(f"and.b32 {value}, {value}, 0x81C081C0;")
        lines.append(f"fma.rn.bf16x2 {value}, {value}, {multipliers}, {name}_nil;")
    return " ".join(lines)


@triton.constexpr_function
def dequantize_words_asm() -> str:
    """`dequantize_ptx` from $4 and $5 to $0 to $3."""
    # Results are written last, since one may share a register with an input.
    moves = " ".join(f"mov.b32 ${index}, q{index};" for index in range(4))
    return "{ " + dequantize_ptx("q", "$4", "$5") + moves + " }"


@triton.jit
def dequantize_tile(
    words: tl.tensor,  # [BLOCK_N, BLOCK_K / 4] int16
    scale_bytes: tl.tensor,  # likewise: that of each word's pack
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K]."""
    if INTERPRETED or not DTYPE.is_bf16():
        scales = scale_as_float32(scale_bytes)
        values = ()
        for index in tl.static_range(4):
            value = word_as_float32(words.to(tl.int32), index, 0) * 2.0**126
            values += ((value * scales).to(DTYPE),)  # type: ignore[assignment]
        return in_column_order(values)
    else:
        bits = tl.inline_asm_elementwise(
            dequantize_words_asm(),
            "=r,=r,=r,=r,r,r",
            [words, multiplier_bits(scale_bytes.to(tl.int16))],
            (tl.int16, tl.int16, tl.int16, tl.int16),
            is_pure=True,
            pack=2,
        )
        return in_column_order(bits).to(DTYPE, bitcast=True) * tl.full((), DEFERRED_SCALE, DTYPE)


@triton.jit
def in_column_order(values: tl.tuple) -> tl.tensor:
    """From each word's four values, [BLOCK_N, BLOCK_K / 4] each, to [BLOCK_N, BLOCK_K]."""
    BLOCK_N: tl.constexpr = values[0].shape[0]
    BLOCK_K: tl.constexpr = 4 * values[0].shape[1]
    joined = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    by_pack = joined.reshape(BLOCK_N, BLOCK_K // 32, 8, 4)  # [rows, pack, word, index]
    return by_pack.permute(0, 1, 3, 2).reshape(BLOCK_N, BLOCK_K)
