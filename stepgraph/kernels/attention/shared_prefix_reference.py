"""The PyTorch reference for shared-prefix attention. `shared_prefix.py` explains the method.

Each `PrefixItem` attends once over its keys, for all its rows. Each row then attends over its own
keys, and averages that output with its prefix partials, weighted by exp(LSE).
"""

import torch
from torch import Tensor

from stepgraph.kernels.attention.gather_reference import GATHERED_TOKENS, gather_kv
from stepgraph.kernels.batch import Batch, PrefixItem, ScoreParams


def attend_sharing_rows(
    query: Tensor,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    sinks: Tensor | None,
    output: Tensor,
) -> set[int]:
    """Write `output` for the rows that share a prefix, and return their indices."""
    if batch.prefix_work is None or batch.prefix_rows is None or not batch.shares_prefixes:
        return set()
    num_items = int(batch.prefix_work[0, 0])
    if scoring.window or not num_items:
        return set()
    width = batch.width
    offsets = torch.arange(width, device=query.device)
    shared_lens, first_partials, num_partials, members = batch.prefix_rows.long().unbind(1)
    slots, _, query_lens, seq_lens = batch.rows.long().unbind(1)

    # [partials, width, num_heads, head_dim], and the same without head_dim
    shape = (int(num_partials.sum()), width, *query.shape[1:])
    partial_outputs = query.new_empty(shape, dtype=torch.float32)
    partial_lses = query.new_empty(shape[:3], dtype=torch.float32)
    for fields in batch.prefix_work[1 : 1 + num_items].tolist():
        item = PrefixItem(*fields)
        rows = members[item.first_member : item.first_member + item.num_members]
        queries = query[rows[:, None] * width + offsets].flatten(0, 1)[None]
        positions = torch.arange(item.kv_start, item.kv_end, device=query.device)[None]
        key, value = gather_kv(cache, batch.block_table[item.slot, None], positions, query.dtype)
        item_output, lse = _attend_with_lse(queries, key, value, None, scoring)
        partials = first_partials[rows] + item.partial
        partial_outputs[partials] = item_output[0].unflatten(0, (-1, width))
        partial_lses[partials] = lse[0].unflatten(0, (-1, width))

    (sharing_rows,) = ((shared_lens > 0) & (query_lens > 0)).nonzero(as_tuple=True)
    if not len(sharing_rows):  # a drafter's forward may leave all of them out
        return set()
    own_lens = seq_lens - shared_lens
    for rows in sharing_rows.split(max(1, GATHERED_TOKENS // int(own_lens[sharing_rows].max()))):
        tokens = rows[:, None] * width + offsets
        positions = torch.arange(int(own_lens[rows].max()), device=query.device)
        positions = shared_lens[rows, None] + positions
        # Short rows repeat their last token: unwritten cache may hold NaN, which survives a mask.
        last = seq_lens[rows, None] - 1
        table = batch.block_table[slots[rows]]
        key, value = gather_kv(cache, table, positions.minimum(last), query.dtype)
        query_positions = (last - query_lens[rows, None] + 1 + offsets).minimum(last)
        visible = positions[:, None, :] <= query_positions[:, :, None]
        own_output, own_lse = _attend_with_lse(query[tokens], key, value, visible, scoring)

        # A row with fewer partials than others repeats its first, with no weight.
        index = torch.arange(int(num_partials[rows].max()), device=query.device)[:, None]
        exists = index < num_partials[rows]
        partials = first_partials[rows] + index * exists
        lses = partial_lses[partials].masked_fill(~exists[:, :, None, None], -torch.inf)
        lses = torch.cat([own_lse[None], lses])
        outputs = torch.cat([own_output[None], partial_outputs[partials]])
        if sinks is not None:
            lses = torch.cat([lses, sinks.float().expand_as(own_lse)[None]])
        weights = lses.softmax(0)[: len(outputs)]
        output[tokens] = (weights[..., None] * outputs).sum(0).to(output.dtype)
    return set(sharing_rows.tolist())


def _attend_with_lse(
    query: Tensor,  # [num_rows, num_queries, num_heads, head_dim]
    key: Tensor,  # [num_rows, num_kv_heads, num_keys, head_dim]
    value: Tensor,  # like `key`
    visible: Tensor | None,  # [num_rows, num_queries, num_keys]
    scoring: ScoreParams,
) -> tuple[Tensor, Tensor]:
    """The output, in float32 and shaped like `query`, and each query's LSE."""
    grouped = query.float().unflatten(2, (key.shape[1], -1))
    scores = torch.einsum("rqhgd,rhkd->rqhgk", grouped, key.float()) * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    if visible is not None:
        scores = scores.masked_fill(~visible[:, :, None, None], -torch.inf)
    output = torch.einsum("rqhgk,rhkd->rqhgd", scores.softmax(-1), value.float())
    return output.flatten(2, 3), scores.logsumexp(-1).flatten(2)
