"""Fused linear layers: a GEMV for a few tokens, our GEMMs for more, and cuBLAS for the most.

The rules in `kernels/tiles.py` and `hopper/tiles.py` choose among them. `projection_reference.py`
defines the operations.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.linear.dequantize import dequantize_for_cublas
from stepgraph.kernels.linear.gemm import gemm
from stepgraph.kernels.linear.gemv import can_fuse_norm, gemv
from stepgraph.kernels.linear.hopper import gemm as hopper
from stepgraph.kernels.linear.hopper import tiles as hopper_tiles
from stepgraph.kernels.linear.norm_activation import add_and_normalize, apply_activation, apply_norm
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.quantize import ensure_quantized


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    return _project(x, norm, projection, x.dtype)


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    dtype = residual.dtype
    tiling = tiles.for_linear(x, into, allow_split_k=True)
    if isinstance(tiling, tiles.GemvTiles):
        # The first GEMV adds the residual in its epilogue, and the second applies the norm.
        residual = gemv(x, into, tiling, residual=residual, out_dtype=dtype)
        if onward is None:
            return residual, apply_norm(residual, norm)
        return residual, _project(residual, norm, onward, dtype)

    # Here the norm needs a kernel of its own, which sums the split-K partials at no extra cost.
    # So it applies the bias and the factor too.
    without_epilogue = into
    if into.bias is not None or into.factor != 1:
        without_epilogue = into._replace(bias=None, factor=1.0)
    partials = _multiply(x, without_epilogue, tiling, dtype, allow_split_k=True)
    residual, normed = add_and_normalize(
        partials,
        norm,
        bias=into.bias,
        residual=residual,
        factor=into.factor,
        quant=None if onward is None else onward.input_quant,
    )
    if onward is None:
        return residual, normed
    return residual, _project(normed, None, onward, dtype)


def _project(x: Tensor, norm: Norm | None, projection: Projection, dtype: torch.dtype) -> Tensor:
    """`x` may be quantized already, so the model's dtype is given."""
    tiling = tiles.for_linear(x, projection, allow_split_k=False)
    is_gemv = isinstance(tiling, tiles.GemvTiles)
    if norm is not None and not (is_gemv and can_fuse_norm(norm, projection)):
        x = apply_norm(x, norm, projection.input_quant)
        norm = None
    if isinstance(tiling, tiles.GemvTiles):
        y = gemv(x, projection, tiling, norm=norm, out_dtype=dtype)
    else:
        y = _multiply(x, projection, tiling, dtype, allow_split_k=False)[0]
    return ensure_quantized(y, projection.output_quant)


def _multiply(
    x: Tensor,
    projection: Projection,
    tiling: tiles.GemmTiles | None,
    dtype: torch.dtype,
    allow_split_k: bool,
) -> Tensor:
    """[split_k, num_tokens, out_features]. `tiling` is the portable GEMM's, or None for cuBLAS."""
    x = ensure_quantized(permute_for_act_order(x, projection), projection.input_quant)
    hopper_tiling = hopper_tiles.for_linear(x.shape[0], projection, allow_split_k)
    if hopper_tiling is not None and hopper.supports(x, projection, hopper_tiling, dtype):
        return hopper.gemm(x, projection, hopper_tiling, dtype)
    if tiling is not None:
        return gemm(x, projection, tiling, dtype)
    y = F.linear(x, dequantize_for_cublas(projection.weight, dtype), projection.bias)
    if projection.activation or projection.factor != 1:
        y = apply_activation(y, projection)
    return y[None]


def permute_for_act_order(x: Tensor, projection: Projection) -> Tensor:
    """`x` with its columns in the order in which the weight stores its own."""
    order = projection.weight.order
    return x if order is None else x.index_select(1, order)
