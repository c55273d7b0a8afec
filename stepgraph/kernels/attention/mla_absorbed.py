"""The attention stage of MLA: absorbed queries attend over the cached latents.

After weight absorption, MLA is multi-query attention with one KV head. A token's cache entry (its
latent, then its RoPE key) is every head's key, and the latent alone is every head's value. So a
*query* here is a (token, head) pair, and any queries of one row can share a tile.

Decode and verify rows use split-KV: one kernel stores each KV split's partial results, and a second
merges them by LSE. `mla_absorbed_prefill.py` runs the prefill rows and the shared prefixes, so it
comes first. On Hopper, `hopper/mla_decode.py` replaces the first kernel for a 16-bit cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.hopper import mla_decode as hopper
from stepgraph.kernels.attention.mla_absorbed_prefill import absorbed_prefill_attention
from stepgraph.kernels.attention.mla_online_softmax import attend_latent_range
from stepgraph.kernels.attention.mla_split_info import (
    allocate_split_info,
    load_split_info,
    store_split_info,
)
from stepgraph.kernels.attention.online_softmax import LOG2_E, padded_head_dim
from stepgraph.kernels.attention.shared_prefix import (
    NO_PREFIX_PARTIALS,
    allocate_prefix_partials,
    merge_prefix_partials,
)
from stepgraph.kernels.attention.split_kv import (
    PARTIAL_TAIL,
    allocate_partials,
    merge_splits,
    num_decode_programs,
    store_partial,
)
from stepgraph.kernels.batch import MLA_DECODE_TILE, Batch
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import (
    DECODE_FIRST_PARTIAL,
    DECODE_FIRST_TOKEN,
    DECODE_KV_END,
    DECODE_KV_START,
    DECODE_NUM_SPLITS,
    DECODE_SEQ_LEN,
    DECODE_SLOT,
    DECODE_SPLIT,
    ROW_FIRST_TOKEN,
    ROW_QUERY_LEN,
    ROW_STRIDE,
)

_DECODE_BLOCK_M = tl.constexpr(MLA_DECODE_TILE)


def absorbed_attention(
    query: Tensor,
    latent_dim: int,
    cache: Tensor,
    batch: Batch,
    scale: float,
    context_starts: Tensor | None = None,
) -> Tensor:
    """`query` is [num_tokens, num_heads, latent_dim + rope_dim]. The result has no RoPE part.

    Prefill rows whose slot has an entry of 0 or more in `context_starts` are left unwritten. They
    attend over expanded keys and values instead.
    """
    num_tokens, num_heads, entry_dim = query.shape
    num_rows = len(batch.rows)
    query_len = batch.width
    block_latent = padded_head_dim(latent_dim)
    output = query.new_empty((num_tokens, num_heads, latent_dim))
    prefix = NO_PREFIX_PARTIALS
    if batch.shares_prefixes:
        prefix = allocate_prefix_partials(batch, num_heads, block_latent, query.dtype)
    if batch.shares_prefixes or not batch.is_decode_step:
        absorbed_prefill_attention(query, cache, batch, scale, context_starts, output, prefix)

    queries_per_row = query_len * num_heads
    partials = allocate_partials(batch, queries_per_row, block_latent)
    shared_by_both = {
        "out_ptr": output,
        "partials_ptr": partials,
        "split_info_ptr": allocate_split_info(batch),
        "NUM_HEADS": num_heads,
        "LATENT_DIM": latent_dim,
        "QUERY_LEN": query_len,
        **pdl_options(),
    }
    decode_arguments = shared_by_both | {
        "q_ptr": query,
        "cache_ptr": cache,
        "block_table_ptr": batch.block_table,
        "block_table_stride": batch.block_table.stride(0),
        "qk_scale": scale * LOG2_E,
        "work_ptr": batch.decode_work,
        "work_stride": batch.decode_work.stride(0),
        "prefix_out_ptr": prefix.output,
        "prefix_lse_ptr": prefix.lse,
        "ENTRY_DIM": entry_dim,
        "BLOCK_SIZE": cache.shape[3],
    }
    if hopper.supports(query, latent_dim, cache):
        hopper.mla_decode(batch, queries_per_row, decode_arguments)
    else:
        programs_per_item = cdiv(queries_per_row, _DECODE_BLOCK_M.value)
        config = tiles.for_mla_decode(num_rows, query.itemsize)
        num_programs = num_decode_programs(batch, programs_per_item, config.num_warps)
        _mla_decode[(programs_per_item, num_programs)](
            BLOCK_N=config.block_n,
            BLOCK_LATENT=block_latent,
            BLOCK_ROPE=padded_head_dim(entry_dim - latent_dim),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **decode_arguments,
        )
    merge = tiles.for_mla_merge(num_rows, num_heads, block_latent)
    _mla_merge[(num_rows, queries_per_row // merge.block_m, block_latent // merge.block_d)](
        rows_ptr=batch.rows,
        BLOCK_LATENT=block_latent,
        MERGE_M=merge.block_m,
        MERGE_D=merge.block_d,
        MERGE_SPLITS=merge.block_splits,
        **shared_by_both,
    )
    return output


@triton.jit
def _mla_decode(
    # Queries, cache and output
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, ENTRY_DIM] absorbed
    cache_ptr: tl.tensor,  # [num_blocks, 1, 1, BLOCK_SIZE, ENTRY_DIM]
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    block_table_stride: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, LATENT_DIM] written for rows of one split
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    # Work list
    work_ptr: tl.tensor,  # [1 + max_items, work_stride] the item count, then each `DecodeItem`
    work_stride: tl.tensor,
    prefix_out_ptr: tl.tensor,  # see `PrefixPartials`; None if the step cannot share
    prefix_lse_ptr: tl.tensor,
    # Results for the merge
    partials_ptr: tl.tensor,  # [max_partials, QUERY_LEN * NUM_HEADS, BLOCK_LATENT + PARTIAL_TAIL]
    split_info_ptr: tl.tensor,  # [num_tokens, 2] num_splits and first_partial
    # Constants
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,  # kv_lora_rank
    ENTRY_DIM: tl.constexpr,  # LATENT_DIM plus the size of the RoPE key
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    QUERY_LEN: tl.constexpr,  # tokens in each row: more than 1 in a verify step
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_LATENT: tl.constexpr,  # LATENT_DIM, padded
    BLOCK_ROPE: tl.constexpr,  # the size of the RoPE key, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends over one KV split, for 16 of the row's queries.

    Grid: (query tiles of a row, work items). In a mixed step, programs loop over items.
    """
    NUM_QUERIES: tl.constexpr = QUERY_LEN * NUM_HEADS
    offs_m = tl.program_id(0) * _DECODE_BLOCK_M + tl.arange(0, _DECODE_BLOCK_M)
    offs_latent = tl.arange(0, BLOCK_LATENT)[None, :]
    num_items = tl.load(work_ptr)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        item_ptr = work_ptr + (1 + item) * work_stride
        first_token = tl.load(item_ptr + DECODE_FIRST_TOKEN).to(tl.int64)
        blocks_ptr = block_table_ptr + tl.load(item_ptr + DECODE_SLOT) * block_table_stride
        kv_start = tl.load(item_ptr + DECODE_KV_START)
        kv_end = tl.load(item_ptr + DECODE_KV_END)
        split = tl.load(item_ptr + DECODE_SPLIT)
        num_splits = tl.load(item_ptr + DECODE_NUM_SPLITS)
        first_partial = tl.load(item_ptr + DECODE_FIRST_PARTIAL)
        q_index = first_token * NUM_HEADS + offs_m
        q_positions = tl.full((_DECODE_BLOCK_M,), 2**30, tl.int32)  # one token sees every key
        if QUERY_LEN > 1:
            q_positions = tl.load(item_ptr + DECODE_SEQ_LEN) - 1 + offs_m // NUM_HEADS
        acc, row_max, row_sum = attend_latent_range(
            q_ptr,
            q_index,
            offs_m < NUM_QUERIES,
            q_positions,
            cache_ptr,
            blocks_ptr,
            kv_start,
            kv_end,
            qk_scale,
            LATENT_DIM,
            ENTRY_DIM,
            BLOCK_SIZE,
            BLOCK_N,
            BLOCK_LATENT,
            BLOCK_ROPE,
        )
        if prefix_out_ptr is not None:
            acc, row_max, row_sum = merge_prefix_partials(
                acc,
                row_max,
                row_sum,
                offs_m,
                prefix_out_ptr,
                prefix_lse_ptr,
                item_ptr,
                kv_head=0,
                NUM_KV_HEADS=1,
                NUM_QUERIES=NUM_QUERIES,
            )
        store_split_info(split_info_ptr, first_token, split, num_splits, first_partial)
        if num_splits == 1:
            out_mask = (offs_m < NUM_QUERIES)[:, None] & (offs_latent < LATENT_DIM)
            out_ptrs = out_ptr + q_index[:, None] * LATENT_DIM + offs_latent
            tl.store(out_ptrs, acc / row_sum[:, None], out_mask)
        else:
            partial_index = (first_partial + split) * NUM_QUERIES + offs_m
            store_partial(partials_ptr, partial_index, offs_m < NUM_QUERIES, acc, row_max, row_sum)


