"""Attention that is not causal: within an encoder's rows, and from a decoder to its source."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.paged_reference import narrowed


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    """All are [tokens, heads, head_size]. A token sees the whole run of tokens with its owner."""
    output, start = query.new_zeros(query.shape), 0
    for count in owners.unique_consecutive(return_counts=True)[1].tolist():
        run = slice(start, start := start + count)
        output[run] = _attend(query[run], key[run], value[run], scale)
    return output


def attend_to_source(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, length: int, scale: float
) -> Tensor:
    """Each row's queries see the `length` entries in its slot's blocks."""
    output = query.new_zeros(query.shape)
    for slot, start, count, _ in rows.tolist():
        if count:
            entries = cache[block_table[slot]].to(query.dtype).permute(1, 0, 3, 2, 4)
            key, value = entries.flatten(1, 2)[:, :length]
            run = slice(start, start + count)
            output[run] = _attend(query[run], key, value, scale)
    return output


def store_encoder_kv(entries: Tensor, cache: Tensor, blocks: Tensor) -> None:
    """`entries` are [sources, length, 2, heads, head_size], and `blocks` [sources, blocks]."""
    block_size, place = cache.shape[3], torch.arange(entries.shape[1], device=cache.device)
    entries = narrowed(entries, cache.dtype)
    if cache.itemsize == 1:  # not every device can index float8
        cache, entries = cache.view(torch.uint8), entries.view(torch.uint8)
    cache[blocks[:, place // block_size], :, :, place % block_size] = entries


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, scale=scale)[0].transpose(0, 1)
