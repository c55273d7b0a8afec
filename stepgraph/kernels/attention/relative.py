"""An encoder's self-attention with relative positions, as in Transformer-XL and the Conformer.

A GEMM has scored each query against every distance. The kernel reads those scores along diagonals,
and adds them to the scores for content in an online softmax.

A row of the step is one sequence. In `row_max` and `row_sum`, as in FlashAttention, it is a query.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    online_softmax_init,
    online_softmax_update,
    padded_head_dim,
)
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import ROW_FIRST_TOKEN, ROW_QUERY_LEN, ROW_STRIDE


def attend_relative(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position_scores: Tensor,
    rows: Tensor,
    max_len: int,
    scale: float,
) -> Tensor:
    _, num_heads, head_dim = query.shape
    # The conformer's heads of 160 would pad to 256, so they are taken as 128 and 32.
    block_d = max(16, padded_head_dim(head_dim) // 2)
    block_rest = padded_head_dim(max(1, head_dim - block_d))
    output = query.new_empty(query.shape)
    config = tiles.for_relative_attention((block_d + block_rest) * query.element_size())
    _relative_attention[(cdiv(max_len, config.block_m), num_heads, len(rows))](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        position_scores_ptr=position_scores,
        rows_ptr=rows,
        out_ptr=output,
        qk_scale=scale * LOG2_E,
        max_len=max_len,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        k_token_stride=key.stride(0),
        k_head_stride=key.stride(1),
        v_token_stride=value.stride(0),
        v_head_stride=value.stride(1),
        scores_head_stride=position_scores.stride(0),
        scores_token_stride=position_scores.stride(1),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        BLOCK_REST=block_rest,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )
    return output


@triton.jit
def _relative_attention(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    k_ptr: tl.tensor,  # like q_ptr
    v_ptr: tl.tensor,  # like q_ptr
    position_scores_ptr: tl.tensor,  # [NUM_HEADS, num_tokens, at least 2 * max_len - 1]
    rows_ptr: tl.tensor,  # [num_rows, 4] slot, first_token, query_len, seq_len
    out_ptr: tl.tensor,  # like q_ptr
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    max_len: tl.tensor,
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    scores_head_stride: tl.tensor,
    scores_token_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # the first part of a head
    BLOCK_REST: tl.constexpr,  # the rest of it, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for one head of BLOCK_M consecutive tokens of one row.

    Grid: (tiles of the longest possible row, heads, rows).
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1).to(tl.int64)
    row_ptr = rows_ptr + tl.program_id(2) * ROW_STRIDE
    length = tl.load(row_ptr + ROW_QUERY_LEN)
    if start_m >= length:
        return
    first_token = tl.load(row_ptr + ROW_FIRST_TOKEN).to(tl.int64)
    q_ptr += first_token * q_token_stride + head * q_head_stride
    k_ptr += first_token * k_token_stride + head * k_head_stride
    v_ptr += first_token * v_token_stride + head * v_head_stride
    position_scores_ptr += first_token * scores_token_stride + head * scores_head_stride
    out_ptr += (first_token * NUM_HEADS + head) * HEAD_DIM

    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
    is_query = offs_m < length
    q, q_rest = _load_head(q_ptr + offs_m * q_token_stride, is_query, HEAD_DIM, BLOCK_D, BLOCK_REST)
    # Each query's position score for key 0. Those for later keys follow it.
    diagonal_ptrs = position_scores_ptr + (offs_m * scores_token_stride + max_len - 1 - offs_m)
    acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
    acc_rest = tl.zeros((BLOCK_M, BLOCK_REST), tl.float32)
    for start_n in range(0, length, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        is_key = offs_n < length
        k_ptrs = k_ptr + offs_n[:, None] * k_token_stride
        k, k_rest = _load_head(k_ptrs, is_key[:, None], HEAD_DIM, BLOCK_D, BLOCK_REST)
        v_ptrs = v_ptr + offs_n[:, None] * v_token_stride
        v, v_rest = _load_head(v_ptrs, is_key[:, None], HEAD_DIM, BLOCK_D, BLOCK_REST)
        bias = tl.load(diagonal_ptrs + offs_n[None, :], is_query & is_key[None, :], 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores = tl.where(is_key[None, :], (scores + bias) * qk_scale, float("-inf"))
        # The compiler computes the softmax of these two calls only once.
        acc_rest, _, _ = online_softmax_update(scores, v_rest, acc_rest, row_max, row_sum)
        acc, row_max, row_sum = online_softmax_update(scores, v, acc, row_max, row_sum)

    out_ptrs = out_ptr + offs_m * (NUM_HEADS * HEAD_DIM)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    tl.store(out_ptrs + offs_d, acc / row_sum[:, None], is_query & (offs_d < HEAD_DIM))
    offs_rest = BLOCK_D + tl.arange(0, BLOCK_REST)[None, :]
    tl.store(out_ptrs + offs_rest, acc_rest / row_sum[:, None], is_query & (offs_rest < HEAD_DIM))


@triton.jit
def _load_head(
    ptrs: tl.tensor,  # [tokens, 1]
    mask: tl.tensor,  # like ptrs
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A head's two parts: [tokens, BLOCK_D] and [tokens, BLOCK_REST]."""
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_rest = BLOCK_D + tl.arange(0, BLOCK_REST)[None, :]
    first = tl.load(ptrs + offs_d, mask & (offs_d < HEAD_DIM), 0.0)
    return first, tl.load(ptrs + offs_rest, mask & (offs_rest < HEAD_DIM), 0.0)
