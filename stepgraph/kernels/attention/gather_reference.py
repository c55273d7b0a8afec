"""Gathering keys and values from the paged KV cache, for the PyTorch references."""

import torch
import torch.nn.functional as F
from torch import Tensor

GATHERED_TOKENS = 16384
"""Decode rows are padded to one length and run together, in groups of about this many tokens."""


def gather_kv(
    cache: Tensor, block_table: Tensor, positions: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The keys and values at `positions`, each [num_rows, num_kv_heads, num_keys, head_dim]."""
    _, kv_parts, num_kv_heads, block_size, head_dim = cache.shape
    heads_per_block = kv_parts * num_kv_heads
    blocks = block_table.gather(1, positions // block_size).long()
    first_head = blocks * (heads_per_block * block_size) + positions % block_size
    head_offsets = torch.arange(heads_per_block, device=cache.device)[:, None] * block_size
    entries = F.embedding(first_head[:, None] + head_offsets, cache.view(-1, head_dim)).to(dtype)
    return entries[:, :num_kv_heads], entries[:, -num_kv_heads:]
