"""The PyTorch reference for causal attention over the paged KV cache, and for QK-norm and RoPE.

It gathers each row's keys and values from their blocks, and runs ordinary masked attention.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.gather_reference import GATHERED_TOKENS, gather_kv
from stepgraph.kernels.attention.shared_prefix_reference import attend_sharing_rows
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.projection_reference import ZERO_CENTERED_RMS, zero_centered_rms_norm


class RopeParams(NamedTuple):
    """What is applied to queries and keys before attention: an optional QK-norm, then RoPE.

    A user's `store_and_attend` gets only a rotary_dim of head_dim, only a `norm_kind` of "rms", and
    never `by_token`.
    """

    table: Tensor | None  # [positions, rotary_dim] cosines, then sines; None without RoPE
    query_gain: Tensor | None  # [head_dim] the RMS norm weight of queries; None without QK-norm
    key_gain: Tensor | None  # the same for keys
    eps: float
    norm_kind: str = "rms"  # or `ZERO_CENTERED_RMS`
    by_token: bool = False  # `table` has a row for each of the step's tokens, as M-RoPE's does


NO_ROPE = RopeParams(None, None, None, 0.0)


def rotate(heads: Tensor, table: Tensor, positions: Tensor | None) -> Tensor:
    """RoPE on [num_tokens, num_heads, head_dim], pairing each head's two halves (NeoX style).

    A narrower table rotates only the first rotary_dim elements of a head, which is partial RoPE.
    Without `positions`, each token takes the table's row at its own index.
    """
    if positions is None:
        # Index with a clamp: a slice would specialize a trace on the table's size, and Inductor
        # autotunes with more tokens than the table has.
        positions = torch.arange(heads.shape[0], device=heads.device).clamp(max=len(table) - 1)
    rotary_dim = table.shape[1]
    if rotary_dim < heads.shape[-1]:
        rotated = rotate(heads[..., :rotary_dim], table, positions)
        return torch.cat([rotated, heads[..., rotary_dim:]], -1)
    cos, sin = table[positions].unsqueeze(1).chunk(2, dim=-1)
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def rotate_patches(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE for a vision tower. `cos_sin` is [num_patches, head_dim]."""
    return rotate(heads, cos_sin, None)


def apply_qk_norm_and_rope(
    query: Tensor, key: Tensor, rotation: RopeParams, positions: Tensor
) -> tuple[Tensor, Tensor]:
    query = norm_and_rotate(query, rotation.query_gain, rotation, positions)
    return query, norm_and_rotate(key, rotation.key_gain, rotation, positions)


def norm_and_rotate(
    heads: Tensor, norm_weight: Tensor | None, rotation: RopeParams, positions: Tensor
) -> Tensor:
    """QK-norm and RoPE for the queries alone, or for the keys."""
    if rotation.table is None:
        return heads
    normed = _qk_norm(heads, norm_weight, rotation)
    return rotate(normed, rotation.table, None if rotation.by_token else positions)


