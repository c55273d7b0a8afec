"""Causal attention over the paged KV cache: which kernels a step runs, and the cache write.

- A decode step runs `decode.py` or `verify.py`, which also does QK-norm, RoPE and the cache write.
  `merge.py` follows if there are drafts, few rows, or many queries for a KV head.
- In a mixed step, the kernel in this file does QK-norm, RoPE and the cache write for every token.
  Then `prefill.py` attends for the rows of several tokens and over the shared prefixes, and
  `decode.py` for the one-token rows. A decode step that shares prefixes runs the same way.

In a decode step the split-KV kernels store every token's output, so they also gate and quantize it.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.decode import decode_attention
from stepgraph.kernels.attention.gate import apply_gate
from stepgraph.kernels.attention.hopper import prefill as hopper
from stepgraph.kernels.attention.online_softmax import (
    divide_by_scale,
    load_block_id,
    load_kv_scales,
    padded_head_dim,
    to_cache_dtype,
)
from stepgraph.kernels.attention.output import can_quantize_in_store
from stepgraph.kernels.attention.paged_reference import NO_ROPE, RopeParams
from stepgraph.kernels.attention.prefill import prefill_attention
from stepgraph.kernels.attention.rope import (
    load_rope_factors,
    load_rope_pairs,
    norm_and_rope,
    rope_arguments,
)
from stepgraph.kernels.attention.shared_prefix import NO_PREFIX_PARTIALS, allocate_prefix_partials
from stepgraph.kernels.attention.verify import verify_attention
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.linear.quantize import quantize
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams) -> Tensor:
    """Attend, with the step's keys and values already in the cache."""
    return attend_with_sinks(query, cache, batch, scoring, None)


def attend_with_sinks(
    query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams, sinks: Tensor | None
) -> Tensor:
    output = query.new_empty(query.shape)
    _attend(query, cache, batch, scoring, output, None, None, None, sinks)
    return output


def _attend(
    query: Tensor,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    output: Tensor,
    kv_scales: Tensor | None,
    output_quant: ActivationQuant | None,
    gate: Tensor | None,
    sinks: Tensor | None,
) -> None:
    _, num_heads, head_dim = query.shape
    prefix = NO_PREFIX_PARTIALS
    if _shares_prefixes(batch, scoring):
        prefix = allocate_prefix_partials(batch, num_heads, padded_head_dim(head_dim), query.dtype)
    if not batch.is_decode_step or prefix.output is not None:
        is_hopper = hopper.supports(query, cache, scoring)
        attend_tiles = hopper.prefill_attention if is_hopper else prefill_attention
        # A quantized output means a decode step, in which this writes only `prefix`. The query
        # then fills the argument, so that the kernel is not compiled for another dtype.
        tiles_output = output if output_quant is None else query
        attend_tiles(query, cache, batch, scoring, tiles_output, prefix, kv_scales, sinks)
    fused_gate = gate if batch.is_decode_step else None
    _split_kv_attention(batch)(
        query,
        None,
        None,
        NO_ROPE,
        cache,
        batch,
        scoring,
        output,
        prefix,
        kv_scales,
        output_quant,
        fused_gate,
        sinks,
    )
    if gate is not None and fused_gate is None:
        apply_gate(output, gate)


def write_cache(key: Tensor, value: Tensor, cache: Tensor, batch: Batch) -> None:
    # Without RoPE the kernel never reads the query, so `key` fills that argument.
    rotate_and_store(key, key, value, NO_ROPE, cache, batch)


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
    return store_and_attend(
        query, None, None, rotation, cache, batch, scoring, kv_scales, output_quant, gate
    )


def store_and_attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    rotation: RopeParams,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    kv_scales: Tensor | None = None,
    output_quant: ActivationQuant | None = None,
    gate: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """QK-norm, RoPE, the cache write and attention. It serves every fused form of the operation."""
    if output_quant is not None:
        num_tokens, num_heads, head_dim = query.shape
        if not (batch.is_decode_step and can_quantize_in_store(output_quant, head_dim)):
            output = store_and_attend(
                query, key, value, rotation, cache, batch, scoring, kv_scales, None, gate, sinks
            )
            return quantize(output.flatten(1), output_quant)
        output = output_quant.empty(query, num_tokens, num_heads * head_dim)
    else:
        output = query.new_empty(query.shape)

    if batch.is_decode_step and not _shares_prefixes(batch, scoring):
        # No row reads what another writes, so one kernel can do it all.
        _split_kv_attention(batch)(
            query,
            key,
            value,
            rotation,
            cache,
            batch,
            scoring,
            output,
            NO_PREFIX_PARTIALS,
            kv_scales,
            output_quant,
            gate,
            sinks,
        )
    else:
        query = rotate_and_store(query, key, value, rotation, cache, batch, kv_scales)
        _attend(query, cache, batch, scoring, output, kv_scales, output_quant, gate, sinks)
    return output


def _shares_prefixes(batch: Batch, scoring: ScoreParams) -> bool:
    """With a sliding window, each row sees a different part of the prefix."""
    return batch.shares_prefixes and not scoring.window


def _split_kv_attention(batch: Batch) -> Callable[..., None]:
    return decode_attention if batch.width == 1 else verify_attention


