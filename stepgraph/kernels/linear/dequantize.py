"""Tiles of packed weights, in the type of the activations that they will meet."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.linear import weight as weights
from stepgraph.kernels.linear.epilogue import line_at
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.pdl import INTERPRETED

BUNDLE = tl.constexpr(weights.BUNDLE)
SYMMETRIC_ZERO = tl.constexpr(weights.SYMMETRIC_ZERO)


def tile_arguments(weight: Weight) -> tuple[Tensor | None, ...]:
    """The data, scales and zeros. A tile reads 4-bit values 16 bits at a time."""
    data = weight.data.view(torch.int16) if weight.bits == 4 else weight.data
    return data, weight.scales, weight.zeros


def unpack_in_order(weight: Weight, dtype: torch.dtype) -> Tensor:
    """A passing copy for cuBLAS, with its columns as they are stored."""
    if weight.scales is None:
        return weight.data
    output = weight.data.new_empty((weight.lines, weight.inputs), dtype=dtype)
    _unpack[(triton.cdiv(weight.lines, 16), triton.cdiv(weight.inputs, 256))](
        *tile_arguments(weight), output, weight.lines, weight.inputs, GROUP=weight.group_size,
        LINES=16, INPUTS=256,
    )  # fmt: skip
    return output


@triton.jit
def _unpack(
    data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, output: tl.tensor, lines: tl.tensor,
    inputs: tl.tensor, GROUP: tl.constexpr, LINES: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """One program unpacks one tile."""
    line = line_at(tl.program_id(0) * LINES + tl.arange(0, LINES), lines, False)[:, None]
    start = tl.program_id(1) * INPUTS
    tile = unpacked_tile(
        data, scales, zeros, line, start, inputs, GROUP, INPUTS, output.dtype.element_ty
    )
    column = start + tl.arange(0, INPUTS)[None, :]
    tl.store(output + line * inputs + column, tile, column < inputs)


@triton.jit
def unpacked_tile(
    data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, line: tl.tensor, start: tl.tensor,
    inputs: tl.tensor, GROUP: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[lines, INPUTS] from column `start`, with zeros past the last input."""
    PLANES: tl.constexpr = 4 if data.dtype.element_ty == tl.int16 else 1
    UNIT: tl.constexpr = 8 if PLANES == 4 else 16  # 16 bytes: counting in them shows the alignment
    word = start // (PLANES * UNIT) * UNIT + tl.arange(0, INPUTS // PLANES)[None, :]
    count = inputs // (PLANES * UNIT) * UNIT
    words = tl.load(data + line * count + word, word < count, 0.0)
    if scales is None:
        return words.to(tl.float32).to(KIND)
    else:
        first = start + tl.arange(0, max(1, INPUTS // max(GROUP, BUNDLE)))[None, :] * GROUP
        group = line * tl.cdiv(inputs, GROUP) + first // GROUP
        scale = tl.load(scales + group, first < inputs, 0.0).to(tl.float32)
        if PLANES == 1:
            return (words.to(tl.float32) * _spread(scale, INPUTS)).to(KIND)
        else:
            zero = tl.full(group.shape, SYMMETRIC_ZERO, tl.uint8)
            if zeros is not None:
                zero = tl.load(zeros + group, first < inputs, 0)
            return _from_nibbles(words, scale, zero, KIND)


@triton.jit
def _from_nibbles(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """A nibble becomes the last bits of 128 or 1024, which goes again together with the zero."""
    LINES: tl.constexpr = words.shape[0]
    INPUTS: tl.constexpr = 4 * words.shape[1]
    bundles = tl.reshape(words, (LINES, INPUTS // BUNDLE, 1, 8))
    bundles = tl.broadcast_to(bundles, (LINES, INPUTS // BUNDLE, 4, 8))
    words, shift = tl.reshape(bundles, (LINES, INPUTS)), tl.arange(0, INPUTS)[None, :] // 8 % 4 * 4
    if INTERPRETED or KIND.primitive_bitwidth == 32:
        values = (words >> shift & 15).to(tl.float32) - _spread(zero, INPUTS)
        return (values * _spread(scale, INPUTS)).to(KIND)
    else:
        BRAIN: tl.constexpr = KIND.is_bf16()
        offset = (zero.to(tl.uint16) | (0xC300 if BRAIN else 0xE400)).to(KIND, bitcast=True)
        operands = words, shift, _spread(offset, INPUTS), _spread(scale.to(KIND), INPUTS)
        code: tl.constexpr = _unpacking_of_a_pair(BRAIN)
        return tl.inline_asm_elementwise(code, "=r,r,r,r,r,r", operands, offset.dtype, True, pack=2)


@triton.constexpr_function
def _unpacking_of_a_pair(brain: bool) -> str:
    kind, one, base = ("bf16", "3F80", "4300") if brain else ("f16", "3C00", "6400")
    return (
        f"{{ .reg .b32 q, one, nil; mov.b32 one, 0x{one}{one}; mov.b32 nil, 0x80008000; "
        f"shr.u32 q, $1, $2; lop3.b32 q, q, 0x000F000F, 0x{base}{base}, 0xEA; "
        f"fma.rn.{kind}x2 q, q, one, $4; fma.rn.{kind}x2 $0, q, $5, nil; }}"
    )


@triton.jit
def _spread(x: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """From [lines, groups] to [lines, INPUTS]."""
    each = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], INPUTS // x.shape[1]))
    return tl.reshape(each, (x.shape[0], INPUTS))
