"""Norms and activations: as parts of other kernels, and as kernels of their own."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def add_and_normalize(
    parts: Tensor, bias: Tensor | None, residual: Tensor | None, norm: Norm, factor: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`factor` * (the sum of `parts` [splits, tokens, size] + `bias`) + `residual`; its norm."""
    splits, tokens, size = parts.shape
    stream = parts[0] if residual is None else residual.new_empty(residual.shape)
    normed, padded = stream.new_empty(stream.shape), triton.next_power_of_2(size)
    _add_and_normalize[(tokens,)](
        parts, bias, residual, norm.gain, norm.shift, stream, normed, norm.eps, factor,
        SPLITS=splits, SIZE=size, PADDED=padded, NORM=norm.kind,
        num_warps=min(max(padded // (128 if splits > 1 else 256), 1), 16), **pdl_options(),
    )  # fmt: skip
    return stream, normed


def activate(lines: Tensor, projection: Projection) -> Tensor:
    tokens, size = len(lines), projection.outputs
    output = lines.new_empty((tokens, size))
    _activate[(tokens * triton.cdiv(size, 1024),)](
        lines, output, projection.factor, SIZE=size, ACTIVATION=projection.activation,
        GATED=projection.gated, TILE=1024, **pdl_options(),
    )  # fmt: skip
    return output


@triton.jit
def _add_and_normalize(
    parts: tl.tensor, bias: tl.tensor, residual: tl.tensor, gain: tl.tensor, shift: tl.tensor,
    stream: tl.tensor, normed: tl.tensor, eps: tl.tensor, factor: tl.tensor, SPLITS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, NORM: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program finishes one token."""
    pdl_launch_dependents(USE_PDL)
    column = tl.arange(0, PADDED)
    real, cell = column < SIZE, tl.program_id(0).to(tl.int64) * SIZE + column
    gains, shifts = load_or(gain, column, real, 1.0), load_or(shift, column, real, 0.0)
    x = load_or(bias, column, real, 0.0)
    pdl_wait(USE_PDL)
    for split in tl.static_range(SPLITS):
        x += tl.load(parts + split * tl.num_programs(0) * SIZE + cell, real, 0.0).to(tl.float32)
    if residual is not None:
        x = (x * factor + tl.load(residual + cell, real, 0.0)).to(stream.dtype.element_ty)
        tl.store(stream + cell, x, real)
    tl.store(normed + cell, standardized(x, real, eps, SIZE, NORM) * gains + shifts, real)


@triton.jit
def _activate(
    lines: tl.tensor, output: tl.tensor, factor: tl.tensor, SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program activates one tile of one token."""
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    pdl_launch_dependents(USE_PDL)
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    source = lines + token * (2 * SIZE if GATED else SIZE) + column
    pdl_wait(USE_PDL)
    y = activated(tl.load(source, column < SIZE, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        y *= tl.load(source + SIZE, column < SIZE, 0.0)
    tl.store(output + token * SIZE + column, y * factor, column < SIZE)


@triton.jit
def load_or(
    values: tl.tensor, index: tl.tensor, real: tl.tensor, absent: tl.constexpr
) -> tl.tensor:
    if values is None:
        return tl.full(index.shape, absent, tl.float32)
    else:
        return tl.load(values + index, real, 0.0).to(tl.float32)


@triton.jit
def standardized(
    x: tl.tensor, real: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    """Along the last dimension, whose padding must be 0."""
    x = x.to(tl.float32)
    if NORM == "layer":
        x = tl.where(real, x - tl.sum(x, -1, keep_dims=True) / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + eps)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x
