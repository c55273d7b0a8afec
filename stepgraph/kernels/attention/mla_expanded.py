"""MLA prefill over expanded keys and values: ordinary multi-head causal FlashAttention.

Each pass fills the scratch buffer (`mla_expansion.py`), and attends over the keys in it. If a
row's context spans several passes, each merges its result by LSE with the earlier ones' output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.mla_expansion import ExpansionPlan, expand_latents
from stepgraph.kernels.attention.online_softmax import LOG2_E, online_softmax_init, padded_head_dim
from stepgraph.kernels.batch import PREFILL_TILE, Batch
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import (
    PREFILL_FIRST_POSITION,
    PREFILL_FIRST_TOKEN,
    PREFILL_NUM_TOKENS,
    PREFILL_SLOT,
    PREFILL_STRIDE,
)

_NUM_PROGRAMS = 264
"""Enough to fill any GPU. The programs are persistent, so that an empty pass launches few."""


def expanded_attention(
    q_nope: Tensor,
    q_rope: Tensor,
    expansion: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    plan: ExpansionPlan,
    output: Tensor,
) -> None:
    """Write the tokens of `output` that belong to the plan's rows. `q_rope` is already rotated."""
    num_tokens, num_heads, nope_dim = q_nope.shape
    rope_dim = q_rope.shape[2]
    v_head_dim = output.shape[2]
    kv = output.new_empty((plan.scratch_tokens, len(expansion)))
    k_rope = output.new_empty((plan.scratch_tokens, rope_dim))
    lse = output.new_empty((num_tokens, num_heads), dtype=torch.float32)
    config = tiles.for_mla_expanded_prefill(output.itemsize)
    for pass_index in range(plan.num_passes):
        pass_start = pass_index * plan.scratch_tokens
        expand_latents(expansion, cache, batch, plan, pass_start, kv, k_rope)
        _mla_expanded_prefill[(_NUM_PROGRAMS,)](
            q_nope_ptr=q_nope,
            q_rope_ptr=q_rope,
            kv_ptr=kv,
            k_rope_ptr=k_rope,
            work_ptr=batch.prefill_work,
            context_starts_ptr=plan.context_starts,
            packed_len_ptr=plan.packed_len,
            work_counters_ptr=plan.work_counters,
            out_ptr=output,
            lse_ptr=lse,
            qk_scale=scale * LOG2_E,
            pass_index=pass_index,
            pass_start=pass_start,
            pass_end=pass_start + plan.scratch_tokens,
            q_nope_token_stride=q_nope.stride(0),
            q_nope_head_stride=q_nope.stride(1),
            q_rope_token_stride=q_rope.stride(0),
            q_rope_head_stride=q_rope.stride(1),
            NUM_HEADS=num_heads,
            NOPE_DIM=nope_dim,
            ROPE_DIM=rope_dim,
            V_HEAD_DIM=v_head_dim,
            ITEM_TOKENS=PREFILL_TILE,
            BLOCK_M=min(config.block_m, PREFILL_TILE),
            BLOCK_N=config.block_n,
            BLOCK_NOPE=padded_head_dim(nope_dim),
            BLOCK_ROPE=padded_head_dim(rope_dim),
            BLOCK_V=padded_head_dim(v_head_dim),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **pdl_options(),
        )


