"""Batch-invariant GEMM and attention: a token's result has the same bits in any step.

Floating-point sums depend on their order, so nothing here lets the batch choose that order. Linear
layers always use the tensor-core GEMM, without split-K, and never a GEMV or cuBLAS. One attention
kernel serves both prefill and decode. It uses no KV splits, and its tiles of keys always start at
multiples of BLOCK_N. Otherwise it is FlashAttention's online softmax over the paged cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention import tiles as attention_tiles
from stepgraph.kernels.attention.gate import apply_gate
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    add_sinks,
    apply_softcap,
    cast_query_for_cache,
    load_kv_scales,
    load_sinks,
    online_softmax_init,
    online_softmax_update,
    padded_head_dim,
)
from stepgraph.kernels.attention.paged import rotate_and_store
from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.linear.gemm import gemm
from stepgraph.kernels.linear.norm_activation import add_and_normalize, apply_norm
from stepgraph.kernels.linear.projection import permute_for_act_order
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.quantize import quantize
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    if norm is not None:
        x = apply_norm(x, norm)
    tiling = tiles.for_batch_invariant_gemm(x, projection)
    return gemm(permute_for_act_order(x, projection), projection, tiling)[0]


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    y = project(x, None, into)
    residual, normed = add_and_normalize(y[None], norm, residual=residual)
    if onward is None:
        return residual, normed
    return residual, project(normed, None, onward)


def store_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: RopeParams,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    kv_scales: Tensor | None = None,
    output_quant: ActivationQuant | None = None,
    gate: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    query = rotate_and_store(query, key, value, rotation, cache, batch, kv_scales)
    return _attend(query, cache, batch, scoring, kv_scales, output_quant, gate, sinks)


def attend_shared_kv(
    query: Tensor,
    rotation: RopeParams,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    kv_scales: Tensor | None,
    output_quant: ActivationQuant | None,
    gate: Tensor | None,
) -> Tensor:
    query = rotate_and_store(query, None, None, rotation, cache, batch)
    return _attend(query, cache, batch, scoring, kv_scales, output_quant, gate, None)


def _attend(
    query: Tensor,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    kv_scales: Tensor | None,
    output_quant: ActivationQuant | None,
    gate: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    num_tokens, num_heads, head_dim = query.shape
    _, _, num_kv_heads, block_size, _ = cache.shape
    block_d = padded_head_dim(head_dim)
    tiling = attention_tiles.for_unsplit_attention(num_heads, block_d * query.element_size())
    output = query.new_empty(query.shape)
    _batch_invariant_attention[(num_tokens * num_kv_heads,)](
        q_ptr=query,
        sinks_ptr=sinks,
        cache_ptr=cache,
        kv_scales_ptr=kv_scales,
        block_table_ptr=batch.block_table,
        token_slots_ptr=batch.owners,
        positions_ptr=batch.positions,
        out_ptr=output,
        num_tokens=num_tokens,
        scale=scoring.scale * LOG2_E,
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        block_table_stride=batch.block_table.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        BLOCK_D=block_d,
        WINDOW=scoring.window,
        SOFTCAP=scoring.cap * LOG2_E,
        BLOCK_M=max(16, next_power_of_2(num_heads // num_kv_heads)),
        BLOCK_N=tiling.block_n,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **pdl_options(),
    )
    if gate is not None:
        apply_gate(output, gate)
    return output if output_quant is None else quantize(output.flatten(1), output_quant)


@triton.jit(do_not_specialize=["num_tokens"])
def _batch_invariant_attention(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    sinks_ptr: tl.tensor,  # [NUM_HEADS] attention sinks; or None
    cache_ptr: tl.tensor,  # [num_blocks, 2 (K and V), NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    kv_scales_ptr: tl.tensor,  # [2] what cached keys and values are divided by; or None
    block_table_ptr: tl.tensor,  # [request slots, max blocks]
    token_slots_ptr: tl.tensor,  # [num_tokens] each token's request slot, or -1 for padding
    positions_ptr: tl.tensor,  # [num_tokens] each token's position in its sequence
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    # Scalars
    num_tokens: tl.tensor,
    scale: tl.tensor,  # the softmax scale times log2(e)
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_table_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # HEAD_DIM, rounded up to a power of two
    WINDOW: tl.constexpr,  # the sliding window, or 0 for none
    SOFTCAP: tl.constexpr,  # the soft cap on scores times log2(e), or 0 for none
    BLOCK_M: tl.constexpr,  # queries in a tile: (token, query head) pairs
    BLOCK_N: tl.constexpr,  # keys in a tile
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends a tile of one request's tokens to one KV head's whole context.

    Grid: (tokens * NUM_KV_HEADS,). A tile starts at a request's first token in the step, and at
    each position that is a multiple of TOKENS_PER_TILE. The other tokens' programs end at once.
    """
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS  # query heads for each KV head
    TOKENS_PER_TILE: tl.constexpr = BLOCK_M // GROUP_SIZE
    V_OFFSET: tl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM  # from a key to its value
    first_token = tl.program_id(0) // NUM_KV_HEADS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    slot = tl.load(token_slots_ptr + first_token)
    first_position = tl.load(positions_ptr + first_token)
    previous_slot_ptr = token_slots_ptr + first_token - 1
    previous_slot = tl.load(previous_slot_ptr, mask=first_token > 0, other=-1)
    if (slot >= 0) & ((previous_slot != slot) | (first_position % TOKENS_PER_TILE == 0)):
        offs_m = tl.arange(0, BLOCK_M)
        offs_d = tl.arange(0, BLOCK_D)[None, :]
        tokens = first_token + offs_m // GROUP_SIZE
        q_positions = first_position + offs_m // GROUP_SIZE
        # The tile ends with the request's tokens, or where the next tile starts.
        slot_ptrs = token_slots_ptr + tokens
        in_tile = tokens < num_tokens
        in_tile &= q_positions // TOKENS_PER_TILE == first_position // TOKENS_PER_TILE
        mask_m = tl.load(slot_ptrs, mask=in_tile, other=-1) == slot
        kv_end = tl.max(tl.where(mask_m, q_positions, 0)) + 1
        kv_start = 0
        if WINDOW:
            kv_start = tl.maximum(first_position + 1 - WINDOW, 0)  # earlier blocks may be freed
        table_row_ptr = block_table_ptr + slot * block_table_stride
        head_cache_ptr = cache_ptr + kv_head * BLOCK_SIZE * HEAD_DIM
        tokens = tokens.to(tl.int64)[:, None]
        heads = (kv_head * GROUP_SIZE + offs_m % GROUP_SIZE)[:, None]
        if kv_scales_ptr is not None:
            k_scale, v_scale = load_kv_scales(kv_scales_ptr)
            scale *= k_scale
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        q_mask = mask_m[:, None] & (offs_d < HEAD_DIM)
        q_ptrs = q_ptr + tokens * q_token_stride + heads * q_head_stride + offs_d
        q = cast_query_for_cache(tl.load(q_ptrs, mask=q_mask, other=0.0), cache_ptr)
        acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
        # A tile of keys that is fully masked for a query leaves that query's state unchanged. So it
        # does not matter which other queries share its tile.
        for n_start in range(kv_start // BLOCK_N * BLOCK_N, kv_end, BLOCK_N):
            offs_n = n_start + tl.arange(0, BLOCK_N)
            mask_n = (offs_n >= kv_start) & (offs_n < kv_end)
            blocks = tl.load(table_row_ptr + offs_n // BLOCK_SIZE, mask=mask_n, other=0)
            offs_cache = blocks.to(tl.int64) * (2 * V_OFFSET) + offs_n % BLOCK_SIZE * HEAD_DIM
            k_ptrs = head_cache_ptr + offs_cache[:, None] + offs_d
            kv_mask = mask_n[:, None] & (offs_d < HEAD_DIM)
            k = tl.load(k_ptrs, mask=kv_mask, other=0.0).to(q.dtype)
            v = tl.load(k_ptrs + V_OFFSET, mask=kv_mask, other=0.0).to(q.dtype)

            scores = apply_softcap(tl.dot(q, tl.trans(k), input_precision="ieee") * scale, SOFTCAP)
            distance = q_positions[:, None] - offs_n[None, :]
            visible = distance >= 0
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
            acc, row_max, row_sum = online_softmax_update(scores, v, acc, row_max, row_sum)

        if sinks_ptr is not None:
            sinks = load_sinks(sinks_ptr, kv_head * GROUP_SIZE + offs_m % GROUP_SIZE, mask_m)
            acc, row_max, row_sum = add_sinks(sinks, acc, row_max, row_sum)
        if kv_scales_ptr is not None:
            acc *= v_scale
        row_sum = tl.where(mask_m, row_sum, 1.0)
        out_ptrs = out_ptr + (tokens * NUM_HEADS + heads) * HEAD_DIM + offs_d
        tl.store(out_ptrs, acc / row_sum[:, None], mask=q_mask)
    if tl.program_id(0) == 0:  # PDL needs some program to wait, even if the step is all padding
        pdl_wait(USE_PDL)