@triton.jit
def _mla_merge(
    # Pointers
    rows_ptr: tl.tensor,  # [num_rows, 4] slot, first_token, query_len, seq_len; padding is zeros
    split_info_ptr: tl.tensor,  # [num_tokens, 2] num_splits and first_partial
    partials_ptr: tl.tensor,  # [max_partials, QUERY_LEN * NUM_HEADS, BLOCK_LATENT + PARTIAL_TAIL]
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, LATENT_DIM]
    # Constants
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,  # LATENT_DIM, padded
    MERGE_M: tl.constexpr,  # queries that one program merges
    MERGE_D: tl.constexpr,  # elements of their latents
    MERGE_SPLITS: tl.constexpr,  # splits that it reads at once
    USE_PDL: tl.constexpr,
) -> None:
    """One program merges the KV splits of MERGE_M of a row's queries, by LSE.

    Grid: (rows, queries of a row / MERGE_M, BLOCK_LATENT / MERGE_D). Latents are too large to leave
    this to the last decode program, as `decode.py` can.
    """
    NUM_QUERIES: tl.constexpr = QUERY_LEN * NUM_HEADS
    pdl_launch_dependents(USE_PDL)
    row_ptr = rows_ptr + tl.program_id(0) * ROW_STRIDE
    start_m = tl.program_id(1) * MERGE_M
    start_d = tl.program_id(2) * MERGE_D
    first_token = tl.load(row_ptr + ROW_FIRST_TOKEN).to(tl.int64)
    query_len = tl.load(row_ptr + ROW_QUERY_LEN)
    is_decode_row = (query_len >= 1) & (query_len <= QUERY_LEN)
    pdl_wait(USE_PDL)
    num_splits, first_partial = load_split_info(split_info_ptr, first_token, is_decode_row)
    if num_splits > 1:
        # The row's queries are contiguous, so they merge as if they were the heads of one token.
        merged = merge_splits(
            partials_ptr + (first_partial * NUM_QUERIES + start_m) * (BLOCK_LATENT + PARTIAL_TAIL),
            num_splits,
            QUERIES_PER_ROW=NUM_QUERIES,
            NUM_QUERIES=MERGE_M,
            MERGE_M=MERGE_M,
            BLOCK_D=BLOCK_LATENT,
            MERGE_SPLITS=MERGE_SPLITS,
            start_d=start_d,
            MERGE_D=MERGE_D,
        )
        query = first_token * NUM_HEADS + start_m + tl.arange(0, MERGE_M)[:, None]
        offs_d = start_d + tl.arange(0, MERGE_D)[None, :]
        tl.store(out_ptr + query * LATENT_DIM + offs_d, merged, offs_d < LATENT_DIM)
