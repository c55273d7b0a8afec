"""Fused linear layers: a GEMV for a token or two, our GEMM for tens of tokens, and cuBLAS beyond.

`tiles.for_linear` chooses among the three. `projection_reference.py` defines the operations.
"""

import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.linear.dequantize import dequantize_for_cublas
from stepgraph.kernels.linear.gemm import gemm
from stepgraph.kernels.linear.gemv import can_fuse_norm, gemv
from stepgraph.kernels.linear.hopper import gemm as hopper
from stepgraph.kernels.linear.norm_activation import add_and_normalize, apply_activation, apply_norm
from stepgraph.kernels.linear.projection_reference import Norm, Projection


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    tiling = tiles.for_linear(x, projection, allow_split_k=False)
    if isinstance(tiling, tiles.GemvTiles):
        if norm is None or can_fuse_norm(norm, projection):
            return gemv(x, projection, tiling, norm=norm)
        return gemv(apply_norm(x, norm), projection, tiling)

    if norm is not None:
        x = apply_norm(x, norm)
    if tiling is not None:
        return gemm(permute_for_act_order(x, projection), projection, tiling)[0]
    if tiles.prefers_gated_gemm(x, projection) and hopper.supports(x, projection):
        return hopper.gated_gemm(x, projection)
    y = _cublas_linear(x, projection)
    if projection.activation or projection.factor != 1:
        return apply_activation(y, projection)
    return y


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    tiling = tiles.for_linear(x, into, allow_split_k=True)
    if isinstance(tiling, tiles.GemvTiles):
        # The first GEMV adds the residual in its epilogue, and the second applies the norm.
        residual = gemv(x, into, tiling, residual=residual)
        if onward is None:
            return residual, apply_norm(residual, norm)
        return residual, project(residual, norm, onward)

    # Here the norm needs a kernel of its own, which sums the split-K partials at no extra cost.
    # So it applies the bias and the factor too.
    without_epilogue = Projection(into.weight)
    if tiling is None:
        partials = _cublas_linear(x, without_epilogue)[None]
    else:
        partials = gemm(permute_for_act_order(x, into), without_epilogue, tiling)
    residual, normed = add_and_normalize(
        partials, norm, bias=into.bias, residual=residual, factor=into.factor
    )
    if onward is None:
        return residual, normed
    return residual, project(normed, None, onward)


def permute_for_act_order(x: Tensor, projection: Projection) -> Tensor:
    """`x` with its columns in the order in which the weight stores its own."""
    order = projection.weight.order
    return x if order is None else x.index_select(1, order)


def _cublas_linear(x: Tensor, projection: Projection) -> Tensor:
    weight = dequantize_for_cublas(projection.weight, x.dtype)
    return F.linear(permute_for_act_order(x, projection), weight, projection.bias)
