"""An encoder's self-attention, which has no causal mask.

It runs an online softmax over tiles of keys, as FlashAttention does. It reads the step's own keys
and values, with the rows packed end to end.

A row of the step is one sequence. In `row_max` and `row_sum`, as in FlashAttention, it is a query.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.non_causal_reference import NO_MASK, EncoderMask
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    online_softmax_init,
    online_softmax_update,
    padded_head_dim,
)
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_LOG2_E = tl.constexpr(LOG2_E)
_SCAN_TOKENS = tl.constexpr(512)
"""Tokens that the search for a row's end reads at once."""


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    """Encoder self-attention."""
    return attend_within_masked(query, key, value, positions, owners, scale, NO_MASK)


def attend_within_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    owners: Tensor,
    scale: float,
    mask: EncoderMask,
) -> Tensor:
    bias = mask.relative_bias
    num_tokens, num_heads, head_dim = query.shape
    block_d = padded_head_dim(head_dim)
    output = query.new_empty(query.shape)
    config = tiles.for_prefill(block_d * query.element_size(), query.element_size())
    _encoder_attention[(cdiv(num_tokens, config.block_m), num_heads)](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        positions_ptr=positions,
        token_slots_ptr=owners,
        bias_ptr=None if bias is None else bias.contiguous(),
        is_attended_ptr=mask.is_attended,
        out_ptr=output,
        qk_scale=scale * LOG2_E,
        num_tokens=num_tokens,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        k_token_stride=key.stride(0),
        k_head_stride=key.stride(1),
        v_token_stride=value.stride(0),
        v_head_stride=value.stride(1),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        WINDOW=mask.window,
        BIAS_DISTANCE=0 if bias is None else bias.shape[1] // 2,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )
    return output


@triton.jit(do_not_specialize=["num_tokens"])
def _encoder_attention(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    k_ptr: tl.tensor,  # like q_ptr
    v_ptr: tl.tensor,  # like q_ptr
    positions_ptr: tl.tensor,  # [num_tokens] each row starts at 0
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 for padding
    bias_ptr: tl.tensor,  # [NUM_HEADS, 2 * BIAS_DISTANCE + 1] or None; see `EncoderMask`
    is_attended_ptr: tl.tensor,  # [num_tokens] or None
    out_ptr: tl.tensor,  # like q_ptr
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    num_tokens: tl.tensor,
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # keys on either side of a query, or 0 for all
    BIAS_DISTANCE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for one head of BLOCK_M consecutive tokens.

    Grid: (token tiles, heads). A tile may hold tokens of several rows, which it takes one after
    another. No dot product mixes two rows, so NaN in one cannot reach its neighbours.
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    next_token = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    offs_m = (next_token + tl.arange(0, BLOCK_M)).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    tile_end = tl.minimum(next_token + BLOCK_M, num_tokens)
    while next_token < tile_end:
        slot = tl.load(token_slots_ptr + next_token)
        row_start = next_token - tl.load(positions_ptr + next_token)
        row_end = _find_row_end(token_slots_ptr, slot, next_token, num_tokens)
        if slot >= 0:
            q_mask = ((offs_m >= next_token) & (offs_m < row_end))[:, None] & (offs_d < HEAD_DIM)
            q_ptrs = q_ptr + offs_m[:, None] * q_token_stride + head * q_head_stride + offs_d
            q = tl.load(q_ptrs, q_mask, 0.0)
            acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
            kv_start = row_start
            kv_end = row_end
            if WINDOW:
                kv_start = tl.maximum(row_start, next_token - WINDOW)
                kv_end = tl.minimum(row_end, tile_end + WINDOW)
            for start_n in range(kv_start, kv_end, BLOCK_N):
                offs_n = start_n + tl.arange(0, BLOCK_N)
                kv_mask = (offs_n < row_end)[:, None] & (offs_d < HEAD_DIM)
                kv_token = offs_n.to(tl.int64)[:, None]
                k_ptrs = k_ptr + kv_token * k_token_stride + head * k_head_stride + offs_d
                k = tl.load(k_ptrs, kv_mask, 0.0)
                v_ptrs = v_ptr + kv_token * v_token_stride + head * v_head_stride + offs_d
                v = tl.load(v_ptrs, kv_mask, 0.0)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee") * qk_scale
                offsets = offs_n[None, :] - offs_m.to(tl.int32)[:, None]
                if bias_ptr is not None:
                    clamped = tl.minimum(tl.maximum(offsets, -BIAS_DISTANCE), BIAS_DISTANCE)
                    center_ptr = bias_ptr + head * (2 * BIAS_DISTANCE + 1) + BIAS_DISTANCE
                    scores += tl.load(center_ptr + clamped).to(tl.float32) * _LOG2_E
                if WINDOW:
                    scores = tl.where(tl.abs(offsets) <= WINDOW, scores, float("-inf"))
                is_key = offs_n < row_end
                if is_attended_ptr is not None:
                    is_key = tl.load(is_attended_ptr + offs_n, is_key, 0) != 0
                scores = tl.where(is_key[None, :], scores, float("-inf"))
                acc, row_max, row_sum = online_softmax_update(scores, v, acc, row_max, row_sum)
            if WINDOW or is_attended_ptr is not None:  # a query may have seen no key
                row_sum = tl.where(row_sum == 0, 1.0, row_sum)
            out_ptrs = out_ptr + (offs_m[:, None] * NUM_HEADS + head) * HEAD_DIM + offs_d
            tl.store(out_ptrs, acc / row_sum[:, None], q_mask)
        next_token = row_end


@triton.jit
def _find_row_end(
    token_slots_ptr: tl.tensor, slot: tl.tensor, start: tl.tensor, num_tokens: tl.tensor
) -> tl.tensor:
    """The first token after `start` that does not belong to `slot`."""
    end = start
    num_found = start * 0 + _SCAN_TOKENS  # a tensor, because the loop assigns to it
    while num_found == _SCAN_TOKENS:
        token = end + tl.arange(0, _SCAN_TOKENS)
        token_slots = tl.load(token_slots_ptr + token, token < num_tokens, -2)
        num_found = tl.sum((token_slots == slot).to(tl.int32))
        end += num_found
    return end
