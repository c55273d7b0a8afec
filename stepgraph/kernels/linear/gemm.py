"""Matrix products on tensor cores, for so few tokens that reading the weights is most of the cost.

The weight is the left operand, because tensor cores want that one tall.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.linear.dequantize import tile_arguments, unpacked_tile
from stepgraph.kernels.linear.epilogue import finished, line_at
from stepgraph.kernels.linear.norm_activation import load_or
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch
from stepgraph.kernels.tiles import DotTiles

_AHEAD = tl.constexpr(1024)
"""So many inputs of each line are fetched into the L2 cache while the kernel before still runs."""
_WHOLE_LINE = tl.constexpr(2**30)


def by_dot(
    x: Tensor, projection: Projection, tiles: DotTiles, dtype: torch.dtype | None = None
) -> Tensor:
    """[splits, tokens, outputs]. Only a bare product may be split, into float32 parts to sum.

    `x` has its columns in the weight's order.
    """
    (tokens, inputs), weight = x.shape, projection.weight
    kind = dtype if tiles.splits == 1 else torch.float32
    output = x.new_empty((tiles.splits, tokens, projection.outputs), dtype=kind)
    span = triton.cdiv(inputs, tiles.splits * tiles.inputs) * tiles.inputs
    line_tiles = triton.cdiv(weight.lines, tiles.lines)
    _multiply_tiles[(triton.cdiv(tokens, tiles.tokens), tiles.splits, line_tiles)](
        x, *tile_arguments(weight), projection.bias, output, tokens, inputs, projection.outputs,
        span, projection.factor, TOKENS=tiles.tokens, LINES=tiles.lines, INPUTS=tiles.inputs,
        GROUP=_group(projection), THREADS=32 * tiles.warps, EVEN=span * tiles.splits == inputs,
        ACTIVATION=projection.activation, GATED=projection.gated, num_warps=tiles.warps,
        num_stages=tiles.stages, **pdl_options(),
    )  # fmt: skip
    return output


def by_grouped_dot(
    x: Tensor, projection: Projection, groups: tuple[Tensor, Tensor], top_k: int,
    shares: Tensor | None, tiles: DotTiles,
) -> Tensor:  # fmt: skip
    """[tokens * top_k, outputs]. `x` has a row a token or, with `shares`, one for each choice."""
    weight, (experts, tokens) = projection.weight, groups[1].shape
    output = x.new_empty((tokens * top_k, projection.outputs))
    most = min(len(output), len(output) // tiles.tokens + experts)
    token_tiles = min(most, experts * triton.cdiv(tokens, tiles.tokens))
    _multiply_expert_tiles[(token_tiles * triton.cdiv(weight.lines, tiles.lines),)](
        x, *tile_arguments(weight), weight.order, *groups, shares, output, tokens, weight.inputs,
        projection.outputs, projection.factor,
        EXPERTS=experts, PADDED=triton.next_power_of_2(experts),
        REPEATS=len(output) // len(x), TOKENS=tiles.tokens, LINES=tiles.lines, INPUTS=tiles.inputs,
        GROUP=_group(projection), EVEN=weight.inputs % tiles.inputs == 0,
        ACTIVATION=projection.activation, GATED=projection.gated, num_warps=tiles.warps,
        num_stages=tiles.stages, **pdl_options(),
    )  # fmt: skip
    return output


def _group(projection: Projection) -> int:
    """Weights of all sizes that have no groups share one compiled kernel."""
    weight = projection.weight
    return weight.group_size if weight.group_size < weight.inputs else _WHOLE_LINE.value


@triton.jit(do_not_specialize=["tokens"])
def _multiply_tiles(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, bias: tl.tensor,
    output: tl.tensor, tokens: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, span: tl.tensor,
    factor: tl.tensor, TOKENS: tl.constexpr, LINES: tl.constexpr, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, THREADS: tl.constexpr, EVEN: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of lines by a tile of tokens, over one span of the inputs."""
    PACKING: tl.constexpr = 4 if data.dtype.element_ty == tl.int16 else 1
    pdl_launch_dependents(USE_PDL)
    split, first_line = tl.program_id(1), tl.program_id(2) * LINES
    if tl.program_id(0) == 0:
        thread, share = tl.arange(0, THREADS), tl.minimum(span, _AHEAD) // (THREADS // LINES)
        begin = split * span + thread // LINES * share
        wanted = line_at(first_line + thread % LINES, outputs, GATED) * inputs + begin
        prefetch(data + wanted // PACKING, tl.minimum(share, inputs - begin) // PACKING, USE_PDL)
    line = line_at(first_line + tl.arange(0, LINES), outputs, GATED)[:, None]
    biases = load_or(bias, line, line >= 0, 0.0)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    if TOKENS >= 128:  # only these tiles meet thousands of tokens
        token = token.to(tl.int64)
    pdl_wait(USE_PDL)

    total = _multiply_span(
        data, scales, zeros, None, line, x + token * inputs, token < tokens, split * span, span,
        inputs, GROUP, INPUTS, EVEN, "evict_first",
    )  # fmt: skip
    y = finished(tl.trans(total + biases), ACTIVATION, GATED) * factor
    place = tl.program_id(2) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    cell = output + (split * tokens + token) * outputs + place
    tl.store(cell, y, (token < tokens) & (place < outputs))


@triton.jit(do_not_specialize=["tokens"])
def _multiply_expert_tiles(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    counts: tl.tensor, pairs: tl.tensor, shares: tl.tensor, output: tl.tensor, tokens: tl.tensor,
    inputs: tl.tensor, outputs: tl.tensor, factor: tl.tensor, EXPERTS: tl.constexpr,
    PADDED: tl.constexpr, REPEATS: tl.constexpr, TOKENS: tl.constexpr, LINES: tl.constexpr,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, EVEN: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of one expert's lines by a tile of that expert's tokens.

    The first product must wait for the groups, and so vouches for them to the second.
    """
    pdl_wait(USE_PDL and shares is None)
    pdl_launch_dependents(USE_PDL)
    lines = 2 * outputs if GATED else outputs
    tile = tl.program_id(0) // tl.cdiv(lines, LINES)
    line_tile = tl.program_id(0) % tl.cdiv(lines, LINES)
    each = tl.arange(0, PADDED)
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(sizes, TOKENS), 0)
    expert = tl.sum((ends <= tile).to(tl.int32))
    if expert < EXPERTS:
        count = tl.load(counts + expert)
        member = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * TOKENS + tl.arange(0, TOKENS)
        real = (member < count)[:, None]
        pair = tl.load(pairs + expert * tokens + member, member < count, 0).to(tl.int64)[:, None]
        line = line_at(line_tile * LINES + tl.arange(0, LINES), outputs, GATED)[:, None]
        if order is not None:
            order += expert * inputs
        pdl_wait(USE_PDL and shares is not None)
        total = _multiply_span(
            data, scales, zeros, order, line + expert * lines, x + pair // REPEATS * inputs, real,
            0, inputs, inputs, GROUP, INPUTS, EVEN, "evict_first" if TOKENS <= 32 else "",
        )  # fmt: skip
        y = finished(tl.trans(total), ACTIVATION, GATED) * (factor * load_or(shares, pair, real, 1))
        place = line_tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
        tl.store(output + pair * outputs + place, y, real & (place < outputs))
    elif tl.program_id(0) == 0:  # a step of nothing but padding
        pdl_wait(USE_PDL)


@triton.jit
def _multiply_span(
    data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor, line: tl.tensor,
    sources: tl.tensor, real: tl.tensor, begin: tl.tensor, span: tl.tensor, inputs: tl.tensor,
    GROUP: tl.constexpr, INPUTS: tl.constexpr, EVEN: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[lines, tokens], for the rows that start at `sources`."""
    KIND: tl.constexpr = sources.dtype.element_ty
    SCALED_LAST: tl.constexpr = data.dtype.element_ty.is_fp8() and GROUP == _WHOLE_LINE
    column = begin + tl.arange(0, INPUTS)[None, :]
    left, right = data + line * inputs + column, sources + column
    total = tl.zeros((line.shape[0], sources.shape[0]), tl.float32)
    for start in range(0, span, INPUTS):
        inside = True if EVEN else column + start < inputs
        if SCALED_LAST:
            lines = unpacked_tile(data, None, None, line, begin + start, inputs, 0, INPUTS, KIND)
        elif scales is not None:
            lines = unpacked_tile(
                data, scales, zeros, line, begin + start, inputs, GROUP, INPUTS, KIND
            )
        elif EVEN:
            lines = tl.load(left + start, eviction_policy=EVICTION)
        else:
            lines = tl.load(left + start, inside, 0.0)
        if order is None:
            rows = tl.load(right + start, real & inside, 0.0)
        else:
            rows = tl.load(sources + tl.load(order + column + start, inside, 0), real & inside, 0.0)
        total = tl.dot(lines, tl.trans(rows), total, input_precision="ieee")
    if SCALED_LAST:
        total *= tl.load(scales + line)
    return total
