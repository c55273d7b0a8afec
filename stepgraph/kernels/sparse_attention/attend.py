"""Attention over keys that differ from token to token. `reference.py` has the math.

All heads share each key, so a program's tile of queries is the heads of one token. With few
tokens, a token's keys are cut into KV splits, and a second kernel merges them by LSE. Tokens find
their keys from their slots and positions, so prefill, decode and verify steps need no work list.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.mla import project_each_head, rotate_and_store
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    online_softmax_init,
    online_softmax_update,
    padded_head_dim,
)
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch
from stepgraph.kernels.sparse_attention import tiles
from stepgraph.kernels.sparse_attention.calls import (
    PagedEntries,
    SparseAttentionParams,
    Tokens,
    Window,
)
from stepgraph.kernels.sparse_attention.entries import (
    entry_address,
    paging_arguments,
    store_entries,
)
from stepgraph.kernels.sparse_attention.rope import (
    load_tail_factors,
    normalize_and_rotate,
    rotate_pairs,
)
from stepgraph.kernels.sparse_attention.window import (
    append_to_window,
    find_row,
    window_arguments,
    window_pointers,
)

_NO_WINDOW = Window(0, None, None, None)
_LOG2_E = tl.constexpr(LOG2_E)


def attend_sparse(
    query: Tensor,
    kv: Tensor,
    params: SparseAttentionParams,
    window: Window,
    entries: PagedEntries,
    selected: Tensor | None,
    tokens: Tokens,
) -> Tensor:
    query, kv = normalize_and_rotate(query, kv, params, tokens.positions)
    output = query.new_empty(query.shape)
    if window.ring is None:
        store_entries(kv, entries, tokens)
        _attend(query, None, params, window, entries, selected, tokens, params.scale, output)
    else:
        _attend(query, kv, params, window, entries, selected, tokens, params.scale, output)
        append_to_window(kv, window)
    return output


def attend_sparse_latents(
    query: Tensor,
    compressed: Tensor,
    latent: MLAParams,
    selected: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
) -> Tensor:
    """The stages of `attention/mla.py`, always with absorbed weights."""
    w_uk, w_uv = latent.up_projections(query)
    num_heads, v_head_dim, latent_dim = w_uv.shape
    absorbed = rotate_and_store(query, compressed, latent, cache, batch)
    project_each_head(query, w_uk.mT, absorbed, batch.owners, None)

    entries = PagedEntries(cache, batch.block_table, cache.shape[3], ratio=1)
    tokens = Tokens(batch.positions, batch.owners)
    latent_output = query.new_empty((len(query), num_heads, latent_dim))
    _attend(absorbed, None, None, _NO_WINDOW, entries, selected, tokens, scale, latent_output)

    output = query.new_empty((len(query), num_heads, v_head_dim))
    project_each_head(latent_output, w_uv, output, batch.owners, None)
    return output


def _attend(
    query: Tensor,
    kv: Tensor | None,
    params: SparseAttentionParams | None,
    window: Window,
    entries: PagedEntries,
    selected: Tensor | None,
    tokens: Tokens,
    scale: float,
    output: Tensor,
) -> None:
    """A key's first `output.shape[2]` elements are its value. `kv` is None without a ring."""
    num_tokens, num_heads, key_dim = query.shape
    value_dim = output.shape[2]
    max_keys = window.size
    if selected is not None:
        max_keys += selected.shape[1]
    elif kv is not None:
        max_keys += entries.max_entries
    config = tiles.for_attention(num_tokens, num_heads, max_keys, query.itemsize)
    is_mixed = kv is not None and entries.cache is not None and entries.cache.dtype != kv.dtype
    partials = None
    lse = None
    if config.num_splits > 1:
        lse = query.new_empty((num_tokens, num_heads, config.num_splits), dtype=torch.float32)
        partials = lse.new_empty((*lse.shape, value_dim))
    shared_by_both = {
        "cos_sin_ptr": params.table if params else None,
        "out_ptr": output,
        "partials_ptr": partials,
        "lse_ptr": lse,
        "NUM_HEADS": num_heads,
        "VALUE_DIM": value_dim,
        "ROPE_DIM": params.table.shape[1] if params else 0,
        "BLOCK_D": padded_head_dim(value_dim),
        **pdl_options(),
    }
    _sparse_attention[(num_tokens * cdiv(num_heads, config.block_m), config.num_splits)](
        q_ptr=query,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        qk_scale=scale * LOG2_E,
        sinks_ptr=params.sinks if params else None,
        cache_ptr=entries.cache,
        selected_ptr=selected,
        TOP_K=0 if selected is None else selected.shape[1],
        KEY_DIM=key_dim,
        NUM_LOOPS=2 if is_mixed else 1,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_TAIL=padded_head_dim(key_dim - value_dim),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **window_arguments(kv, window),
        **paging_arguments(entries, tokens),
        **shared_by_both,
    )
    if config.num_splits > 1:
        _merge_sparse_splits[(num_tokens, num_heads)](
            positions_ptr=tokens.positions,
            token_slots_ptr=tokens.slots,
            num_splits=config.num_splits,
            BLOCK_SPLITS=next_power_of_2(config.num_splits),
            **shared_by_both,
        )


