"""Matrix products for a token or two, in which a program holds whole lines and sums along them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.linear.epilogue import finished, line_at
from stepgraph.kernels.linear.gemv_quantized import hold_packed, load_inputs, reduce_packed
from stepgraph.kernels.linear.norm_activation import load_or, standardized
from stepgraph.kernels.linear.projection_reference import NO_NORM, Norm, Projection
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.tiles import ReductionTiles


class Choices(NamedTuple):
    """Makes it a product for each (token, chosen expert)."""

    experts: Tensor | None = None  # [tokens, top_k]
    shares: Tensor | None = None  # for the second of an expert's products, which they multiply


_DENSE = Choices()


def takes_norm(norm: Norm, projection: Projection) -> bool:
    weight = projection.weight
    return weight.scales is None or (norm.kind == "rms" and weight.order is None)


def by_reduction(
    x: Tensor, norm: Norm | None, projection: Projection, residual: Tensor | None,
    tiles: ReductionTiles, choices: Choices = _DENSE, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    weight, norm = projection.weight, norm or NO_NORM
    rows = len(x) if choices.experts is None else choices.experts.numel()
    together = rows if rows <= 2 and choices.experts is None else 1
    output = x.new_empty((rows, projection.outputs), dtype=dtype)
    programs = triton.cdiv(weight.lines, tiles.lines * tiles.rounds)
    shared = (
        x,
        norm.gain,
        projection.bias,
        residual,
        *choices,
        output,
        norm.eps,
        projection.factor,
    )
    constants = {
        "TOKENS": together, "REPEATS": rows // len(x), "INPUTS": weight.inputs,
        "PADDED": triton.next_power_of_2(weight.inputs), "OUTPUTS": projection.outputs,
        "LINES": tiles.lines, "NORM": norm.kind, "ACTIVATION": projection.activation,
        "GATED": projection.gated, "num_warps": tiles.warps, **pdl_options(),
    }  # fmt: skip
    if weight.scales is None:
        _reduce_lines[(programs, rows // together)](*shared, weight.data, norm.shift, **constants)
    else:
        _reduce_packed_lines[(programs, rows // together)](
            *shared, *weight, **constants, GROUP=weight.group_size, ROUNDS=tiles.rounds
        )
    return output


@triton.jit
def _reduce_lines(
    x: tl.tensor, gain: tl.tensor, bias: tl.tensor, residual: tl.tensor, chosen: tl.tensor,
    shares: tl.tensor, output: tl.tensor, eps: tl.tensor, factor: tl.tensor, weight: tl.tensor,
    shift: tl.tensor, TOKENS: tl.constexpr, REPEATS: tl.constexpr, INPUTS: tl.constexpr,
    PADDED: tl.constexpr, OUTPUTS: tl.constexpr, LINES: tl.constexpr, NORM: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program holds a few whole lines of the weight in registers before its input exists."""
    expert, factor = _begin(chosen, shares, factor, USE_PDL)
    line = line_at(tl.program_id(0) * LINES + tl.arange(0, LINES), OUTPUTS, GATED)[:, None]
    line += expert * (2 * OUTPUTS if GATED else OUTPUTS)
    column = tl.arange(0, PADDED)[None, :]
    real = column < INPUTS
    lines = tl.load(weight + line * INPUTS + column, real, 0.0, eviction_policy="evict_first")
    gains, shifts = load_or(gain, column, real, 1.0), load_or(shift, column, real, 0.0)
    biases = load_or(bias, line, line >= 0, 0.0)
    pdl_wait(USE_PDL)

    WIDTH: tl.constexpr = LINES // 2 if GATED else LINES
    first = tl.program_id(1) * TOKENS
    place = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    for token in tl.static_range(TOKENS):
        cell = (first + token) * OUTPUTS + place
        earlier = load_or(residual, cell, place < OUTPUTS, 0.0)
        row = tl.load(x + (first + token) // REPEATS * INPUTS + column, real, 0.0).to(tl.float32)
        if NORM != "":
            row = standardized(row, real, eps, INPUTS, NORM) * gains
            if shift is not None:
                row += shifts
        y = tl.sum(lines.to(tl.float32) * row, 1, keep_dims=True) + biases
        y = finished(tl.trans(y), ACTIVATION, GATED) * factor + earlier
        tl.store(output + cell, y, place < OUTPUTS)


@triton.jit
def _reduce_packed_lines(
    x: tl.tensor, gain: tl.tensor, bias: tl.tensor, residual: tl.tensor, chosen: tl.tensor,
    shares: tl.tensor, output: tl.tensor, eps: tl.tensor, factor: tl.tensor, data: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, order: tl.tensor, GROUP: tl.constexpr,
    ROUNDS: tl.constexpr, TOKENS: tl.constexpr, REPEATS: tl.constexpr, INPUTS: tl.constexpr,
    PADDED: tl.constexpr, OUTPUTS: tl.constexpr, LINES: tl.constexpr, NORM: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program prepares its inputs once for several rounds of lines."""
    WIDTH: tl.constexpr = LINES // 2 if GATED else LINES
    expert, factor = _begin(chosen, shares, factor, USE_PDL)
    skipped, member = expert * (2 * OUTPUTS if GATED else OUTPUTS), tl.arange(0, LINES)[None, :]
    line = line_at(tl.program_id(0) * LINES + member, OUTPUTS, GATED)
    coming = hold_packed(data, scales, zeros, skipped + line, True, INPUTS, PADDED, GROUP)
    if order is not None:
        order += expert * INPUTS
    pdl_wait(USE_PDL)

    first, rows = tl.program_id(1) * TOKENS, ()
    for token in tl.static_range(TOKENS):
        source = x + (first + token) // REPEATS * INPUTS
        rows += (load_inputs(source, order, gain, eps, coming[0], INPUTS, NORM),)  # type: ignore[assignment]
    for turn in tl.range(ROUNDS, num_stages=1):
        block, held = tl.program_id(0) + turn * tl.num_programs(0), coming
        place = block * WIDTH + tl.arange(0, WIDTH)[None, :]
        biases = load_or(bias, line, line >= 0, 0.0)
        if ROUNDS > 1:
            line = line_at((block + tl.num_programs(0)) * LINES + member, OUTPUTS, GATED)
            more = turn + 1 < ROUNDS
            coming = hold_packed(data, scales, zeros, skipped + line, more, INPUTS, PADDED, GROUP)
        for token in tl.static_range(TOKENS):
            cell = (first + token) * OUTPUTS + place
            earlier = load_or(residual, cell, place < OUTPUTS, 0.0)
            y = finished(reduce_packed(held, rows[token]) + biases, ACTIVATION, GATED)
            tl.store(output + cell, y * factor + earlier, place < OUTPUTS)


@triton.jit
def _begin(
    chosen: tl.tensor, shares: tl.tensor, factor: tl.tensor, USE_PDL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's expert and factor.

    An expert's first product must wait for the choice, and so vouches for it to the second.
    """
    pdl_wait(USE_PDL and chosen is not None and shares is None)
    pdl_launch_dependents(USE_PDL)
    expert = tl.zeros((), tl.int64)
    if chosen is not None:
        expert = tl.maximum(tl.load(chosen + tl.program_id(1)), 0).to(tl.int64)
    if shares is not None:
        factor *= tl.load(shares + tl.program_id(1))
    return expert, factor
