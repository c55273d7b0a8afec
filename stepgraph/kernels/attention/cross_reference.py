"""The PyTorch reference for cross-attention, and the write to its cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.paged_reference import saturating_cast
from stepgraph.kernels.host_math import cdiv


def attend_to_source(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, length: int, scale: float
) -> Tensor:
    """Cross-attention: a row's queries see the `length` encoder tokens in its slot's blocks."""
    lengths = rows.new_full((len(block_table),), length)
    return attend_to_source_varlen(query, cache, rows, block_table, lengths, scale)


def attend_to_source_varlen(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """`attend_to_source`, with a length for each slot."""
    output = query.new_zeros(query.shape)
    for slot, first_token, query_len, _ in rows.tolist():
        if query_len:
            length = int(lengths[slot])
            blocks = block_table[slot, : cdiv(length, cache.shape[3])]
            entries = cache[blocks].to(query.dtype).permute(1, 2, 0, 3, 4)
            key, value = entries.flatten(2, 3)[:, None, :, :length]
            tokens = slice(first_token, first_token + query_len)
            heads = query[None, tokens].transpose(1, 2)
            attended = F.scaled_dot_product_attention(heads, key, value, scale=scale)
            output[tokens] = attended[0].transpose(0, 1)
    return output


def store_encoder_kv(entries: Tensor, cache: Tensor, blocks: Tensor, offsets: Tensor) -> None:
    """Fill the cross-attention cache.

    `entries` is [num_tokens, 2, num_heads, head_dim]. Each has a block, and an offset in that.
    """
    entries = saturating_cast(entries, cache.dtype)
    if cache.itemsize == 1:  # not every device can index float8
        cache = cache.view(torch.uint8)
        entries = entries.view(torch.uint8)
    cache[blocks, :, :, offsets] = entries