@triton.jit
def _sparse_attention(
    # Queries
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, KEY_DIM]
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    # Only for DeepSeek-V4
    sinks_ptr: tl.tensor,  # [NUM_HEADS], or None
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM], to undo RoPE on the output; or None
    # Cached entries
    cache_ptr: tl.tensor,  # [addresses, KEY_DIM], or None
    selected_ptr: tl.tensor,  # [num_tokens, TOP_K] addresses, or None
    # Results: the output, or with KV splits the other two
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, VALUE_DIM]
    partials_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, splits, VALUE_DIM]
    lse_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, splits] -inf for a split without keys
    # See `window_arguments`. Without a ring, a WINDOW other than 0 is of the cached entries
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    ring_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    WINDOW: tl.constexpr,
    RING_LEN: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    # See `paging_arguments`
    positions_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    # Constants
    TOP_K: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,  # a key's leading elements. In MLA the RoPE key follows
    ROPE_DIM: tl.constexpr,
    NUM_LOOPS: tl.constexpr,  # 2 if the window and the cache differ in dtype, and else 1
    BLOCK_M: tl.constexpr,  # heads in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # VALUE_DIM, padded
    BLOCK_TAIL: tl.constexpr,  # KEY_DIM - VALUE_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends over one KV split, for BLOCK_M heads of one token.

    Grid: (tokens * tiles of heads, KV splits). The window's keys come before the entries.
    """
    NUM_HEAD_TILES: tl.constexpr = (NUM_HEADS + BLOCK_M - 1) // BLOCK_M
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0) // NUM_HEAD_TILES
    head = tl.program_id(0) % NUM_HEAD_TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = head < NUM_HEADS
    split = tl.program_id(1)
    slot = tl.load(token_slots_ptr + token)
    position = tl.load(positions_ptr + token)

    num_window_keys = 0
    if ring_ptr is not None:
        num_window_keys = tl.minimum(position + 1, WINDOW)
    num_entries = 0
    first_entry = 0
    if cache_ptr is not None:
        num_entries = (position + 1) // RATIO
        if selected_ptr is not None:
            num_entries = tl.minimum(num_entries, TOP_K)
        elif ring_ptr is None:
            num_entries = tl.minimum(num_entries, WINDOW)
            first_entry = position + 1 - num_entries
    num_keys = num_window_keys + num_entries
    split_len = tl.cdiv(num_keys, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    kv_start = split * split_len
    kv_end = tl.minimum(kv_start + split_len, num_keys)

    out_index = token.to(tl.int64) * NUM_HEADS + head
    partial_index = out_index * tl.num_programs(1) + split
    if (slot < 0) | (kv_start >= kv_end):
        pdl_wait(USE_PDL)
        if lse_ptr is not None:
            tl.store(lse_ptr + partial_index, float("-inf"), mask_m)
        return

    acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
    if sinks_ptr is not None:  # a key whose value is 0, in the first split
        row_max = tl.load(sinks_ptr + head, mask_m & (split == 0), -1e29) * _LOG2_E
        row_sum += (split == 0).to(tl.float32)
    if ring_ptr is not None:
        source, row_position = find_row(rows_ptr, token, QUERY_LEN)
        window = (x_ptr, x_stride, ring_ptr, source, row_position, token - position)
        first_keys = kv_start + tl.arange(0, BLOCK_N)
        first_ptrs = window_pointers(window, position - first_keys, RING_LEN, KEY_DIM)
        prefetch(first_ptrs, tl.where(first_keys < num_window_keys, KEY_DIM, 0), USE_PDL)
    pdl_wait(USE_PDL)

    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_md = mask_m[:, None] & (offs_d < VALUE_DIM)
    q_ptrs = q_ptr + token.to(tl.int64) * q_token_stride + head[:, None] * q_head_stride
    q = tl.load(q_ptrs + offs_d, mask_md, 0.0)
    q_tail = None
    if KEY_DIM > VALUE_DIM:
        offs_tail = VALUE_DIM + tl.arange(0, BLOCK_TAIL)[None, :]
        q_tail = tl.load(q_ptrs + offs_tail, mask_m[:, None] & (offs_tail < KEY_DIM), 0.0)

    for loop in tl.static_range(NUM_LOOPS):
        start = kv_start if loop == 0 else tl.maximum(kv_start, num_window_keys)
        end = kv_end if loop == NUM_LOOPS - 1 else tl.minimum(kv_end, num_window_keys)
        for start_n in range(start, end, BLOCK_N):
            offs_n = start_n + tl.arange(0, BLOCK_N)
            mask_n = offs_n < end
            if cache_ptr is not None and loop == NUM_LOOPS - 1:
                index = offs_n - num_window_keys
                is_entry = mask_n & (index >= 0)
                if selected_ptr is not None:
                    address = tl.load(selected_ptr + token.to(tl.int64) * TOP_K + index, is_entry)
                else:
                    blocks_ptr = block_table_ptr + slot * block_table_stride
                    index += first_entry
                    address = entry_address(blocks_ptr, index, is_entry, BLOCK_SIZE, RATIO)
                key_ptrs = cache_ptr + address.to(tl.int64) * KEY_DIM
                if ring_ptr is not None and NUM_LOOPS == 1:
                    window_ptrs = window_pointers(window, position - offs_n, RING_LEN, KEY_DIM)
                    key_ptrs = tl.where(offs_n < num_window_keys, window_ptrs, key_ptrs)
            else:
                key_ptrs = window_pointers(window, position - offs_n, RING_LEN, KEY_DIM)
            acc, row_max, row_sum = _attend_tile(
                q, q_tail, key_ptrs, mask_n, acc, row_max, row_sum, qk_scale, KEY_DIM, VALUE_DIM
            )

    output = acc / row_sum[:, None]
    if lse_ptr is not None:
        tl.store(lse_ptr + partial_index, row_max + tl.log2(row_sum), mask_m)
        tl.store(partials_ptr + partial_index[:, None] * VALUE_DIM + offs_d, output, mask_md)
    else:
        if cos_sin_ptr is not None:
            cos, sin = load_tail_factors(cos_sin_ptr, position, VALUE_DIM, ROPE_DIM, BLOCK_D)
            output = rotate_pairs(output, cos, -sin)
        tl.store(out_ptr + out_index[:, None] * VALUE_DIM + offs_d, output, mask_md)


@triton.jit
def _attend_tile(
    q: tl.tensor,  # [BLOCK_M, BLOCK_D]
    q_tail: tl.tensor,  # [BLOCK_M, BLOCK_TAIL], or None
    key_ptrs: tl.tensor,  # [BLOCK_N] where each key starts
    mask_n: tl.tensor,  # [BLOCK_N]
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    qk_scale: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    offs_d = tl.arange(0, q.shape[1])[None, :]
    value = tl.load(key_ptrs[:, None] + offs_d, mask_n[:, None] & (offs_d < VALUE_DIM), 0.0)
    value = value.to(q.dtype)
    scores = tl.dot(q, tl.trans(value), input_precision="ieee")
    if q_tail is not None:
        offs_tail = VALUE_DIM + tl.arange(0, q_tail.shape[1])[None, :]
        tail = tl.load(key_ptrs[:, None] + offs_tail, mask_n[:, None] & (offs_tail < KEY_DIM), 0.0)
        scores = tl.dot(q_tail, tl.trans(tail.to(q.dtype)), scores, input_precision="ieee")
    scores = tl.where(mask_n[None, :], scores * qk_scale, float("-inf"))
    return online_softmax_update(scores, value, acc, row_max, row_sum)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_sparse_splits(
    # Pointers, as in `_sparse_attention`
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_splits: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # VALUE_DIM, padded
    BLOCK_SPLITS: tl.constexpr,  # num_splits, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program merges the KV splits of one head of one token. Grid: (tokens, heads)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0)
    slot = tl.load(token_slots_ptr + token)
    if cos_sin_ptr is not None:
        position = tl.load(positions_ptr + token)
        cos, sin = load_tail_factors(cos_sin_ptr, position, VALUE_DIM, ROPE_DIM, BLOCK_D)
    pdl_wait(USE_PDL)
    if slot < 0:
        return
    out_index = token.to(tl.int64) * NUM_HEADS + tl.program_id(1)
    split = tl.arange(0, BLOCK_SPLITS)[:, None]
    partial_index = out_index * num_splits + split
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    lse = tl.load(lse_ptr + partial_index, split < num_splits, float("-inf"))
    mask = (lse != float("-inf")) & (offs_d < VALUE_DIM)
    partials = tl.load(partials_ptr + partial_index * VALUE_DIM + offs_d, mask, 0.0)
    weights = tl.exp2(lse - tl.max(lse))
    output = tl.sum(partials * weights, 0, keep_dims=True) / tl.sum(weights)
    if cos_sin_ptr is not None:
        output = rotate_pairs(output, cos, -sin)
    tl.store(out_ptr + out_index * VALUE_DIM + offs_d, output, offs_d < VALUE_DIM)
