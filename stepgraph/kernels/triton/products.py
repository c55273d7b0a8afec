"""Matrix products for so few tokens that reading the weights is all their cost."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.triton.chain import admit_next, await_previous, chained, prefetch
from stepgraph.kernels.triton.rowwise import activated, load_or, standardized
from stepgraph.kernels.triton.tiles import DotTiles, ReductionTiles
from stepgraph.kernels.twins.projection import Norm, Projection

_NO_NORM = Norm("", None, None, 0.0)
_AHEAD = 1024
"""So many inputs of each line are fetched into the L2 cache while the kernel before still runs."""


def by_reduction(
    x: Tensor,
    norm: Norm | None,
    projection: Projection,
    residual: Tensor | None,
    tiles: ReductionTiles,
) -> Tensor:
    (tokens, inputs), norm = x.shape, norm or _NO_NORM
    output = x.new_empty((tokens, projection.outputs))
    _reduce_lines[(triton.cdiv(len(projection.weight), tiles.lines),)](
        x, norm.gain, norm.shift, projection.weight, projection.bias, residual, output, norm.eps,
        TOKENS=tokens, INPUTS=inputs, PADDED=triton.next_power_of_2(inputs),
        OUTPUTS=projection.outputs, LINES=tiles.lines, NORM=norm.kind,
        ACTIVATION=projection.activation, GATED=projection.gated,
        num_warps=tiles.warps, **chained(),
    )  # fmt: skip
    return output


def by_dot(x: Tensor, projection: Projection, tiles: DotTiles) -> Tensor:
    """[splits, tokens, outputs]. Only a bare product may be split, into float32 parts to sum."""
    tokens, inputs = x.shape
    kind = x.dtype if tiles.splits == 1 else torch.float32
    output = x.new_empty((tiles.splits, tokens, projection.outputs), dtype=kind)
    span = triton.cdiv(inputs, tiles.splits * tiles.inputs) * tiles.inputs
    line_tiles = triton.cdiv(len(projection.weight), tiles.lines)
    _multiply_tiles[(triton.cdiv(tokens, tiles.tokens), tiles.splits, line_tiles)](
        x, projection.weight, projection.bias, output, tokens, inputs, projection.outputs, span,
        TOKENS=tiles.tokens, LINES=tiles.lines, INPUTS=tiles.inputs, AHEAD=_AHEAD, THREADS=128,
        EVEN=span * tiles.splits == inputs, ACTIVATION=projection.activation,
        GATED=projection.gated, num_warps=4, num_stages=tiles.stages, **chained(),
    )  # fmt: skip
    return output


@triton.jit
def _reduce_lines(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, output: tl.tensor, eps: tl.tensor, TOKENS: tl.constexpr,
    INPUTS: tl.constexpr, PADDED: tl.constexpr, OUTPUTS: tl.constexpr, LINES: tl.constexpr,
    NORM: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program holds a few whole lines of the weight in registers before its input exists."""
    admit_next(CHAINED)
    line = _line(tl.program_id(0) * LINES + tl.arange(0, LINES), OUTPUTS, GATED)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    real = column < INPUTS
    lines = tl.load(weight + line * INPUTS + column, real, 0.0, eviction_policy="evict_first")
    gains, shifts = load_or(gain, column, real, 1.0), load_or(shift, column, real, 0.0)
    biases = load_or(bias, line, line >= 0, 0.0)
    await_previous(CHAINED)
    WIDTH: tl.constexpr = LINES // 2 if GATED else LINES
    place = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    for token in tl.static_range(TOKENS):
        earlier = load_or(residual, token * OUTPUTS + place, place < OUTPUTS, 0.0)
        row = tl.load(x + token * INPUTS + column, real, 0.0).to(tl.float32)
        if NORM != "":
            row = standardized(row, real, eps, INPUTS, NORM) * gains
            if shift is not None:
                row += shifts
        y = tl.sum(lines.to(tl.float32) * row, 1, keep_dims=True) + biases
        y = _finish(tl.trans(y), ACTIVATION, GATED) + earlier
        tl.store(output + token * OUTPUTS + place, y, place < OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_tiles(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, output: tl.tensor, tokens: tl.tensor,
    inputs: tl.tensor, outputs: tl.tensor, span: tl.tensor, AHEAD: tl.constexpr,
    TOKENS: tl.constexpr, LINES: tl.constexpr, INPUTS: tl.constexpr, THREADS: tl.constexpr,
    EVEN: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of lines by a tile of tokens, over one span of the inputs.

    The weight is the left operand, because tensor cores want that one tall.
    """
    admit_next(CHAINED)
    split, first_line = tl.program_id(1), tl.program_id(2) * LINES
    if tl.program_id(0) == 0:
        thread, share = tl.arange(0, THREADS), tl.minimum(span, AHEAD) // (THREADS // LINES)
        begin = split * span + thread // LINES * share
        wanted = weight + _line(first_line + thread % LINES, outputs, GATED) * inputs + begin
        prefetch(wanted, tl.minimum(share, inputs - begin), CHAINED)
    line = _line(first_line + tl.arange(0, LINES), outputs, GATED)[:, None]
    biases = load_or(bias, line, line >= 0, 0.0)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = split * span + tl.arange(0, INPUTS)[None, :]
    left, right = weight + line * inputs + column, x + token * inputs + column
    await_previous(CHAINED)

    total = tl.zeros((LINES, TOKENS), tl.float32)
    for start in range(0, span, INPUTS):
        if EVEN:
            lines = tl.load(left + start, eviction_policy="evict_first")
            rows = tl.load(right + start, token < tokens, 0.0)
        else:
            lines = tl.load(left + start, column + start < inputs, 0.0)
            rows = tl.load(right + start, (token < tokens) & (column + start < inputs), 0.0)
        total = tl.dot(lines, tl.trans(rows), total)
    y = _finish(tl.trans(total + biases), ACTIVATION, GATED)
    place = tl.program_id(2) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    cell = output + (split * tokens + token) * outputs + place
    tl.store(cell, y, (token < tokens) & (place < outputs))


@triton.jit
def _line(index: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """A gate's line and its partner take turns, so that one tile has both. The last one repeats."""
    if GATED:
        return (tl.minimum(index // 2, outputs - 1) + index % 2 * outputs).to(tl.int64)
    else:
        return tl.minimum(index, outputs - 1).to(tl.int64)


@triton.jit
def _finish(y: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """From [tokens, lines] to [tokens, outputs]."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        return activated(gate, ACTIVATION) * up
    else:
        return activated(y, ACTIVATION)
