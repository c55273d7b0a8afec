"""Causal attention over the paged cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.batch import Batch, Scoring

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


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float8 has no infinity, so what is out of its range is clamped."""
    if dtype.itemsize == 1:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def write_cache(key: Tensor, value: Tensor, cache: Tensor, batch: Batch) -> None:
    """Store each token's `key` and `value` ([tokens, kv_heads, head_size]), but for padding."""
    write_entries(torch.stack([key, value], 1), cache, batch)


def write_entries(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    real, block_size = batch.owners >= 0, cache.shape[3]
    positions = batch.positions[real]
    blocks = batch.block_table[batch.owners[real], positions // block_size]
    cache[blocks, :, :, positions % block_size] = narrowed(entries[real], cache.dtype)


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    """Each query ([tokens, heads, head_size]) attends to its row's tokens up to its own.

    What padding tokens get is unspecified. In a cache of one plane, the keys are the values too.
    """
    output = query.new_zeros(query.shape)
    decodes = []
    for slot, start, count, context in batch.rows.tolist():
        if count == 1:
            decodes.append((context, slot, start))
        elif count:
            span = slice(start, start + count)
            table = batch.block_table[slot, None]
            output[span] = _attend(query[None, span], cache, table, [context], scoring)[0]

    decodes.sort(reverse=True)
    while decodes:
        longest = decodes[0][0]
        similar = [row for row in decodes if 2 * row[0] + 64 >= longest]
        group = similar[: max(1, _GATHERED_TOKENS // longest)]
        del decodes[: len(group)]
        contexts, slots, tokens = map(list, zip(*group, strict=True))
        tables = batch.block_table[slots, : -(-longest // cache.shape[3])]
        output[tokens] = _attend(query[tokens, None], cache, tables, contexts, scoring)[:, 0]
    return output


def _attend(
    query: Tensor, cache: Tensor, tables: Tensor, contexts: list[int], scoring: Scoring
) -> Tensor:
    """`query` is [rows, count, heads, head_size]: the last `count` tokens of each context."""
    (rows, count, heads, head_size), window = query.shape, scoring.window or 2**30
    _, planes, kv_heads, block_size, _ = cache.shape
    ends = torch.tensor(contexts, device=query.device)[:, None]
    keys = torch.arange(min(max(contexts), window + count - 1), device=query.device)
    keys = keys + (ends - count + 1 - window).clamp(min=0)

    # Short rows repeat their last token: unwritten cache may hold NaN, which survives a mask.
    read = keys.minimum(ends - 1)
    first_head = tables.gather(1, read // block_size).long() * planes * kv_heads * block_size
    offsets = torch.arange(planes * kv_heads, device=query.device)[:, None] * block_size
    index = (first_head + read % block_size)[:, None] + offsets
    entries = F.embedding(index, cache.view(-1, head_size)).to(query.dtype)
    key, value = entries[:, :kv_heads], entries[:, -kv_heads:]

    # The heads that share a key stand in for queries, so that it is read once.
    positions = ends - count + torch.arange(count, device=query.device)
    distance = positions.repeat(1, heads // kv_heads)[:, None, :, None] - keys[:, None, None]
    visible = (distance >= 0) & (distance < window)
    query = query.transpose(1, 2).reshape(rows, kv_heads, -1, head_size)
    if scoring.cap:
        scores = (query.float() @ key.float().mT * (scoring.scale / scoring.cap)).tanh()
        shares = (scores * scoring.cap).masked_fill(~visible, -torch.inf).softmax(-1)
        output = shares.to(value.dtype) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=scoring.scale)
    return output.reshape(rows, heads, count, head_size).transpose(1, 2)
