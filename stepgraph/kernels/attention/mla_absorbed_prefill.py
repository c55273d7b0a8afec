"""Absorbed MLA for tiles of many queries: prefill rows, and the work items of `shared_prefix.py`.

A *query* is a (token, head) pair, as in `mla_absorbed.py`. Each tile runs an online softmax over
all its keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.mla_online_softmax import attend_latent_range
from stepgraph.kernels.attention.online_softmax import LOG2_E, padded_head_dim
from stepgraph.kernels.attention.prefill import num_prefill_programs
from stepgraph.kernels.attention.shared_prefix import (
    ITEM_QUERIES,
    PrefixPartials,
    locate_prefix_queries,
    store_prefix_partials,
)
from stepgraph.kernels.batch import PREFILL_TILE, Batch
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import (
    PREFILL_FIRST_POSITION,
    PREFILL_FIRST_TOKEN,
    PREFILL_NUM_TOKENS,
    PREFILL_SLOT,
    PREFILL_STRIDE,
    PREFIX_KV_END,
    PREFIX_KV_START,
    PREFIX_NUM_MEMBERS,
    PREFIX_SLOT,
    PREFIX_STRIDE,
)


def absorbed_prefill_attention(
    query: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    context_starts: Tensor | None,
    output: Tensor,
    prefix: PrefixPartials,
) -> None:
    """Write `prefix`, and the tokens of `output` that belong to prefill rows left absorbed."""
    _, num_heads, entry_dim = query.shape
    latent_dim = output.shape[2]
    config = tiles.for_mla_prefill(query.itemsize)
    programs_per_item = num_heads * PREFILL_TILE // config.block_m
    _mla_prefill[(programs_per_item, num_prefill_programs(batch, programs_per_item))](
        q_ptr=query,
        cache_ptr=cache,
        block_table_ptr=batch.block_table,
        block_table_stride=batch.block_table.stride(0),
        out_ptr=output,
        qk_scale=scale * LOG2_E,
        work_ptr=batch.prefill_work,
        context_starts_ptr=context_starts,
        prefix_work_ptr=batch.prefix_work,
        prefix_rows_ptr=batch.prefix_rows,
        prefix_out_ptr=prefix.output,
        prefix_lse_ptr=prefix.lse,
        NUM_HEADS=num_heads,
        LATENT_DIM=latent_dim,
        ENTRY_DIM=entry_dim,
        BLOCK_SIZE=cache.shape[3],
        HAS_PREFILL=not batch.is_decode_step,
        QUERY_LEN=batch.width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_LATENT=padded_head_dim(latent_dim),
        BLOCK_ROPE=padded_head_dim(entry_dim - latent_dim),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )


@triton.jit
def _mla_prefill(
    # Queries, cache and output
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, ENTRY_DIM] absorbed
    cache_ptr: tl.tensor,  # [num_blocks, 1, 1, BLOCK_SIZE, ENTRY_DIM]
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    block_table_stride: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, LATENT_DIM]
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    # Work list
    work_ptr: tl.tensor,  # [1 + max_items, 4] the item count, then each `PrefillItem`
    context_starts_ptr: tl.tensor,  # [slots] -1 unless the row is expanded; or None
    # Shared prefixes
    prefix_work_ptr: tl.tensor,  # the item count, then each `PrefixItem`
    prefix_rows_ptr: tl.tensor,  # [num_rows, 4] each `PrefixRow`
    prefix_out_ptr: tl.tensor,  # see `PrefixPartials`; None if the step cannot share
    prefix_lse_ptr: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,  # kv_lora_rank
    ENTRY_DIM: tl.constexpr,  # LATENT_DIM plus the size of the RoPE key
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HAS_PREFILL: tl.constexpr,  # False in a decode step, which has only shared prefixes
    QUERY_LEN: tl.constexpr,  # tokens in each decode row
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_LATENT: tl.constexpr,  # LATENT_DIM, padded
    BLOCK_ROPE: tl.constexpr,  # the size of the RoPE key, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for BLOCK_M consecutive (token, head) pairs of a work item.

    Grid: (heads * PREFILL_TILE / BLOCK_M, work items). Programs loop if there are more items.
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    if prefix_out_ptr is not None:
        _attend_prefix_items(
            q_ptr,
            cache_ptr,
            block_table_ptr,
            block_table_stride,
            qk_scale,
            prefix_work_ptr,
            prefix_rows_ptr,
            prefix_out_ptr,
            prefix_lse_ptr,
            NUM_HEADS,
            LATENT_DIM,
            ENTRY_DIM,
            BLOCK_SIZE,
            QUERY_LEN,
            BLOCK_M,
            BLOCK_N,
            BLOCK_LATENT,
            BLOCK_ROPE,
        )

    start_m = tl.program_id(0) * BLOCK_M
    offs_latent = tl.arange(0, BLOCK_LATENT)[None, :]
    offs_m = start_m + tl.arange(0, BLOCK_M)
    num_items = tl.load(work_ptr) if HAS_PREFILL else 0
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        item_ptr = work_ptr + (1 + item) * PREFILL_STRIDE
        q_index = tl.load(item_ptr + PREFILL_FIRST_TOKEN).to(tl.int64) * NUM_HEADS + offs_m
        num_tokens = tl.load(item_ptr + PREFILL_NUM_TOKENS)
        first_position = tl.load(item_ptr + PREFILL_FIRST_POSITION)
        slot = tl.load(item_ptr + PREFILL_SLOT)
        has_work = start_m < num_tokens * NUM_HEADS
        if context_starts_ptr is not None:
            has_work &= tl.load(context_starts_ptr + slot) < 0
        if has_work:
            mask_m = offs_m < num_tokens * NUM_HEADS
            blocks_ptr = block_table_ptr + slot * block_table_stride
            kv_end = first_position + tl.minimum(num_tokens, tl.cdiv(start_m + BLOCK_M, NUM_HEADS))
            q_positions = first_position + offs_m // NUM_HEADS
            acc, _, row_sum = attend_latent_range(
                q_ptr,
                q_index,
                mask_m,
                q_positions,
                cache_ptr,
                blocks_ptr,
                0,
                kv_end,
                qk_scale,
                LATENT_DIM,
                ENTRY_DIM,
                BLOCK_SIZE,
                BLOCK_N,
                BLOCK_LATENT,
                BLOCK_ROPE,
            )
            out_ptrs = out_ptr + q_index[:, None] * LATENT_DIM + offs_latent
            tl.store(out_ptrs, acc / row_sum[:, None], mask_m[:, None] & (offs_latent < LATENT_DIM))


@triton.jit
def _attend_prefix_items(
    # See `_mla_prefill`
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    qk_scale: tl.tensor,
    prefix_work_ptr: tl.tensor,
    prefix_rows_ptr: tl.tensor,
    prefix_out_ptr: tl.tensor,
    prefix_lse_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ENTRY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """`shared_prefix.attend_prefix_items`, over latents: all heads share the one KV head."""
    NUM_QUERIES: tl.constexpr = QUERY_LEN * NUM_HEADS
    TILES_PER_ITEM: tl.constexpr = ITEM_QUERIES.value // BLOCK_M
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    num_programs = tl.num_programs(1) * tl.num_programs(0)
    for index in range(program, tl.load(prefix_work_ptr) * TILES_PER_ITEM, num_programs):
        prefix_ptr = prefix_work_ptr + (1 + index // TILES_PER_ITEM) * PREFIX_STRIDE
        first = index % TILES_PER_ITEM * BLOCK_M
        if first < tl.load(prefix_ptr + PREFIX_NUM_MEMBERS) * NUM_QUERIES:
            queries = first + tl.arange(0, BLOCK_M)
            row, partial_index, is_query = locate_prefix_queries(
                prefix_ptr, prefix_rows_ptr, queries, 0, 1, NUM_QUERIES
            )
            acc, row_max, row_sum = attend_latent_range(
                q_ptr,
                row * NUM_QUERIES + queries % NUM_QUERIES,
                is_query,
                tl.full((BLOCK_M,), 2**30, tl.int32),  # every query sees every key
                cache_ptr,
                block_table_ptr + tl.load(prefix_ptr + PREFIX_SLOT) * block_table_stride,
                tl.load(prefix_ptr + PREFIX_KV_START),
                tl.load(prefix_ptr + PREFIX_KV_END),
                qk_scale,
                LATENT_DIM,
                ENTRY_DIM,
                BLOCK_SIZE,
                BLOCK_N,
                BLOCK_LATENT,
                BLOCK_ROPE,
            )
            store_prefix_partials(
                prefix_out_ptr, prefix_lse_ptr, partial_index, is_query, acc, row_max, row_sum
            )