def _qk_norm(heads: Tensor, weight: Tensor | None, rotation: RopeParams) -> Tensor:
    if weight is None:
        return heads
    if rotation.norm_kind == ZERO_CENTERED_RMS:
        return zero_centered_rms_norm(heads, weight, rotation.eps)
    return F.rms_norm(heads, heads.shape[2:], weight, rotation.eps)


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float8 has no infinity, so what is out of its range is clamped."""
    if dtype.itemsize == 1:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def write_cache(key: Tensor, value: Tensor, cache: Tensor, batch: Batch) -> None:
    """Store `key` and `value`, each [num_tokens, num_kv_heads, head_dim]. Padding is skipped."""
    write_entries(torch.stack([key, value], 1), cache, batch)


def write_entries(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    """Store `entries`, which are [num_tokens, 2 (1 for MLA), num_kv_heads, head_dim]."""
    block_size = cache.shape[3]
    is_token = batch.owners >= 0
    positions = batch.positions[is_token]
    blocks = batch.block_table[batch.owners[is_token], positions // block_size]
    cache[blocks, :, :, positions % block_size] = saturating_cast(entries[is_token], cache.dtype)


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams) -> Tensor:
    """Each query of [num_tokens, num_heads, head_dim] attends to its row's tokens up to its own.

    The output of padding tokens is unspecified. In an MLA cache, the keys are the values too.
    """
    return attend_with_sinks(query, cache, batch, scoring, None)


def attend_with_sinks(
    query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams, sinks: Tensor | None
) -> Tensor:
    """`sinks` is [num_heads]: the score of one more key, which all queries see. Its value is 0."""
    output = query.new_zeros(query.shape)
    decode_rows = []
    done = attend_sharing_rows(query, cache, batch, scoring, sinks, output)
    for index, (slot, first_token, query_len, seq_len) in enumerate(batch.rows.tolist()):
        if index in done:
            continue
        if query_len == 1:
            decode_rows.append((seq_len, slot, first_token))
        elif query_len:
            tokens = slice(first_token, first_token + query_len)
            block_table = batch.block_table[slot, None]
            queries = query[None, tokens]
            output[tokens] = _attend(queries, cache, block_table, [seq_len], scoring, sinks)[0]

    # Group the decode rows by length, so that padding at most about doubles a row.
    decode_rows.sort(reverse=True)
    while decode_rows:
        max_seq_len = decode_rows[0][0]
        num_similar = sum(2 * seq_len + 64 >= max_seq_len for seq_len, _, _ in decode_rows)
        group_size = min(num_similar, max(1, GATHERED_TOKENS // max_seq_len))
        seq_lens, slots, indices = map(list, zip(*decode_rows[:group_size], strict=True))
        del decode_rows[:group_size]
        num_blocks = cdiv(max_seq_len, cache.shape[3])
        block_table = batch.block_table[slots, :num_blocks]
        queries = query[indices, None]
        output[indices] = _attend(queries, cache, block_table, seq_lens, scoring, sinks)[:, 0]
    return output


def _attend(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: list[int],
    scoring: ScoreParams,
    sinks: Tensor | None,
) -> Tensor:
    """`query` is [num_rows, query_len, num_heads, head_dim]: the last tokens of each sequence."""
    num_rows, query_len, num_heads, head_dim = query.shape
    num_kv_heads = cache.shape[2]
    window = scoring.window or 2**30
    ends = torch.tensor(seq_lens, device=query.device)[:, None]
    num_keys = min(max(seq_lens), window + query_len - 1)
    first_key = (ends - query_len + 1 - window).clamp(min=0)
    key_positions = first_key + torch.arange(num_keys, device=query.device)
    # Short rows repeat their last token: unwritten cache may hold NaN, which survives a mask.
    key, value = gather_kv(cache, block_table, key_positions.minimum(ends - 1), query.dtype)

    # The heads that share a KV head are treated as more queries, so that each key is read once.
    query_positions = ends - query_len + torch.arange(query_len, device=query.device)
    query_positions = query_positions.repeat(1, num_heads // num_kv_heads)
    distance = query_positions[:, None, :, None] - key_positions[:, None, None]
    visible = (distance >= 0) & (distance < window)
    query = query.transpose(1, 2).reshape(num_rows, num_kv_heads, -1, head_dim)
    if scoring.cap or sinks is not None:
        scores = query.float() @ key.float().mT * scoring.scale
        if scoring.cap:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            sink_scores = sinks.float().repeat_interleave(query_len).view(num_kv_heads, -1, 1)
            scores = torch.cat([scores, sink_scores.expand(num_rows, -1, -1, -1)], -1)
        probs = scores.softmax(-1)[..., :num_keys]
        output = probs.to(value.dtype) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=scoring.scale)
    return output.reshape(num_rows, num_heads, query_len, head_dim).transpose(1, 2)
