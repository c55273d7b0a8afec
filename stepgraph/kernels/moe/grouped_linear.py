"""A grouped linear layer, run as the down projection of experts that every token has chosen."""

import torch
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.linear.gemv import gemv
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize import ensure_quantized
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.moe.grouped_gemm import group_by_expert, grouped_gemm


def project_groups(x: Tensor, projection: Projection, group_ids: Tensor) -> Tensor:
    num_tokens, num_groups, _ = x.shape
    weight = projection.weight
    as_gemv = tiles.experts_run_as_gemvs(num_tokens, projection, projection)
    if weight.format == UNQUANTIZED and not as_gemv:
        output = x.new_empty((num_tokens, num_groups, weight.num_rows))
        torch.bmm(x.transpose(0, 1), weight.data.mT, out=output.transpose(0, 1))
        return output.flatten(1)

    topk_ids = group_ids.expand(num_tokens, -1).contiguous()
    pairs = x.flatten(0, 1)
    tiling = tiles.for_experts(x, num_groups, projection, as_gemv)
    if isinstance(tiling, tiles.GemvTiles):
        output = gemv(pairs, projection, tiling, topk_ids=topk_ids)
    else:
        inputs = ensure_quantized(pairs, projection.input_quant)
        groups = group_by_expert(topk_ids, num_groups)
        output = grouped_gemm(inputs, projection, tiling, groups, x.dtype)
    return output.view(num_tokens, -1)
