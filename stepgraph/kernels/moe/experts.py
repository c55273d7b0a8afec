"""A mixture of experts: a product for each choice of a few tokens, or many tokens in groups."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.linear.gemm import by_grouped_dot
from stepgraph.kernels.linear.gemv import Choices, by_reduction
from stepgraph.kernels.linear.norm_activation import load_or
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.moe.routing import group_by_expert
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def mix_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, up: Projection, down: Projection,
    addends: tuple[Tensor | None, Tensor | None],
) -> Tensor:  # fmt: skip
    (tokens, size), top_k = x.shape, chosen.shape[1]
    first, second = (tiles.for_experts(x, top_k, layer) for layer in (up, down))
    if isinstance(first, tiles.ReductionTiles) and isinstance(second, tiles.ReductionTiles):
        inner = by_reduction(x, None, up, None, first, Choices(chosen))
        parts = by_reduction(inner, None, down, None, second, Choices(chosen, shares))
    else:
        assert isinstance(first, tiles.DotTiles) and isinstance(second, tiles.DotTiles)
        groups = group_by_expert(chosen, len(up.weight.data))
        inner = by_grouped_dot(x, up, groups, top_k, None, first)
        parts = by_grouped_dot(inner, down, groups, top_k, shares, second)
    output = x.new_empty(x.shape)
    _sum_choices[(tokens, triton.cdiv(size, 1024))](
        parts, chosen, *addends, output, TOP_K=top_k, SIZE=size, TILE=1024, **pdl_options()
    )
    return output


@triton.jit
def _sum_choices(
    parts: tl.tensor, chosen: tl.tensor, first: tl.tensor, second: tl.tensor, output: tl.tensor,
    TOP_K: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums one tile of one token, always in the same order."""
    pdl_launch_dependents(USE_PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    real, cell = column < SIZE, token * SIZE + column
    pdl_wait(USE_PDL)
    total = load_or(first, cell, real, 0.0) + load_or(second, cell, real, 0.0)
    for place in tl.static_range(TOP_K):
        part = tl.load(parts + (token * TOP_K + place) * SIZE + column, real).to(tl.float32)
        total += tl.where(tl.load(chosen + token * TOP_K + place) >= 0, part, 0.0)
    tl.store(output + cell, total, real)
