"""The PyTorch reference for a grouped linear layer, whose weight is block-diagonal."""

import torch
from torch import Tensor

from stepgraph.kernels.linear.projection_reference import Projection, project


def project_groups(x: Tensor, projection: Projection, group_ids: Tensor) -> Tensor:
    """Each group of `x` [num_tokens, num_groups, in_features] has its own matrix, as experts do.

    The result is [num_tokens, num_groups * num_rows]. `group_ids` is 0, 1, ... for the kernels.
    """
    groups = enumerate(x.unbind(1))
    return torch.cat([project(y.contiguous(), None, projection.of_expert(g)) for g, y in groups], 1)
