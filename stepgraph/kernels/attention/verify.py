"""Split-KV paged attention for a verify step, in which a row is a token and its drafts.

It works like `decode.py`: a program runs an online softmax over one KV split for one KV head, and
`merge.py` merges a row's splits by LSE. Here the tile's M dimension holds that KV head's query
heads for all of the row's tokens, so they share one read of the keys. A causal mask keeps each
token from seeing the drafts after it.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.decode import prefetch_kv
from stepgraph.kernels.attention.gate import gate_arguments
from stepgraph.kernels.attention.merge import merge_partials
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    add_sinks,
    attend_kv_range,
    divide_by_scale,
    load_kv_scales,
    load_sinks,
    online_softmax_init,
    padded_head_dim,
    to_cache_dtype,
)
from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.attention.rope import (
    load_rope_factors,
    load_rope_pairs,
    norm_and_rope,
    rope_arguments,
)
from stepgraph.kernels.attention.shared_prefix import (
    NO_PREFIX_PARTIALS,
    PrefixPartials,
    merge_prefix_partials,
)
from stepgraph.kernels.attention.split_kv import allocate_partials, finish_split
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.linear.quantize import quant_arguments
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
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
)


def verify_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    rotation: RopeParams,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
    output: Tensor,
    prefix: PrefixPartials = NO_PREFIX_PARTIALS,
    kv_scales: Tensor | None = None,
    output_quant: ActivationQuant | None = None,
    gate: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Attend for a verify step. Given `key` and `value`, it first stores them in the cache.

    With `output_quant`, `output` is rows of values and scales. `gate` applies before that.
    """
    _, num_heads, head_dim = query.shape
    _, _, num_kv_heads, block_size, _ = cache.shape
    query_len = batch.width
    block_d = padded_head_dim(head_dim)
    block_m = max(16, next_power_of_2(query_len * num_heads // num_kv_heads))
    partials = allocate_partials(batch, query_len * num_heads, block_d)
    config = tiles.for_verify(len(batch.rows), num_heads, block_m, block_d * query.element_size())
    q_strides = query.stride()
    k_strides = q_strides if key is None else key.stride()
    v_strides = q_strides if value is None else value.stride()
    _verify_attention[(num_kv_heads, len(batch.decode_work) - 1)](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        sinks_ptr=sinks,
        cache_ptr=cache,
        kv_scales_ptr=kv_scales,
        block_table_ptr=batch.block_table,
        work_ptr=batch.decode_work,
        positions_ptr=batch.positions,
        prefix_out_ptr=prefix.output,
        prefix_lse_ptr=prefix.lse,
        partials_ptr=partials,
        out_ptr=output,
        qk_scale=scoring.scale * LOG2_E,
        q_token_stride=q_strides[0],
        q_head_stride=q_strides[1],
        k_token_stride=k_strides[0],
        k_head_stride=k_strides[1],
        v_token_stride=v_strides[0],
        v_head_stride=v_strides[1],
        block_table_stride=batch.block_table.stride(0),
        work_stride=batch.decode_work.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        WINDOW=scoring.window,
        SOFTCAP=scoring.cap * LOG2_E,
        QUERY_LEN=query_len,
        PADDED_QUERY_LEN=next_power_of_2(query_len),
        OUT_STRIDE=output.stride(0),
        BLOCK_M=block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        PREFETCH_TOKENS=config.prefetch_tokens,
        NUM_THREADS=32 * config.num_warps,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **quant_arguments(output_quant),
        **rope_arguments(rotation, head_dim),
        **gate_arguments(gate),
        **pdl_options(),
    )
    merge_partials(partials, batch, (num_heads, num_kv_heads, head_dim), output, output_quant, gate)


@triton.jit
def _verify_attention(
    # New tokens
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    k_ptr: tl.tensor,  # [num_tokens, NUM_KV_HEADS, HEAD_DIM]; None if already in the cache
    v_ptr: tl.tensor,  # like k_ptr
    gate_ptr: tl.tensor,  # like q_ptr: the output is multiplied by its sigmoid; or None
    sinks_ptr: tl.tensor,  # [NUM_HEADS] attention sinks; or None
    # QK-norm and RoPE
    cos_sin_ptr: tl.tensor,  # [positions, ROTARY_DIM]; None without RoPE
    q_norm_weight_ptr: tl.tensor,  # [HEAD_DIM]; None without QK-norm
    k_norm_weight_ptr: tl.tensor,  # like q_norm_weight_ptr
    eps: tl.tensor,
    # Cache, work list and results
    cache_ptr: tl.tensor,  # [num_blocks, 2, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    kv_scales_ptr: tl.tensor,  # [2] what cached keys and values are divided by; or None
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    work_ptr: tl.tensor,  # [1 + max_items, work_stride] the item count, then each `DecodeItem`
    positions_ptr: tl.tensor,  # [num_tokens] 0 for padding
    prefix_out_ptr: tl.tensor,  # see `PrefixPartials`; None if this layer shares no prefix
    prefix_lse_ptr: tl.tensor,
    # A split's partial result: acc, then row_max, row_sum and padding.
    partials_ptr: tl.tensor,  # [max_partials, QUERY_LEN * NUM_HEADS, BLOCK_D + 4]
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM], or quantized rows if of 8 bits
    static_scale_ptr: tl.tensor,  # [1] of a quantized output; or None
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    block_table_stride: tl.tensor,
    work_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,  # the leading elements of a head that RoPE rotates
    ROPE_BY_TOKEN: tl.constexpr,  # whether `cos_sin_ptr` has a row for each token, not position
    QK_NORM: tl.constexpr,  # the norm's kind
    WINDOW: tl.constexpr,  # sliding window, or 0
    SOFTCAP: tl.constexpr,  # times log2(e), or 0
    QUERY_LEN: tl.constexpr,  # tokens in each row, padding included
    PADDED_QUERY_LEN: tl.constexpr,  # to a power of two
    OUT_STRIDE: tl.constexpr,  # from one token to the next
    QUANT_GROUP: tl.constexpr,  # columns of a quantized output that share a scale, or 0 for all
    BLOCK_M: tl.constexpr,  # QUERY_LEN times the query heads for each KV head, padded for tl.dot
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    PREFETCH_TOKENS: tl.constexpr,  # of each KV split, into L2
    NUM_THREADS: tl.constexpr,  # of a program; each prefetches a part of the keys
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends over one KV split of one KV head, for all of a row's tokens.

    Grid: (KV heads, work items). The row's new tokens all lie in its last split, so that split's
    program stores their keys and values, and then reads them back with the rest.
    """
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    KV_STRIDE: tl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM
    HAS_ROPE: tl.constexpr = cos_sin_ptr is not None
    HAS_QK_NORM: tl.constexpr = q_norm_weight_ptr is not None
    if kv_scales_ptr is not None:
        k_scale, v_scale = load_kv_scales(kv_scales_ptr)
        qk_scale *= k_scale
    static_scale = None if static_scale_ptr is None else tl.load(static_scale_ptr)
    kv_head = tl.program_id(0)
    item_ptr = work_ptr + (1 + tl.program_id(1)) * work_stride
    if tl.program_id(1) < tl.load(work_ptr):
        first_token = tl.load(item_ptr + DECODE_FIRST_TOKEN).to(tl.int64)
        blocks_ptr = block_table_ptr + tl.load(item_ptr + DECODE_SLOT) * block_table_stride
        kv_start = tl.load(item_ptr + DECODE_KV_START)
        kv_end = tl.load(item_ptr + DECODE_KV_END)
        seq_len = tl.load(item_ptr + DECODE_SEQ_LEN)  # without the drafts
        split = tl.load(item_ptr + DECODE_SPLIT)
        num_splits = tl.load(item_ptr + DECODE_NUM_SPLITS)
        first_partial = tl.load(item_ptr + DECODE_FIRST_PARTIAL)
        if WINDOW:  # such a layer shares no prefix, so its first split also covers those keys
            kv_start = tl.maximum(tl.where(split == 0, 0, kv_start), seq_len - WINDOW)
        head_cache_ptr = cache_ptr + kv_head * BLOCK_SIZE * HEAD_DIM
        prefetch_kv(
            head_cache_ptr,
            blocks_ptr,
            kv_start,
            kv_end,
            KV_STRIDE,
            BLOCK_SIZE,
            HEAD_DIM,
            PREFETCH_TOKENS,
            NUM_THREADS,
            USE_PDL,
        )

        # Queries are indexed by (token, head) in `offs_m`, and new keys by token in `offs_new`.
        offs_m = tl.arange(0, BLOCK_M)
        offs_new = tl.arange(0, PADDED_QUERY_LEN)[:, None]
        q_token = offs_m // GROUP_SIZE  # within the row
        head = kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
        q_offs_d = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], (BLOCK_M, BLOCK_D))
        k_offs_d = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], (PADDED_QUERY_LEN, BLOCK_D))
        q_positions = tl.load(positions_ptr + first_token + q_token, q_token < QUERY_LEN, 0)
        q_rope_rows = q_positions
        if ROPE_BY_TOKEN:
            q_rope_rows = tl.where(q_token < QUERY_LEN, first_token + q_token, 0).to(tl.int32)
        # The factors are cos, sin and the QK-norm's weight.
        q_factors = load_rope_factors(
            cos_sin_ptr,
            q_rope_rows[:, None],
            q_norm_weight_ptr,
            q_offs_d,
            HEAD_DIM,
            ROTARY_DIM,
            QK_NORM,
        )
        # `seq_len` counts no draft, so new token i is at position seq_len - 1 + i.
        in_split = seq_len - 1 + offs_new < kv_end
        k_positions = tl.where(in_split, seq_len - 1 + offs_new, 0)
        k_rope_rows = k_positions
        if ROPE_BY_TOKEN:
            k_rope_rows = tl.where(in_split, first_token + offs_new, 0).to(tl.int32)
        k_factors = load_rope_factors(
            cos_sin_ptr, k_rope_rows, k_norm_weight_ptr, k_offs_d, HEAD_DIM, ROTARY_DIM, QK_NORM
        )
        block = tl.load(blocks_ptr + k_positions // BLOCK_SIZE, in_split, 0).to(tl.int64)
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        q_ptrs = q_ptr + ((first_token + q_token) * q_token_stride + head * q_head_stride)[:, None]
        q_mask = (q_token < QUERY_LEN)[:, None] & (q_offs_d < HEAD_DIM)
        q_pairs = load_rope_pairs(q_ptrs, q_mask, q_offs_d, HEAD_DIM, ROTARY_DIM, HAS_ROPE)
        if sinks_ptr is not None:
            sinks = load_sinks(sinks_ptr, head, (q_token < QUERY_LEN) & (split == 0))
        if k_ptr is not None:
            new_mask = in_split & (k_offs_d < HEAD_DIM)
            v_ptrs = v_ptr + (first_token + offs_new) * v_token_stride + kv_head * v_head_stride
            v = tl.load(v_ptrs + k_offs_d, new_mask, 0.0)
            k_ptrs = k_ptr + (first_token + offs_new) * k_token_stride + kv_head * k_head_stride
            k_pairs = load_rope_pairs(k_ptrs, new_mask, k_offs_d, HEAD_DIM, ROTARY_DIM, HAS_ROPE)
            k = norm_and_rope(k_pairs, k_factors, eps, HEAD_DIM, HAS_ROPE, HAS_QK_NORM)
            if kv_scales_ptr is not None:
                k = divide_by_scale(k, k_scale)
                v = divide_by_scale(v, v_scale)
            block_ptrs = head_cache_ptr + block * (2 * KV_STRIDE)
            k_cache_ptrs = block_ptrs + k_positions % BLOCK_SIZE * HEAD_DIM + k_offs_d
            tl.store(k_cache_ptrs, to_cache_dtype(k, cache_ptr), new_mask)
            tl.store(k_cache_ptrs + KV_STRIDE, to_cache_dtype(v, cache_ptr), new_mask)
            tl.debug_barrier()  # other threads read these keys and values below
        q = norm_and_rope(q_pairs, q_factors, eps, HEAD_DIM, HAS_ROPE, HAS_QK_NORM)

        acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
        if prefix_out_ptr is not None:
            acc, row_max, row_sum = merge_prefix_partials(
                acc,
                row_max,
                row_sum,
                offs_m,
                prefix_out_ptr,
                prefix_lse_ptr,
                item_ptr,
                kv_head,
                NUM_KV_HEADS,
                NUM_QUERIES=QUERY_LEN * GROUP_SIZE,
            )
        # Padding attends like the row's first token, so that its softmax is not empty.
        q_positions = tl.maximum(q_positions, seq_len - 1)
        acc, row_max, row_sum = attend_kv_range(
            q,
            q_positions,
            acc,
            row_max,
            row_sum,
            head_cache_ptr,
            blocks_ptr,
            kv_start,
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
            acc, row_max, row_sum = add_sinks(sinks, acc, row_max, row_sum)
        if kv_scales_ptr is not None:
            acc *= v_scale
        finish_split(
            acc,
            row_max,
            row_sum,
            out_ptr + first_token * OUT_STRIDE,
            partials_ptr,
            item_ptr,
            work_stride,
            split,
            num_splits,
            first_partial,
            kv_head,
            static_scale,
            None if gate_ptr is None else gate_ptr + first_token * gate_token_stride,
            gate_token_stride,
            gate_head_stride,
            NUM_HEADS,
            GROUP_SIZE,
            MERGE_M=BLOCK_M,
            HEAD_DIM=HEAD_DIM,
            MERGE_SPLITS=0,
            QUERY_LEN=QUERY_LEN,
            OUT_STRIDE=OUT_STRIDE,
            QUANT_GROUP=QUANT_GROUP,
        )
    if tl.program_id(1) == 0:  # some program must wait, even if the step is all padding
        pdl_wait(USE_PDL)
