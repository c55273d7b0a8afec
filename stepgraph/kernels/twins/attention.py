"""Causal attention over the paged cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.batch import Batch

_GATHERED_TOKENS = 16384
"""Decode rows are padded to one length and run together, in groups of about this many tokens."""


class Rotation(NamedTuple):
    """What happens to queries and keys first: RoPE, after an RMS norm if there are gains."""

    table: Tensor | None  # [positions, head_size] cosines, then sines
    query_gain: Tensor | None
    key_gain: Tensor | None
    eps: float


NO_ROTATION = Rotation(None, None, None, 0.0)


def rotate(heads: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    cos, sin = table[positions].unsqueeze(1).chunk(2, dim=-1)
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def apply_rotation(
    query: Tensor, key: Tensor, rotation: Rotation, positions: Tensor
) -> tuple[Tensor, Tensor]:
    if rotation.table is None:
        return query, key
    if rotation.key_gain is not None:
        query = F.rms_norm(query, query.shape[2:], rotation.query_gain, rotation.eps)
        key = F.rms_norm(key, key.shape[2:], rotation.key_gain, rotation.eps)
    return rotate(query, rotation.table, positions), rotate(key, rotation.table, positions)


def write_cache(key: Tensor, value: Tensor, cache: Tensor, cache_slots: Tensor) -> None:
    """Store each token's `key` and `value` ([tokens, kv_heads, head_size]) at its cache slot."""
    real = cache_slots >= 0
    slots, block_size = cache_slots[real], cache.shape[3]
    cache[slots // block_size, :, :, slots % block_size] = torch.stack([key, value], 1)[real]


def attend(query: Tensor, cache: Tensor, batch: Batch, scale: float, window: int) -> Tensor:
    """Each query ([tokens, heads, head_size]) attends to its row's tokens up to its own.

    A `window` other than 0 keeps that many of them. What padding tokens get is unspecified.
    """
    output = query.new_zeros(query.shape)
    decodes = []
    for slot, start, count, context in batch.rows.tolist():
        if count == 1:
            decodes.append((context, slot, start))
        elif count:
            span = slice(start, start + count)
            table = batch.block_table[slot, None]
            output[span] = _attend(query[None, span], cache, table, [context], scale, window)[0]

    decodes.sort(reverse=True)
    while decodes:
        longest = decodes[0][0]
        similar = [row for row in decodes if 2 * row[0] + 64 >= longest]
        group = similar[: max(1, _GATHERED_TOKENS // longest)]
        del decodes[: len(group)]
        contexts, slots, tokens = map(list, zip(*group, strict=True))
        tables = batch.block_table[slots, : -(-longest // cache.shape[3])]
        output[tokens] = _attend(query[tokens, None], cache, tables, contexts, scale, window)[:, 0]
    return output


def _attend(
    query: Tensor, cache: Tensor, tables: Tensor, contexts: list[int], scale: float, window: int
) -> Tensor:
    """`query` is [rows, count, heads, head_size]: the last `count` tokens of each context."""
    rows, count, heads, head_size = query.shape
    _, _, kv_heads, block_size, _ = cache.shape
    ends = torch.tensor(contexts, device=query.device)[:, None]
    keys = torch.arange(max(contexts), device=query.device)

    # Short rows repeat their last token: unwritten cache may hold NaN, which survives a mask.
    read = keys.minimum(ends - 1)
    first_head = tables.gather(1, read // block_size).long() * 2 * kv_heads * block_size
    planes = torch.arange(2 * kv_heads, device=query.device)[:, None] * block_size
    index = (first_head + read % block_size)[:, None] + planes
    key, value = F.embedding(index, cache.view(-1, head_size)).chunk(2, dim=1)

    distance = (ends - count + torch.arange(count, device=query.device))[:, :, None] - keys
    visible = (distance >= 0) & (distance < window) if window else distance >= 0
    if count == 1:  # a group's heads stand in for queries, so that its keys are read once
        query = query.view(rows, kv_heads, heads // kv_heads, head_size)
    else:
        query = query.transpose(1, 2)
    output = F.scaled_dot_product_attention(
        query, key, value, visible[:, None], scale=scale, enable_gqa=count > 1
    )
    return output.reshape(rows, 1, heads, head_size) if count == 1 else output.transpose(1, 2)
