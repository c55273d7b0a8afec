"""Reductions along packed lines. At 4 bits, arithmetic can take as long as reading.

Tensors are [chunks, lines, lanes], and a chunk is what one thread loads of a line. Triton spreads
threads along the first dimension, so that all get one layout.
"""

import triton
import triton.language as tl

from stepgraph.kernels.linear.dequantize import BUNDLE, SYMMETRIC_ZERO
from stepgraph.kernels.linear.norm_activation import load_or


@triton.jit
def hold_packed(
    data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, line: tl.tensor, wanted: tl.tensor,
    INPUTS: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The chunks of `line` [1, lines], and each one's scale and zero."""
    LANES: tl.constexpr = 4 if data.dtype.element_ty == tl.int32 else 8
    SIZE: tl.constexpr = BUNDLE if LANES == 4 else 8
    chunk = tl.arange(0, PADDED // SIZE)[:, None]
    real = (chunk < INPUTS // SIZE) & wanted
    cells = (line * (INPUTS // SIZE * LANES) + chunk * LANES)[:, :, None] + tl.arange(0, LANES)
    held = tl.load(data + cells, real[:, :, None], 0.0, eviction_policy="evict_first")
    if GROUP >= INPUTS:
        group, real = line, line >= 0
    else:
        group = line * tl.cdiv(INPUTS, GROUP) + chunk // (GROUP // SIZE)
    zero = tl.full(group.shape, SYMMETRIC_ZERO, tl.uint8)
    if zeros is not None:
        zero = tl.load(zeros + group, real, 0)
    return held, tl.load(scales + group, real, 0.0), zero


@triton.jit
def load_inputs(
    source: tl.tensor, order: tl.tensor, gain: tl.tensor, eps: tl.tensor, held: tl.tensor,
    INPUTS: tl.constexpr, NORM: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:  # fmt: skip
    """What each lane's values multiply, each chunk's sum, and an RMS norm's factor."""
    CHUNKS: tl.constexpr = held.shape[0]
    PLANES: tl.constexpr = 4 if held.dtype == tl.int32 else 1
    first = tl.arange(0, CHUNKS)[:, None, None] * (8 * PLANES)
    rows, squares = (), tl.zeros((CHUNKS, 1, 8), tl.float32)
    sums = squares
    for plane in tl.static_range(PLANES):
        column = first + 8 * plane + tl.arange(0, 8)[None, None, :]
        if order is not None:
            column = tl.load(order + column, first < INPUTS, 0)
        row = tl.load(source + column, first < INPUTS, 0.0).to(tl.float32)
        squares += row * row
        row *= load_or(gain, column, first < INPUTS, 1.0)
        sums += row
        if PLANES == 1:
            rows += (row,)  # type: ignore[assignment]
        else:
            low, high = tl.split(tl.reshape(row, (CHUNKS, 1, 4, 2)))
            rows += (low * _undoing(4 * plane), high * _undoing(16 + 4 * plane))  # type: ignore[assignment]
    norming = tl.full((1, 1), 1.0, tl.float32)
    if NORM != "":
        norming = tl.rsqrt(tl.sum(tl.sum(squares, 2), 0, keep_dims=True) / INPUTS + eps)
    return rows, tl.sum(sums, 2), norming


@triton.jit
def reduce_packed(packed: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """[1, lines]. A nibble costs one mask: in its place, it reads as a subnormal float."""
    held, scale, zero = packed
    rows, row_sums, norming = inputs
    if held.dtype == tl.int32:
        total = tl.zeros(held.shape, tl.float32)
        for index in tl.static_range(8):
            total += _nibbles(held, index % 2 * 16 + index // 2 * 4) * rows[index]
        sums = tl.sum(total, 2) * 2.0**49 - zero.to(tl.float32) * row_sums
    else:
        sums = tl.sum(held.to(tl.float32) * rows[0], 2)
    return tl.sum(sums * scale.to(tl.float32), 0, keep_dims=True) * norming


@triton.jit
def _nibbles(words: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    MOVE: tl.constexpr = 8 if BIT >= 24 else 0  # out of the exponent
    return ((words >> MOVE) & (15 << (BIT - MOVE))).to(tl.float32, bitcast=True)


@triton.jit
def _undoing(BIT: tl.constexpr) -> tl.constexpr:
    """All of the nibble's factor of 2^(bit - 149) but 2^-49, for which a float has no room."""
    return 2.0 ** (100 - (BIT - 8 if BIT >= 24 else BIT))
