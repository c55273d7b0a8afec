"""Cross-attention: an online softmax over an encoder's keys and values, in the paged cache.

A row of the step is one sequence. In `row_max` and `row_sum`, as in FlashAttention, it is a query.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    attend_kv_range,
    online_softmax_init,
    padded_head_dim,
)
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import ROW_FIRST_TOKEN, ROW_QUERY_LEN, ROW_SLOT, ROW_STRIDE


def attend_to_source(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, length: int, scale: float
) -> Tensor:
    return _launch(query, cache, rows, block_table, None, length, scale)


def attend_to_source_varlen(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    return _launch(query, cache, rows, block_table, lengths, 0, scale)


def _launch(
    query: Tensor,
    cache: Tensor,
    rows: Tensor,
    block_table: Tensor,
    lengths: Tensor | None,
    length: int,
    scale: float,
) -> Tensor:
    _, num_heads, head_dim = query.shape
    block_d = padded_head_dim(head_dim)
    output = query.new_empty(query.shape)
    config = tiles.for_unsplit_attention(num_heads, block_d * query.element_size())
    _cross_attention[(num_heads, len(rows))](
        q_ptr=query,
        cache_ptr=cache,
        rows_ptr=rows,
        block_table_ptr=block_table,
        encoder_lens_ptr=lengths,
        out_ptr=output,
        qk_scale=scale * LOG2_E,
        encoder_len=length,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        block_table_stride=block_table.stride(0),
        NUM_HEADS=num_heads,
        BLOCK_SIZE=cache.shape[3],
        HEAD_DIM=head_dim,
        BLOCK_M=16,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )
    return output


@triton.jit
def _cross_attention(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    cache_ptr: tl.tensor,  # [num_blocks, 2, NUM_HEADS, BLOCK_SIZE, HEAD_DIM]
    rows_ptr: tl.tensor,  # [num_rows, 4] slot, first_token, query_len, seq_len; padding is zeros
    block_table_ptr: tl.tensor,  # [slots, max_blocks] of the cross-attention cache
    encoder_lens_ptr: tl.tensor,  # [slots] or None
    out_ptr: tl.tensor,  # like q_ptr
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    encoder_len: tl.tensor,  # keys of every sequence, without `encoder_lens_ptr`
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_table_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for one head of one row, a tile of queries at a time.

    Grid: (heads, rows).
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    head = tl.program_id(0)
    row_ptr = rows_ptr + tl.program_id(1) * ROW_STRIDE
    slot = tl.load(row_ptr + ROW_SLOT)
    blocks_ptr = block_table_ptr + slot * block_table_stride
    if encoder_lens_ptr is not None:
        encoder_len = tl.load(encoder_lens_ptr + slot)
    head_cache_ptr = cache_ptr + head * BLOCK_SIZE * HEAD_DIM
    start_m = tl.load(row_ptr + ROW_FIRST_TOKEN)
    row_end = start_m + tl.load(row_ptr + ROW_QUERY_LEN)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    while start_m < row_end:
        offs_m = (start_m + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        q_mask = (offs_m < row_end) & (offs_d < HEAD_DIM)
        q = tl.load(q_ptr + offs_m * q_token_stride + head * q_head_stride + offs_d, q_mask, 0.0)
        acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
        q_positions = tl.full((BLOCK_M,), 2**30, tl.int32)  # beyond every key: no causal mask
        acc, row_max, row_sum = attend_kv_range(
            q,
            q_positions,
            acc,
            row_max,
            row_sum,
            head_cache_ptr,
            blocks_ptr,
            kv_start=0,
            kv_end=encoder_len,
            qk_scale=qk_scale,
            NUM_KV_HEADS=NUM_HEADS,
            BLOCK_SIZE=BLOCK_SIZE,
            HEAD_DIM=HEAD_DIM,
            WINDOW=0,
            SOFTCAP=0.0,
            BLOCK_N=BLOCK_N,
            MASKED=True,  # for the keys past kv_end
        )
        out_ptrs = out_ptr + (offs_m * NUM_HEADS + head) * HEAD_DIM + offs_d
        tl.store(out_ptrs, acc / row_sum[:, None], q_mask)
        start_m += BLOCK_M
