"""Fused linear layers: reductions for a token or two, tensor-core tiles for tens, cuBLAS beyond."""

import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.triton import tiles
from stepgraph.kernels.triton.products import by_dot, by_reduction
from stepgraph.kernels.triton.rowwise import activate, add_and_normalize
from stepgraph.kernels.twins.projection import Norm, Projection


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    chosen = tiles.for_product(len(x), projection, may_split=False)
    if isinstance(chosen, tiles.ReductionTiles):
        return by_reduction(x, norm, projection, None, chosen)
    if norm:
        _, x = add_and_normalize(x[None], None, None, norm)
    if chosen:
        return by_dot(x, projection, chosen)[0]
    lines = F.linear(x, projection.weight, projection.bias)
    return activate(lines, projection) if projection.activation else lines


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    chosen = tiles.for_product(len(x), into, may_split=True)
    if isinstance(chosen, tiles.ReductionTiles):
        stream = by_reduction(x, None, into, residual, chosen)
        if onward:
            return stream, project(stream, norm, onward)
        return stream, add_and_normalize(stream[None], None, None, norm)[1]
    # The norm needs a kernel of its own here, and that sums a split product at no extra cost.
    unbiased = Projection(into.weight, None)
    parts = by_dot(x, unbiased, chosen) if chosen else F.linear(x, into.weight)[None]
    stream, normed = add_and_normalize(parts, into.bias, residual, norm)
    return stream, project(normed, None, onward) if onward else normed
