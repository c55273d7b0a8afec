"""The lightning indexer: score the entries that each token sees, then keep its top-k.

A token that sees no more than k entries keeps them all, and is not scored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.online_softmax import cast_query_for_cache, padded_head_dim
from stepgraph.kernels.host_math import round_up
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.sparse_attention import tiles
from stepgraph.kernels.sparse_attention.calls import PagedEntries, Tokens
from stepgraph.kernels.sparse_attention.entries import entry_address, paging_arguments
from stepgraph.kernels.sparse_attention.rope import load_tail_factors, rotate_pairs
from stepgraph.kernels.sparse_attention.top_k import select_top_k, sortable

_SCRATCH_BYTES = 2**29
"""A graph cannot know its context's length, so each token has room for the longest."""


def select_entries(
    query: Tensor,
    head_weights: Tensor,
    table: Tensor | None,
    keys: PagedEntries,
    tokens: Tokens,
    top_k: int,
) -> Tensor:
    num_tokens, num_heads, head_dim = query.shape
    max_keys = round_up(max(1, keys.max_entries), 16)
    tokens_per_pass = min(num_tokens, max(4, _SCRATCH_BYTES // (8 * max_keys) // 4 * 4))
    scratch = query.new_empty((tokens_per_pass, 2, max_keys), dtype=torch.int32)
    selected = query.new_empty((num_tokens, top_k), dtype=torch.int32)
    config = tiles.for_indexer(tokens_per_pass, num_heads, max_keys, query.itemsize)
    for first_token in range(0, num_tokens, tokens_per_pass):
        count = min(tokens_per_pass, num_tokens - first_token)
        _score_entries[(count, config.num_splits)](
            q_ptr=query,
            head_weights_ptr=head_weights,
            cos_sin_ptr=table,
            cache_ptr=keys.cache,
            scores_ptr=scratch,
            first_token=first_token,
            q_token_stride=query.stride(0),
            q_head_stride=query.stride(1),
            head_weights_stride=head_weights.stride(0),
            scores_stride=scratch.stride(0),
            TOP_K=top_k,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            ROPE_DIM=0 if table is None else table.shape[1],
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            BLOCK_D=padded_head_dim(head_dim),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **paging_arguments(keys, tokens),
            **pdl_options(),
        )
        select_top_k(scratch[:count], first_token, keys, tokens, selected)
    return selected


@triton.jit(do_not_specialize=["first_token"])
def _score_entries(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    head_weights_ptr: tl.tensor,  # [num_tokens, NUM_HEADS]
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM], or None
    cache_ptr: tl.tensor,  # [addresses, HEAD_DIM]
    scores_ptr: tl.tensor,  # [tokens of this pass, max_keys] int32, see `sortable`
    # Scalars and strides
    first_token: tl.tensor,  # of this pass
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    head_weights_stride: tl.tensor,
    scores_stride: tl.tensor,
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
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # NUM_HEADS, padded
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program scores every n-th tile of one token's keys. Grid: (tokens of this pass, n)."""
    pdl_launch_dependents(USE_PDL)
    token = first_token + tl.program_id(0).to(tl.int64)
    slot = tl.load(token_slots_ptr + token)
    position = tl.load(positions_ptr + token)
    num_keys = (position + 1) // RATIO
    if cos_sin_ptr is not None:
        cos, sin = load_tail_factors(cos_sin_ptr, position, HEAD_DIM, ROPE_DIM, BLOCK_D)
    first_key = tl.program_id(1) * BLOCK_N
    pdl_wait(USE_PDL)
    if (slot < 0) | (num_keys <= TOP_K) | (num_keys <= first_key):
        return

    head = tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    q_ptrs = q_ptr + token * q_token_stride + head[:, None] * q_head_stride + offs_d
    q = tl.load(q_ptrs, (head < NUM_HEADS)[:, None] & (offs_d < HEAD_DIM), 0.0)
    if cos_sin_ptr is not None:
        q = rotate_pairs(q.to(tl.float32), cos, sin).to(q.dtype)
    q = cast_query_for_cache(q, cache_ptr)
    weight_ptrs = head_weights_ptr + token * head_weights_stride + head
    weights = tl.load(weight_ptrs, head < NUM_HEADS, 0.0).to(tl.float32)
    blocks_ptr = block_table_ptr + slot * block_table_stride
    own_scores_ptr = scores_ptr + tl.program_id(0).to(tl.int64) * scores_stride
    for start_n in range(first_key, num_keys, tl.num_programs(1) * BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask_n = offs_n < num_keys
        address = entry_address(blocks_ptr, offs_n, mask_n, BLOCK_SIZE, RATIO).to(tl.int64)
        k_ptrs = cache_ptr + address[:, None] * HEAD_DIM + offs_d
        k = tl.load(k_ptrs, mask_n[:, None] & (offs_d < HEAD_DIM), 0.0)
        # With keys as rows, the sum over heads stays within a warp.
        by_head = tl.dot(k.to(q.dtype), tl.trans(q), input_precision="ieee")
        scores = tl.sum(tl.maximum(by_head, 0.0) * weights[None, :], 1)
        tl.store(own_scores_ptr + offs_n, sortable(scores), mask_n)
