"""The PyTorch reference for load balancing's map from logical to physical experts."""

import torch
from torch import Tensor


def map_experts(topk_ids: Tensor, physical_ids: Tensor, load: Tensor) -> Tensor:
    """The physical expert for each of `topk_ids` [num_tokens, top_k]. Expert -1 stays -1.

    A row of `physical_ids` [num_experts, num_columns] int32 lists an expert's copies, and tokens
    take its columns in turn. `load` [num_experts] int64 gains each expert's number of tokens.
    """
    is_chosen = topk_ids >= 0
    experts = topk_ids.clamp(min=0).long()
    load.index_add_(0, experts.flatten(), is_chosen.flatten().long())
    columns = torch.arange(len(topk_ids), device=topk_ids.device) % physical_ids.shape[1]
    return physical_ids[experts, columns[:, None]].masked_fill(~is_chosen, -1)