def rotate_and_store(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    rotation: RopeParams,
    cache: Tensor,
    batch: Batch,
    kv_scales: Tensor | None = None,
) -> Tensor:
    """Apply QK-norm and RoPE, store any keys and values, and return the rotated query."""
    if key is None and rotation.table is None:
        return query
    num_tokens, num_heads, head_dim = query.shape
    num_kv_heads = cache.shape[2]
    k_strides = (query if key is None else key).stride()
    v_strides = (query if value is None else value).stride()
    rotated = query if rotation.table is None else query.new_empty(query.shape)
    _rotate_and_store[(num_tokens,)](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        positions_ptr=batch.positions,
        token_slots_ptr=batch.owners,
        block_table_ptr=batch.block_table,
        q_out_ptr=rotated,
        cache_ptr=cache,
        kv_scales_ptr=kv_scales,
        block_table_stride=batch.block_table.stride(0),
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        k_token_stride=k_strides[0],
        k_head_stride=k_strides[1],
        v_token_stride=v_strides[0],
        v_head_stride=v_strides[1],
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=cache.shape[3],
        HEAD_DIM=head_dim,
        PADDED_HEADS=next_power_of_2(num_heads),
        PADDED_KV_HEADS=next_power_of_2(num_kv_heads),
        BLOCK_D=next_power_of_2(head_dim),
        **rope_arguments(rotation, head_dim),
        **pdl_options(),
    )
    return rotated


@triton.jit
def _rotate_and_store(
    # New tokens
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    k_ptr: tl.tensor,  # [num_tokens, NUM_KV_HEADS, HEAD_DIM]; None if already in the cache
    v_ptr: tl.tensor,  # like k_ptr
    # QK-norm and RoPE
    cos_sin_ptr: tl.tensor,  # [positions, ROTARY_DIM]; None without RoPE
    q_norm_weight_ptr: tl.tensor,  # [HEAD_DIM]; None without QK-norm
    k_norm_weight_ptr: tl.tensor,  # like q_norm_weight_ptr
    eps: tl.tensor,
    # Where each token goes
    positions_ptr: tl.tensor,  # [num_tokens]
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 for padding
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    # Results
    q_out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] not written without RoPE
    cache_ptr: tl.tensor,  # [num_blocks, 2, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    kv_scales_ptr: tl.tensor,  # [2] what cached keys and values are divided by; or None
    # Strides
    block_table_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,  # the leading elements of a head that RoPE rotates
    ROPE_BY_TOKEN: tl.constexpr,  # whether `cos_sin_ptr` has a row for each token, not position
    QK_NORM: tl.constexpr,  # the norm's kind
    PADDED_HEADS: tl.constexpr,  # to a power of two
    PADDED_KV_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program normalizes and rotates one token's heads, and stores its keys and values.

    Grid: (tokens,).
    """
    KV_STRIDE: tl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM
    HAS_ROPE: tl.constexpr = cos_sin_ptr is not None
    HAS_QK_NORM: tl.constexpr = q_norm_weight_ptr is not None
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + token)
    slot = tl.load(token_slots_ptr + token)
    block = load_block_id(slot, position, block_table_ptr, block_table_stride, BLOCK_SIZE)
    head = tl.arange(0, PADDED_HEADS)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    kv_head = tl.arange(0, PADDED_KV_HEADS)[:, None]
    q_offs_d = offs_d + 0 * head  # broadcast to [heads, BLOCK_D]
    k_offs_d = offs_d + 0 * kv_head
    rope_row = token if ROPE_BY_TOKEN else position
    q_factors = load_rope_factors(
        cos_sin_ptr, rope_row, q_norm_weight_ptr, q_offs_d, HEAD_DIM, ROTARY_DIM, QK_NORM
    )
    k_factors = load_rope_factors(
        cos_sin_ptr, rope_row, k_norm_weight_ptr, k_offs_d, HEAD_DIM, ROTARY_DIM, QK_NORM
    )
    if kv_scales_ptr is not None:
        k_scale, v_scale = load_kv_scales(kv_scales_ptr)
    pdl_wait(USE_PDL)

    if k_ptr is not None:
        kv_mask = (kv_head < tl.where(block >= 0, NUM_KV_HEADS, 0)) & (offs_d < HEAD_DIM)
        v = tl.load(v_ptr + token * v_token_stride + kv_head * v_head_stride + offs_d, kv_mask)
        k_ptrs = k_ptr + token * k_token_stride + kv_head * k_head_stride
        k_pairs = load_rope_pairs(k_ptrs, kv_mask, k_offs_d, HEAD_DIM, ROTARY_DIM, HAS_ROPE)
    if HAS_ROPE:
        q_mask = (head < NUM_HEADS) & (offs_d < HEAD_DIM)
        q_ptrs = q_ptr + token * q_token_stride + head * q_head_stride
        q_pairs = load_rope_pairs(q_ptrs, q_mask, q_offs_d, HEAD_DIM, ROTARY_DIM, HAS_ROPE)
        q = norm_and_rope(q_pairs, q_factors, eps, HEAD_DIM, HAS_ROPE, HAS_QK_NORM)
        tl.store(q_out_ptr + (token * NUM_HEADS + head) * HEAD_DIM + offs_d, q, q_mask)
    if k_ptr is not None:
        block_ptr = cache_ptr + block * (2 * KV_STRIDE)
        entry = kv_head * BLOCK_SIZE + position % BLOCK_SIZE
        k_cache_ptrs = block_ptr + entry * HEAD_DIM + offs_d
        k = norm_and_rope(k_pairs, k_factors, eps, HEAD_DIM, HAS_ROPE, HAS_QK_NORM)
        if kv_scales_ptr is not None:
            k = divide_by_scale(k, k_scale)
            v = divide_by_scale(v, v_scale)
        tl.store(k_cache_ptrs, to_cache_dtype(k, cache_ptr), kv_mask)
        tl.store(k_cache_ptrs + KV_STRIDE, to_cache_dtype(v, cache_ptr), kv_mask)
