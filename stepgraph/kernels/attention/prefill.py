"""Causal FlashAttention over the paged KV cache, for a mixed step's rows of several tokens.

Each work item in `batch.prefill_work` is a tile of one row's queries. The step's keys and values
are already in the cache, so cached prefixes and chunked prefill need no special case. A program
runs an online softmax in two stages: without a mask over the key tiles that all its queries see,
and then with the causal mask over the rest. With a sliding window, every tile is masked.

The same launch runs the work items of `shared_prefix.py`, which have the same shape. On Hopper,
`hopper/prefill.py` replaces this kernel for the usual dtypes and head sizes.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    add_sinks,
    attend_kv_range,
    load_kv_scales,
    load_sinks,
    online_softmax_init,
    padded_head_dim,
)
from stepgraph.kernels.attention.shared_prefix import PrefixPartials, attend_prefix_items
from stepgraph.kernels.batch import PREFILL_TILE, Batch, ScoreParams
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import (
    PREFILL_FIRST_POSITION,
    PREFILL_FIRST_TOKEN,
    PREFILL_NUM_TOKENS,
    PREFILL_SLOT,
    PREFILL_STRIDE,
)

_SPARE_PROGRAMS = 8
"""For the partial tile that ends each row. With more rows, programs loop over several items."""
_PROGRAMS_PER_WAVE = 264
"""Two for each SM. A step of few tokens needs them if its shared prefixes are long."""


def num_prefill_programs(batch: Batch, programs_per_item: int) -> int:
    """The grid's size along the prefill work list."""
    max_items = len(batch.prefill_work) - 1
    num_programs = min(max_items, len(batch.positions) // PREFILL_TILE + _SPARE_PROGRAMS)
    if batch.shares_prefixes:
        return max(num_programs, cdiv(_PROGRAMS_PER_WAVE, programs_per_item))
    return num_programs


def prefill_attention(
    query: Tensor,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    output: Tensor,
    prefix: PrefixPartials,
    kv_scales: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Write `prefix`, and the tokens of `output` that belong to rows of several tokens."""
    _, num_heads, head_dim = query.shape
    _, _, num_kv_heads, block_size, _ = cache.shape
    block_d = padded_head_dim(head_dim)
    config = tiles.for_prefill(block_d * query.element_size(), query.element_size())
    programs_per_item = num_heads * (PREFILL_TILE // config.block_m)
    num_programs = num_prefill_programs(batch, programs_per_item)
    _prefill_attention[(programs_per_item, num_programs)](
        q_ptr=query,
        sinks_ptr=sinks,
        cache_ptr=cache,
        kv_scales_ptr=kv_scales,
        block_table_ptr=batch.block_table,
        work_ptr=batch.prefill_work,
        out_ptr=output,
        prefix_work_ptr=batch.prefix_work,
        prefix_rows_ptr=batch.prefix_rows,
        prefix_out_ptr=prefix.output,
        prefix_lse_ptr=prefix.lse,
        qk_scale=scoring.scale * LOG2_E,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        block_table_stride=batch.block_table.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        WINDOW=scoring.window,
        SOFTCAP=scoring.cap * LOG2_E,
        HAS_PREFILL=not batch.is_decode_step,
        QUERY_LEN=batch.width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )


@triton.jit
def _prefill_attention(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] after RoPE
    sinks_ptr: tl.tensor,  # [NUM_HEADS] attention sinks; or None
    cache_ptr: tl.tensor,  # [num_blocks, 2, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    kv_scales_ptr: tl.tensor,  # [2] what cached keys and values are divided by; or None
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    work_ptr: tl.tensor,  # [1 + max_items, 4] the item count, then each `PrefillItem`
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    # Shared prefixes
    prefix_work_ptr: tl.tensor,  # the item count, then each `PrefixItem`
    prefix_rows_ptr: tl.tensor,  # [num_rows, 4] each `PrefixRow`
    prefix_out_ptr: tl.tensor,  # see `PrefixPartials`; None if this layer shares no prefix
    prefix_lse_ptr: tl.tensor,
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_table_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # sliding window, or 0
    SOFTCAP: tl.constexpr,  # times log2(e), or 0
    HAS_PREFILL: tl.constexpr,  # False in a decode step, which has only shared prefixes
    QUERY_LEN: tl.constexpr,  # tokens in each decode row
    BLOCK_M: tl.constexpr,  # queries in a tile: PREFILL_TILE, or a part of it if heads are large
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for one head of BLOCK_M of a work item's queries.

    Grid: (heads * PREFILL_TILE / BLOCK_M, work items). Programs loop if there are more items.
    """
    if kv_scales_ptr is not None:
        k_scale, v_scale = load_kv_scales(kv_scales_ptr)
        qk_scale *= k_scale
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    if prefix_out_ptr is not None:
        attend_prefix_items(
            q_ptr,
            cache_ptr,
            block_table_ptr,
            prefix_work_ptr,
            prefix_rows_ptr,
            prefix_out_ptr,
            prefix_lse_ptr,
            qk_scale,
            q_token_stride,
            q_head_stride,
            block_table_stride,
            NUM_HEADS,
            NUM_KV_HEADS,
            BLOCK_SIZE,
            HEAD_DIM,
            SOFTCAP,
            QUERY_LEN,
            BLOCK_M,
            BLOCK_N,
            BLOCK_D,
        )
    head = tl.program_id(0) % NUM_HEADS
    start_m = tl.program_id(0) // NUM_HEADS * BLOCK_M  # within the work item
    kv_head = head // (NUM_HEADS // NUM_KV_HEADS)
    head_cache_ptr = cache_ptr + kv_head * BLOCK_SIZE * HEAD_DIM
    offs_m = tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, BLOCK_D)
    num_items = tl.load(work_ptr) if HAS_PREFILL else 0
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        item_ptr = work_ptr + (1 + item) * PREFILL_STRIDE
        token = (tl.load(item_ptr + PREFILL_FIRST_TOKEN) + start_m + offs_m).to(tl.int64)
        blocks_ptr = block_table_ptr + tl.load(item_ptr + PREFILL_SLOT) * block_table_stride
        num_queries = tl.minimum(tl.load(item_ptr + PREFILL_NUM_TOKENS) - start_m, BLOCK_M)
        first_position = tl.load(item_ptr + PREFILL_FIRST_POSITION) + start_m
        if num_queries > 0:
            q_mask = (offs_m < num_queries)[:, None] & (offs_d < HEAD_DIM)[None, :]
            q_ptrs = q_ptr + token[:, None] * q_token_stride + head * q_head_stride
            q = tl.load(q_ptrs + offs_d[None, :], q_mask, 0.0)
            q_positions = first_position + offs_m
            acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
            if WINDOW:
                # Blocks before the window may have been freed, so they must not be read.
                masked_start = tl.maximum(first_position + 1 - WINDOW, 0)
            else:
                masked_start = first_position // BLOCK_N * BLOCK_N
                acc, row_max, row_sum = attend_kv_range(
                    q,
                    q_positions,
                    acc,
                    row_max,
                    row_sum,
                    head_cache_ptr,
                    blocks_ptr,
                    0,
                    masked_start,
                    qk_scale,
                    NUM_KV_HEADS,
                    BLOCK_SIZE,
                    HEAD_DIM,
                    WINDOW,
                    SOFTCAP,
                    BLOCK_N,
                    MASKED=False,
                )
            kv_end = first_position + num_queries
            acc, row_max, row_sum = attend_kv_range(
                q,
                q_positions,
                acc,
                row_max,
                row_sum,
                head_cache_ptr,
                blocks_ptr,
                masked_start,
                kv_end,
                qk_scale,
                NUM_KV_HEADS,
                BLOCK_SIZE,
                HEAD_DIM,
                WINDOW,
                SOFTCAP,
                BLOCK_N,
                MASKED=True,
            )
            if sinks_ptr is not None:
                sinks = load_sinks(sinks_ptr, head + 0 * offs_m, offs_m < num_queries)
                acc, row_max, row_sum = add_sinks(sinks, acc, row_max, row_sum)
            if kv_scales_ptr is not None:
                acc *= v_scale
            row_sum = tl.where(offs_m < num_queries, row_sum, 1.0)
            out_ptrs = out_ptr + (token[:, None] * NUM_HEADS + head) * HEAD_DIM + offs_d[None, :]
            tl.store(out_ptrs, acc / row_sum[:, None], q_mask)
