"""The PyTorch references of sparse attention. The outputs of padding tokens are unspecified.

A token at position p sees the (p + 1) // ratio entries whose tokens are all at or before it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams, store_and_absorb
from stepgraph.kernels.attention.paged_reference import saturating_cast
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.sparse_attention.calls import (
    Compression,
    PagedEntries,
    SparseAttentionParams,
    Tokens,
    Window,
)
from stepgraph.kernels.sparse_attention.window_reference import append_to_window, read_window

_MAX_GATHERED_ELEMENTS = 2**24


def store_entries(x: Tensor, entries: PagedEntries, tokens: Tokens) -> None:
    """Cache each token's row of `x` as its entry. The ratio is 1."""
    is_token = tokens.slots >= 0
    _write(entries, tokens.slots[is_token], tokens.positions[is_token], x[is_token])


def compress(
    x: Tensor, compression: Compression, window: Window, entries: PagedEntries, tokens: Tokens
) -> None:
    """Cache each entry that a token completes, and keep the inputs of the unfinished ones.

    In each channel, an entry is the average of its tokens' values, weighted by the softmax of
    their gates. It is then normalized, and rotated at the position of its own first token.
    """
    ratio = entries.ratio
    entry_dim = len(compression.norm_weight)
    (last_tokens,) = ((tokens.slots >= 0) & ((tokens.positions + 1) % ratio == 0)).nonzero().t()
    inputs, is_visible = read_window(x, window, last_tokens)
    values, gates = inputs.float().chunk(2, -1)
    gates = gates + compression.position_bias.repeat(window.size // ratio, 1)
    if window.size > ratio:
        values = torch.cat([values[:, :ratio, :entry_dim], values[:, ratio:, entry_dim:]], 1)
        gates = torch.cat([gates[:, :ratio, :entry_dim], gates[:, ratio:, entry_dim:]], 1)
    pooled = (values * gates.masked_fill(~is_visible[..., None], -torch.inf).softmax(1)).sum(1)
    normed = F.rms_norm(pooled, (entry_dim,), compression.norm_weight.float(), compression.eps)

    indices = tokens.positions[last_tokens] // ratio
    rotated = _rotate_tail(normed, compression.table[indices * ratio])
    _write(entries, tokens.slots[last_tokens], indices, rotated)
    append_to_window(x, window)


def select_entries(
    query: Tensor,
    head_weights: Tensor,
    table: Tensor | None,
    keys: PagedEntries,
    tokens: Tokens,
    top_k: int,
) -> Tensor:
    """[num_tokens, top_k] the addresses of each token's best entries, earliest entry first.

    An entry scores the sum over heads of weight * relu(query . key), and the earlier one wins a
    tie. If a token sees fewer than `top_k`, the rest of its row is unspecified.
    """
    if table is not None:
        query = _rotate_tail(query, table[tokens.positions, None])
    selected = tokens.slots.new_zeros((len(query), top_k))
    num_visible = (tokens.positions + 1) // keys.ratio
    for slot in tokens.slots[tokens.slots >= 0].unique():
        (own_tokens,) = (tokens.slots == slot).nonzero().t()
        indices = torch.arange(int(num_visible[own_tokens].max()), device=query.device)
        addresses = _addresses(keys, slot, indices)
        key = _read(keys, addresses).float()
        for part in _in_parts(own_tokens, query.shape[1] * len(key)):
            by_head = (query[part].float() @ key.t()).relu()
            scores = (by_head * head_weights[part, :, None].float()).sum(1)
            scores.masked_fill_(indices >= num_visible[part, None], -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
            selected[part, : best.shape[1]] = addresses[best.sort(1).values].int()
    return selected


def attend_sparse(
    query: Tensor,
    kv: Tensor,
    params: SparseAttentionParams,
    window: Window,
    entries: PagedEntries,
    selected: Tensor | None,
    tokens: Tokens,
) -> Tensor:
    """DeepSeek-V4's attention: one softmax over a sink, a sliding window and compressed entries.

    `kv` and each query head are normalized and rotated first. The keys are the values too, so RoPE
    is undone on the output. If `window` has no ring, `entries` holds the window.
    """
    cos_sin = params.table[tokens.positions, None]
    normed_query = F.rms_norm(query.float(), query.shape[2:], eps=params.eps)
    normed_kv = F.rms_norm(kv.float(), kv.shape[1:], params.kv_norm_weight.float(), params.eps)
    query = _rotate_tail(normed_query, cos_sin).to(query.dtype)
    kv = _rotate_tail(normed_kv, cos_sin[:, 0]).to(kv.dtype)
    if window.ring is None:
        store_entries(kv, entries, tokens)
    output = query.new_zeros(query.shape)
    (real_tokens,) = (tokens.slots >= 0).nonzero().t()
    max_visible = (int(tokens.positions.max()) + 1) // entries.ratio
    max_read = max_visible if selected is None else selected.shape[1]
    for part in _in_parts(real_tokens, (window.size + max_read) * query.shape[2]):
        sources = []
        if window.ring is not None:
            sources.append(read_window(kv, window, part))
        if entries.cache is not None:
            num_last = window.size if window.ring is None else None
            sources.append(_gather(entries, tokens, part, selected, num_last, query.dtype))
        key, is_visible = (torch.cat(x, 1) for x in zip(*sources, strict=True))
        output[part] = _attend(query[part], key, is_visible, params.scale, params.sinks)
    if window.ring is not None:
        append_to_window(kv, window)
    return _rotate_tail(output, cos_sin, inverse=True)


def attend_sparse_latents(
    query: Tensor,
    compressed: Tensor,
    latent: MLAParams,
    selected: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
) -> Tensor:
    """`attend_latents`, in which a token sees only the tokens at its `selected` addresses."""
    _, w_uv = latent.up_projections(query)
    absorbed_query = store_and_absorb(query, compressed, latent, cache, batch)
    entries = PagedEntries(cache, batch.block_table, cache.shape[3], ratio=1)
    tokens = Tokens(batch.positions, batch.owners)
    output = absorbed_query.new_zeros(absorbed_query.shape)
    (real_tokens,) = (tokens.slots >= 0).nonzero().t()
    for part in _in_parts(real_tokens, selected.shape[1] * cache.shape[4]):
        key, is_visible = _gather(entries, tokens, part, selected, None, query.dtype)
        output[part] = _attend(absorbed_query[part], key, is_visible, scale, sinks=None)
    return torch.einsum("thr,hvr->thv", output[..., : w_uv.shape[2]], w_uv).contiguous()


def _rotate_tail(x: Tensor, cos_sin: Tensor, inverse: bool = False) -> Tensor:
    """Interleaved RoPE on the last rope_dim elements. `cos_sin` is [..., rope_dim]."""
    rope_dim = cos_sin.shape[-1]
    cos, sin = cos_sin.chunk(2, -1)
    if inverse:
        sin = -sin
    even = x[..., -rope_dim::2].float()
    odd = x[..., 1 - rope_dim :: 2].float()
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    return torch.cat([x[..., :-rope_dim], rotated.to(x.dtype)], -1)


def _attend(
    query: Tensor, key: Tensor, is_visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Each token has its own keys, [num_tokens, num_keys, head_dim]. They are its values too."""
    scores = (query.float() @ key.float().mT * scale).masked_fill(~is_visible[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks)
    return (scores - lse[..., None]).exp().to(key.dtype) @ key


def _gather(
    entries: PagedEntries,
    tokens: Tokens,
    part: Tensor,
    selected: Tensor | None,
    num_last: int | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The entries that the tokens `part` read, padded with zeros, and which are no padding."""
    end = (tokens.positions[part, None] + 1) // entries.ratio
    start = torch.zeros_like(end) if num_last is None else (end - num_last).clamp(min=0)
    indices = start + torch.arange(int((end - start).max()), device=part.device)
    if selected is None:
        addresses = _addresses(entries, tokens.slots[part, None], indices * (indices < end))
    else:
        addresses = selected[part, : indices.shape[1]]
    is_visible = indices[:, : addresses.shape[1]] < end
    key = _read(entries, addresses * is_visible).to(dtype)
    return key.masked_fill(~is_visible[..., None], 0), is_visible


def _addresses(entries: PagedEntries, slots: Tensor, indices: Tensor) -> Tensor:
    """Where entry number `indices` of the sequence in `slots` is."""
    cache, block_table = entries.tensors
    last_positions = (indices + 1) * entries.ratio - 1
    blocks = block_table[slots, last_positions // entries.block_size]
    return blocks * cache.shape[3] + last_positions % entries.block_size // entries.ratio


def _read(entries: PagedEntries, addresses: Tensor) -> Tensor:
    cache, _ = entries.tensors
    return cache.flatten(0, 3)[addresses]


def _write(entries: PagedEntries, slots: Tensor, indices: Tensor, values: Tensor) -> None:
    cache, _ = entries.tensors
    cache.flatten(0, 3)[_addresses(entries, slots, indices)] = saturating_cast(values, cache.dtype)


def _in_parts(token_indices: Tensor, elements_per_token: int) -> Iterator[Tensor]:
    """Few enough tokens at a time that what is gathered for them stays small."""
    size = max(1, _MAX_GATHERED_ELEMENTS // max(1, elements_per_token))
    for start in range(0, len(token_indices), size):
        yield token_indices[start : start + size]
