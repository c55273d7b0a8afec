"""Fused linear layers: reductions for a token or two, tensor-core tiles for tens, cuBLAS beyond."""

import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.linear.dequantize import unpack_in_order
from stepgraph.kernels.linear.gemm import by_dot
from stepgraph.kernels.linear.gemv import by_reduction, takes_norm
from stepgraph.kernels.linear.norm_activation import activate, add_and_normalize
from stepgraph.kernels.linear.projection_reference import Norm, Projection


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    chosen = tiles.for_product(x, projection, may_split=False)
    reduces = isinstance(chosen, tiles.ReductionTiles)
    if norm and not (reduces and takes_norm(norm, projection)):
        (_, x), norm = add_and_normalize(x[None], None, None, norm), None
    if isinstance(chosen, tiles.ReductionTiles):
        return by_reduction(x, norm, projection, None, chosen)
    if chosen:
        return by_dot(in_order(x, projection), projection, chosen)[0]
    lines = _by_cublas(x, projection)
    return activate(lines, projection) if projection.activation or projection.factor != 1 else lines


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    chosen = tiles.for_product(x, into, may_split=True)
    if isinstance(chosen, tiles.ReductionTiles):
        stream = by_reduction(x, None, into, residual, chosen)
        if onward:
            return stream, project(stream, norm, onward)
        return stream, add_and_normalize(stream[None], None, None, norm)[1]
    # The norm needs a kernel of its own here, and that sums a split product at no extra cost.
    bare = Projection(into.weight)
    parts = by_dot(in_order(x, bare), bare, chosen) if chosen else _by_cublas(x, bare)[None]
    stream, normed = add_and_normalize(parts, into.bias, residual, norm, into.factor)
    return stream, project(normed, None, onward) if onward else normed


def _by_cublas(x: Tensor, projection: Projection) -> Tensor:
    weight = unpack_in_order(projection.weight, x.dtype)
    return F.linear(in_order(x, projection), weight, projection.bias)


def in_order(x: Tensor, projection: Projection) -> Tensor:
    order = projection.weight.order
    return x if order is None else x.index_select(1, order)
