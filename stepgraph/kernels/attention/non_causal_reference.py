"""The PyTorch reference for an encoder's self-attention and a decoder's cross-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.paged_reference import saturating_cast


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    """Encoder self-attention: a token sees its whole row, without a causal mask.

    The heads are [num_tokens, num_heads, head_dim]. `owners` holds each token's slot, and a row is
    a run of tokens with one slot.
    """
    output = query.new_zeros(query.shape)
    _, query_lens = owners.unique_consecutive(return_counts=True)
    first_token = 0
    for query_len in query_lens.tolist():
        tokens = slice(first_token, first_token + query_len)
        output[tokens] = _attend(query[tokens], key[tokens], value[tokens], scale)
        first_token += query_len
    return output


def attend_to_source(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, length: int, scale: float
) -> Tensor:
    """Cross-attention: a row's queries see the `length` encoder tokens in its slot's blocks."""
    output = query.new_zeros(query.shape)
    for slot, first_token, query_len, _ in rows.tolist():
        if query_len:
            entries = cache[block_table[slot]].to(query.dtype).permute(1, 0, 3, 2, 4)
            key, value = entries.flatten(1, 2)[:, :length]
            tokens = slice(first_token, first_token + query_len)
            output[tokens] = _attend(query[tokens], key, value, scale)
    return output


def store_encoder_kv(entries: Tensor, cache: Tensor, blocks: Tensor) -> None:
    """Fill the cross-attention cache.

    `entries` is [requests, encoder tokens, 2, num_heads, head_dim]; `blocks` is [requests, blocks].
    """
    block_size = cache.shape[3]
    positions = torch.arange(entries.shape[1], device=cache.device)
    entries = saturating_cast(entries, cache.dtype)
    if cache.itemsize == 1:  # not every device can index float8
        cache = cache.view(torch.uint8)
        entries = entries.view(torch.uint8)
    cache[blocks[:, positions // block_size], :, :, positions % block_size] = entries


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, scale=scale)[0].transpose(0, 1)