@triton.jit(do_not_specialize=["pass_index"])
def _mla_expanded_prefill(
    # Queries
    q_nope_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, NOPE_DIM]
    q_rope_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, ROPE_DIM] after RoPE
    # The pass's keys and values
    kv_ptr: tl.tensor,  # [scratch_tokens, NUM_HEADS, NOPE_DIM + V_HEAD_DIM]
    k_rope_ptr: tl.tensor,  # [scratch_tokens, ROPE_DIM]
    # Work list, and the `ExpansionPlan`
    work_ptr: tl.tensor,  # [1 + max_items, 4] the item count, then each `PrefillItem`
    context_starts_ptr: tl.tensor,  # [slots]
    packed_len_ptr: tl.tensor,  # [1]
    work_counters_ptr: tl.tensor,  # [num_passes]
    # Results, over the keys of this pass and the earlier ones
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, V_HEAD_DIM]
    lse_ptr: tl.tensor,  # [num_tokens, NUM_HEADS] in base 2
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    pass_index: tl.tensor,
    pass_start: tl.tensor,  # the pass covers the packed tokens [pass_start, pass_end)
    pass_end: tl.tensor,
    # Strides
    q_nope_token_stride: tl.tensor,
    q_nope_head_stride: tl.tensor,
    q_rope_token_stride: tl.tensor,
    q_rope_head_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,  # qk_nope_head_dim
    ROPE_DIM: tl.constexpr,  # qk_rope_head_dim
    V_HEAD_DIM: tl.constexpr,
    ITEM_TOKENS: tl.constexpr,  # the most queries in a work item
    BLOCK_M: tl.constexpr,  # queries in a tile: ITEM_TOKENS, or a part of it
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_NOPE: tl.constexpr,  # NOPE_DIM, padded
    BLOCK_ROPE: tl.constexpr,  # ROPE_DIM, padded
    BLOCK_V: tl.constexpr,  # V_HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for one tile after another: BLOCK_M queries of one head.

    Grid: (programs,). They take tiles from an atomic counter, in the order of the work list.
    """
    TILES_PER_ITEM: tl.constexpr = NUM_HEADS * (ITEM_TOKENS // BLOCK_M)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    offs_m = tl.arange(0, BLOCK_M)
    offs_nope = tl.arange(0, BLOCK_NOPE)[None, :]
    offs_rope = tl.arange(0, BLOCK_ROPE)[None, :]
    offs_v = tl.arange(0, BLOCK_V)[None, :]
    counter_ptr = work_counters_ptr + pass_index
    num_tiles = tl.load(work_ptr) * TILES_PER_ITEM
    tile = num_tiles
    if pass_start < tl.load(packed_len_ptr):
        tile = tl.atomic_add(counter_ptr, 1, sem="relaxed")
    while tile < num_tiles:
        item_ptr = work_ptr + (1 + tile // TILES_PER_ITEM) * PREFILL_STRIDE
        head = tile % NUM_HEADS
        start_m = tile % TILES_PER_ITEM // NUM_HEADS * BLOCK_M  # within the work item
        token = (tl.load(item_ptr + PREFILL_FIRST_TOKEN) + start_m + offs_m).to(tl.int64)
        num_queries = tl.minimum(tl.load(item_ptr + PREFILL_NUM_TOKENS) - start_m, BLOCK_M)
        context_start = tl.load(context_starts_ptr + tl.load(item_ptr + PREFILL_SLOT))
        # These count from the start of the scratch buffer, and can lie outside it.
        first_key = context_start - pass_start
        first_query = first_key + tl.load(item_ptr + PREFILL_FIRST_POSITION) + start_m
        kv_start = tl.maximum(first_key, 0)
        kv_end = tl.minimum(first_query + num_queries, pass_end - pass_start)
        if (context_start >= 0) & (num_queries > 0) & (kv_start < kv_end):
            mask_m = offs_m < num_queries
            q_ptrs = q_nope_ptr + token[:, None] * q_nope_token_stride + head * q_nope_head_stride
            q_nope = tl.load(q_ptrs + offs_nope, mask_m[:, None] & (offs_nope < NOPE_DIM), 0.0)
            q_ptrs = q_rope_ptr + token[:, None] * q_rope_token_stride + head * q_rope_head_stride
            q_rope = tl.load(q_ptrs + offs_rope, mask_m[:, None] & (offs_rope < ROPE_DIM), 0.0)

            acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_V)
            masked_start = tl.minimum(tl.maximum(first_query, 0) // BLOCK_N * BLOCK_N, kv_end)
            for masked in tl.static_range(2):
                acc, row_max, row_sum = _attend_expanded_range(
                    q_nope,
                    q_rope,
                    first_query + offs_m,
                    acc,
                    row_max,
                    row_sum,
                    kv_ptr + head * (NOPE_DIM + V_HEAD_DIM),
                    k_rope_ptr,
                    masked_start if masked else kv_start,
                    kv_end if masked else masked_start,
                    qk_scale,
                    NUM_HEADS,
                    NOPE_DIM,
                    ROPE_DIM,
                    V_HEAD_DIM,
                    BLOCK_N,
                    MASKED=masked,
                )

            out_index = token * NUM_HEADS + head
            out_ptrs = out_ptr + out_index[:, None] * V_HEAD_DIM + offs_v
            out_mask = mask_m[:, None] & (offs_v < V_HEAD_DIM)
            if first_key < 0:
                # Merge with the earlier passes. Starting the loops from their output would be
                # shorter, but makes ptxas serialize Hopper's tensor-core instructions.
                earlier_out = tl.load(out_ptrs, out_mask, 0.0).to(tl.float32)
                earlier_lse = tl.load(lse_ptr + out_index, mask_m, 0.0)
                new_max = tl.maximum(row_max, earlier_lse)
                rescale = tl.exp2(row_max - new_max)
                earlier_sum = tl.exp2(earlier_lse - new_max)
                acc = acc * rescale[:, None] + earlier_out * earlier_sum[:, None]
                row_sum = row_sum * rescale + earlier_sum
                row_max = new_max
                tl.debug_barrier()  # other threads overwrite what was just loaded
            tl.store(out_ptrs, acc / row_sum[:, None], out_mask)
            tl.store(lse_ptr + out_index, row_max + tl.log2(row_sum), mask_m)
        tile = tl.atomic_add(counter_ptr, 1, sem="relaxed")


@triton.jit
def _attend_expanded_range(
    q_nope: tl.tensor,  # [BLOCK_M, BLOCK_NOPE]
    q_rope: tl.tensor,  # [BLOCK_M, BLOCK_ROPE]
    last_keys: tl.tensor,  # [BLOCK_M] the last key of the scratch buffer that each query may see
    acc: tl.tensor,  # [BLOCK_M, BLOCK_V]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
    head_kv_ptr: tl.tensor,  # the head's first key in the scratch buffer
    k_rope_ptr: tl.tensor,
    kv_start: tl.tensor,  # a multiple of BLOCK_N
    kv_end: tl.tensor,
    qk_scale: tl.tensor,  # positive
    # Constants
    NUM_HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,  # False if every query sees the whole range
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Continue the online softmax over the keys [kv_start, kv_end) of the scratch buffer."""
    KV_STRIDE: tl.constexpr = NUM_HEADS * (NOPE_DIM + V_HEAD_DIM)
    offs_n = tl.arange(0, BLOCK_N)
    offs_nope = tl.arange(0, q_nope.shape[1])[None, :]
    offs_rope = tl.arange(0, q_rope.shape[1])[None, :]
    offs_v = tl.arange(0, acc.shape[1])[None, :]
    for start_n in range(kv_start, kv_end, BLOCK_N):
        kv_ptrs = head_kv_ptr + start_n * KV_STRIDE + offs_n[:, None] * KV_STRIDE
        k_rope_ptrs = k_rope_ptr + start_n * ROPE_DIM + offs_n[:, None] * ROPE_DIM
        k_nope = tl.load(kv_ptrs + offs_nope, offs_nope < NOPE_DIM, 0.0)
        k_rope = tl.load(k_rope_ptrs + offs_rope, offs_rope < ROPE_DIM, 0.0)
        v = tl.load(kv_ptrs + NOPE_DIM + offs_v, offs_v < V_HEAD_DIM, 0.0)
        scores = tl.dot(q_nope, tl.trans(k_nope), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        if MASKED:
            visible = last_keys[:, None] >= (start_n + offs_n)[None, :]
            scores = tl.where(visible, scores, float("-inf"))
        # The scores stay unscaled, so that scaling and subtracting the maximum are one FMA.
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        probs = tl.exp2(scores * qk_scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_max, row_sum
