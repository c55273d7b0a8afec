"""The PyTorch reference for a grouped linear layer, whose weight is block-diagonal."""

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import Weight, dequantize


def project_groups(x: Tensor, weight: Weight) -> Tensor:
    """Each group of `x` [num_tokens, num_groups, in_features] meets its own share of the rows.

    The result is [num_tokens, num_rows]. Activations are never quantized.
    """
    by_group = dequantize(weight, x.dtype).unflatten(0, (x.shape[1], -1))
    return torch.einsum("tgk,gnk->tgn", x, by_group).flatten(1).contiguous()
