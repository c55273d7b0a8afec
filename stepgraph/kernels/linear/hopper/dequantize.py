"""Dequantizing 4-bit words straight into the registers that `wgmma` reads its left operand from.

In that operand, thread t of each four holds columns 2t and 2t + 1 of every eight. `weight.py` packs
those of 32 columns into int32 number t, so no value has to move between threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.linear.mxfp4_bits import (
    dequantize_words_asm,
    in_column_order,
    multiplier_bits,
)


@gluon.jit
def pack_groups(scales: gl.tensor, zeros: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """One uint32 for each group: its scale in DTYPE, and above it `-(base + zero)`.

    `_dequantize_int4` in `linear/dequantize.py` explains the base.
    """
    MINUS_BASE_BITS: gl.constexpr = 0xC300 if DTYPE.is_bf16() else 0xE400
    scale_bits = scales.to(gl.float32).to(DTYPE).to(gl.uint16, bitcast=True)
    return (zeros.to(gl.uint32) | MINUS_BASE_BITS) << 16 | scale_bits.to(gl.uint32)


@gluon.jit
def pack_mxfp4_groups(scale_pairs: gl.tensor) -> gl.tensor:
    """From the uint16 that holds two groups' scales, a uint32 with their `multiplier_bits`."""
    scale_pairs = scale_pairs.to(gl.uint32)
    return multiplier_bits(scale_pairs >> 8) << 16 | multiplier_bits(scale_pairs & 0xFF)


@gluon.jit
def load_chunk(
    weight: gl.shared_memory_descriptor,  # [BLOCK_N, BLOCK_K / 4] int16
    table: gl.shared_memory_descriptor,  # [groups, BLOCK_N] from `pack_groups` or its like
    first_group: gl.tensor,  # the index there of the tile's first column
    CHUNK: gl.constexpr,  # its index in the tile
    CHUNK_K: gl.constexpr,  # its columns: 32 or 64
    GROUP_SIZE: gl.constexpr,
    OPERAND: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A chunk's words [BLOCK_N, CHUNK_K / 4], and their groups."""
    words = weight.slice(CHUNK * CHUNK_K // 4, CHUNK_K // 4, dim=1).load(OPERAND)
    index = first_group + CHUNK * CHUNK_K // GROUP_SIZE
    groups = table.index(index).load(gl.SliceLayout(1, OPERAND))[:, None]
    if GROUP_SIZE < CHUNK_K:  # the chunk is two groups
        second = table.index(index + 1).load(gl.SliceLayout(1, OPERAND))[:, None]
        offs_word = gl.arange(0, CHUNK_K // 4, gl.SliceLayout(0, OPERAND))[None, :]
        groups = gl.where(offs_word < GROUP_SIZE // 4, groups, second)
    return words, groups


@gluon.jit
def dequantize_int4_chunk(words: gl.tensor, groups: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """[BLOCK_N, CHUNK_K], in the layout of `words`."""
    scales = groups.to(gl.uint16)
    offsets = (groups >> 16).to(gl.uint16)
    nibbles = gl.inline_asm_elementwise(
        _dequantize_word_asm(DTYPE.is_bf16()),
        "=r,=r,=r,=r,r,r,r",
        [words, offsets, scales],
        (gl.int16, gl.int16, gl.int16, gl.int16),
        is_pure=False,  # or it may sink between two `wgmma`, and ptxas would serialize them
        pack=2,
    )
    values = in_column_order(nibbles).to(DTYPE, bitcast=True)
    return gl.convert_layout(values, words.type.layout, assert_trivial=True)


@gluon.jit
def dequantize_mxfp4_chunk(words: gl.tensor, groups: gl.tensor, CHUNK: gl.constexpr) -> gl.tensor:
    """As for INT4, in bfloat16, and too small by `DEFERRED_SCALE`."""
    NUM_WORDS: gl.constexpr = words.shape[1]
    offs_word = CHUNK * NUM_WORDS + gl.arange(0, NUM_WORDS, gl.SliceLayout(0, words.type.layout))
    is_first_group = offs_word[None, :] % 16 < 8
    multipliers = gl.where(is_first_group, groups.to(gl.uint16), (groups >> 16).to(gl.uint16))
    bits = gl.inline_asm_elementwise(
        dequantize_words_asm(),
        "=r,=r,=r,=r,r,r",
        [words, multipliers],
        (gl.int16, gl.int16, gl.int16, gl.int16),
        is_pure=False,
        pack=2,
    )
    values = in_column_order(bits).to(gl.bfloat16, bitcast=True)
    return gl.convert_layout(values, words.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _dequantize_word_asm(is_bf16: bool) -> str:
    """PTX for two adjacent words $4, with offsets $5 and scales $6. $0 to $3 take each nibble."""
    dtype = "bf16x2" if is_bf16 else "f16x2"
    base = "4300" if is_bf16 else "6400"
    lines = [".reg .b32 q<4>;"]
    for p in range(4):
        lines += [
            f"shr.u32 q{p}, $4, {4 * p};",
            f"lop3.b32 q{p}, q{p}, 0x000F000F, 0x{base}{base}, 0xEA;",
            f"add.rn.{dtype} q{p}, q{p}, $5;",
            f"mul.rn.{dtype} q{p}, q{p}, $6;",
        ]
    # Results are written last, since one may share a register with an input.
    lines += [f"mov.b32 ${p}, q{p};" for p in range(4)]
    return "{ " + " ".join(lines) + " }"
