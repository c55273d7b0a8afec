"""Split-KV paged attention (FlashDecoding) for rows of one token.

Each work item in `batch.decode_work` is one KV split of one row. A program runs an online softmax
over that split for one KV head. The query heads that share the KV head (GQA) form the tile's M
dimension, so each key is read once. If a row has several splits, their partial results are merged
by LSE, in `split_kv.py` or `merge.py`.

In a decode step, the kernel also applies QK-norm and RoPE, and stores the new key and value.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.gate import gate_arguments
from stepgraph.kernels.attention.merge import merge_partials
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    add_sinks,
    apply_softcap,
    attend_kv_range,
    cast_query_for_cache,
    divide_by_scale,
    load_kv_scales,
    load_kv_tile,
    load_sinks,
    online_softmax_init,
    online_softmax_update,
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
from stepgraph.kernels.attention.split_kv import (
    allocate_partials,
    finish_split,
    num_decode_programs,
)
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.linear.quantize import quant_arguments
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch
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


def decode_attention(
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
    """Write the tokens of `output` that belong to one-token rows.

    Given `key` and `value`, it also stores them in the cache. Only a decode step may pass them.
    With `output_quant`, `output` is rows of values and scales. `gate` applies before that.
    """
    _, num_heads, head_dim = query.shape
    _, _, num_kv_heads, block_size, _ = cache.shape
    block_d = padded_head_dim(head_dim)
    merge_m = next_power_of_2(num_heads // num_kv_heads)
    partials = allocate_partials(batch, num_heads, block_d)
    config = tiles.for_decode(len(batch.rows), num_heads, cache, block_d * query.itemsize)
    num_programs = num_decode_programs(batch, num_kv_heads, config.num_warps)
    needs_merge_kernel = tiles.needs_merge_kernel(batch, num_heads // num_kv_heads, block_d)
    splits_at_once = max(1, 512 * config.num_warps // (merge_m * block_d))
    q_strides = query.stride()
    k_strides = q_strides if key is None else key.stride()
    v_strides = q_strides if value is None else value.stride()
    _decode_attention[(num_kv_heads, num_programs)](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        sinks_ptr=sinks,
        cache_ptr=cache,
        kv_scales_ptr=kv_scales,
        block_table_ptr=batch.block_table,
        work_ptr=batch.decode_work,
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
        OUT_STRIDE=output.stride(0),
        BLOCK_M=max(16, merge_m),
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        MERGE_M=merge_m,
        MERGE_SPLITS=0 if needs_merge_kernel else splits_at_once,
        PREFETCH_TOKENS=config.prefetch_tokens,
        PRELOAD=config.preload and key is not None,
        NUM_THREADS=32 * config.num_warps,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **quant_arguments(output_quant),
        **rope_arguments(rotation, head_dim),
        **gate_arguments(gate),
        **pdl_options(),
    )
    if needs_merge_kernel:
        head_shape = (num_heads, num_kv_heads, head_dim)
        merge_partials(partials, batch, head_shape, output, output_quant, gate)


@triton.jit
def _decode_attention(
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
    prefix_out_ptr: tl.tensor,  # see `PrefixPartials`; None if this layer shares no prefix
    prefix_lse_ptr: tl.tensor,
    # A split's partial result: acc, then row_max, row_sum and padding.
    partials_ptr: tl.tensor,  # [max_partials, NUM_HEADS, BLOCK_D + 4]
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
    OUT_STRIDE: tl.constexpr,  # from one token to the next
    QUANT_GROUP: tl.constexpr,  # columns of a quantized output that share a scale, or 0 for all
    BLOCK_M: tl.constexpr,  # query heads for each KV head, padded for tl.dot
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    MERGE_M: tl.constexpr,  # query heads for each KV head, padded to a power of two
    MERGE_SPLITS: tl.constexpr,  # splits that the merge reads at once; 0 leaves it to `merge.py`
    PREFETCH_TOKENS: tl.constexpr,  # of each KV split, into L2
    PRELOAD: tl.constexpr,  # whether to load the first tile of keys before `pdl_wait`
    NUM_THREADS: tl.constexpr,  # of a program; each prefetches a part of the keys
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends over one KV split of one KV head, for all the query heads that share it.

    Grid: (KV heads, work items). In a mixed step the grid is smaller, and programs loop over items.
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
    offs_m = tl.arange(0, BLOCK_M)
    offs_d = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], (BLOCK_M, BLOCK_D))
    head = kv_head * GROUP_SIZE + offs_m
    head_cache_ptr = cache_ptr + kv_head * BLOCK_SIZE * HEAD_DIM
    mask_m = (offs_m < GROUP_SIZE)[:, None]
    item = tl.program_id(1)
    num_items = tl.load(work_ptr)
    has_work = item < num_items
    while has_work:
        item_ptr = work_ptr + (1 + item) * work_stride
        token = tl.load(item_ptr + DECODE_FIRST_TOKEN).to(tl.int64)
        blocks_ptr = block_table_ptr + tl.load(item_ptr + DECODE_SLOT) * block_table_stride
        kv_start = tl.load(item_ptr + DECODE_KV_START)
        kv_end = tl.load(item_ptr + DECODE_KV_END)
        seq_len = tl.load(item_ptr + DECODE_SEQ_LEN)
        split = tl.load(item_ptr + DECODE_SPLIT)
        num_splits = tl.load(item_ptr + DECODE_NUM_SPLITS)
        first_partial = tl.load(item_ptr + DECODE_FIRST_PARTIAL)
        if WINDOW:  # such a layer shares no prefix, so its first split also covers those keys
            kv_start = tl.maximum(tl.where(split == 0, 0, kv_start), seq_len - WINDOW)

        # Fetch what does not depend on the previous kernel while that one still runs.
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
        # The factors are cos, sin and the QK-norm's weight.
        rope_row = token if ROPE_BY_TOKEN else seq_len - 1
        q_factors = load_rope_factors(
            cos_sin_ptr, rope_row, q_norm_weight_ptr, offs_d, HEAD_DIM, ROTARY_DIM, QK_NORM
        )
        k_factors = load_rope_factors(
            cos_sin_ptr, rope_row, k_norm_weight_ptr, offs_d, HEAD_DIM, ROTARY_DIM, QK_NORM
        )
        last_block = tl.load(blocks_ptr + (seq_len - 1) // BLOCK_SIZE).to(tl.int64)
        if PRELOAD:  # a decode step writes no key but each row's newest
            first_n = kv_start + tl.arange(0, BLOCK_N)
            first_k, first_v = load_kv_tile(
                head_cache_ptr,
                blocks_ptr,
                first_n,
                tl.minimum(kv_end, seq_len - 1),
                NUM_KV_HEADS,
                BLOCK_SIZE,
                HEAD_DIM,
                BLOCK_D,
                MASKED=True,
            )
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        q_ptrs = q_ptr + token * q_token_stride + head[:, None] * q_head_stride
        q_pairs = load_rope_pairs(
            q_ptrs, mask_m & (offs_d < HEAD_DIM), offs_d, HEAD_DIM, ROTARY_DIM, HAS_ROPE
        )
        if sinks_ptr is not None:
            sinks = load_sinks(sinks_ptr, head, (offs_m < GROUP_SIZE) & (split == 0))
        if k_ptr is not None:
            # Only the row's last split loads the new key and value, once for each query head.
            new_mask = mask_m & (offs_d < tl.where(kv_end == seq_len, HEAD_DIM, 0))
            v_head_ptr = v_ptr + token * v_token_stride + kv_head * v_head_stride
            v = tl.load(v_head_ptr + offs_d, new_mask, 0.0)
            k_head_ptr = k_ptr + token * k_token_stride + kv_head * k_head_stride
            k_pairs = load_rope_pairs(k_head_ptr, new_mask, offs_d, HEAD_DIM, ROTARY_DIM, HAS_ROPE)
            k = norm_and_rope(k_pairs, k_factors, eps, HEAD_DIM, HAS_ROPE, HAS_QK_NORM)
            if kv_scales_ptr is not None:
                k = divide_by_scale(k, k_scale)
                v = divide_by_scale(v, v_scale)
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
                NUM_QUERIES=GROUP_SIZE,
            )
        if k_ptr is not None:
            block_ptr = head_cache_ptr + last_block * (2 * KV_STRIDE)
            k_cache_ptrs = block_ptr + (seq_len - 1) % BLOCK_SIZE * HEAD_DIM + offs_d
            tl.store(k_cache_ptrs, to_cache_dtype(k, cache_ptr), new_mask & (offs_m == 0)[:, None])
            tl.store(
                k_cache_ptrs + KV_STRIDE,
                to_cache_dtype(v, cache_ptr),
                new_mask & (offs_m == 0)[:, None],
            )
            # Round to the cache's dtype again, `v` by way of float32 so that it is a separate
            # value: Triton miscompiles float8 that is both stored and moved between threads.
            k = to_cache_dtype(k, cache_ptr)
            v = to_cache_dtype(v.to(tl.float32), cache_ptr)
            # The last split starts its online softmax from the new token, which is in registers.
            score = apply_softcap(
                tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * qk_scale, SOFTCAP
            )
            acc += v.to(tl.float32)
            row_max = tl.where(kv_end == seq_len, score, row_max)
            row_sum += tl.where(kv_end == seq_len, 1.0, 0.0)
            kv_end = tl.minimum(kv_end, seq_len - 1)

        if PRELOAD:
            q = cast_query_for_cache(q, cache_ptr)
            scores = tl.dot(q, tl.trans(first_k.to(q.dtype)), input_precision="ieee") * qk_scale
            scores = apply_softcap(scores, SOFTCAP)
            scores = tl.where((first_n < kv_end)[None, :], scores, float("-inf"))
            acc, row_max, row_sum = online_softmax_update(
                scores, first_v.to(q.dtype), acc, row_max, row_sum
            )
            kv_start += BLOCK_N

        # The query sees every key of the range, so it needs no causal or sliding-window mask.
        q_positions = tl.full((BLOCK_M,), 2**30, tl.int32)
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
            WINDOW=0,
            SOFTCAP=SOFTCAP,
            BLOCK_N=BLOCK_N,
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
            out_ptr + token * OUT_STRIDE,
            partials_ptr,
            item_ptr,
            work_stride,
            split,
            num_splits,
            first_partial,
            kv_head,
            static_scale,
            None if gate_ptr is None else gate_ptr + token * gate_token_stride,
            gate_token_stride,
            gate_head_stride,
            NUM_HEADS,
            GROUP_SIZE,
            MERGE_M,
            HEAD_DIM,
            MERGE_SPLITS,
            QUERY_LEN=1,
            OUT_STRIDE=OUT_STRIDE,
            QUANT_GROUP=QUANT_GROUP,
        )
        # A decode step (k_ptr is given) has a program for each item. A condition that is always
        # false lets the compiler remove the loop, which saves registers.
        item += tl.num_programs(1)
        has_work = item < (num_items if k_ptr is None else -(2**31))
    if tl.program_id(1) == 0:  # some program must wait, even if the step has no decode row
        pdl_wait(USE_PDL)


@triton.jit
def prefetch_kv(
    head_cache_ptr: tl.tensor,  # the KV head's keys in block 0
    blocks_ptr: tl.tensor,  # [max_blocks] the sequence's entry in the block table
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    KV_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PREFETCH_TOKENS: tl.constexpr,
    NUM_THREADS: tl.constexpr,  # of a program; each prefetches a part of the keys
    USE_PDL: tl.constexpr,
) -> None:
    """Prefetch a KV split's first blocks into L2. Even threads take keys, and odd ones values."""
    kv_end = tl.minimum(kv_end, kv_start + PREFETCH_TOKENS)
    thread = tl.arange(0, NUM_THREADS)
    block_index = kv_start // BLOCK_SIZE + thread // 2
    mask = block_index * BLOCK_SIZE < kv_end
    half_block = tl.load(blocks_ptr + block_index, mask, 0).to(tl.int64) * 2 + thread % 2
    num_elements = tl.where(mask, min(BLOCK_SIZE, PREFETCH_TOKENS) * HEAD_DIM, 0)
    prefetch(head_cache_ptr + half_block * KV_STRIDE, num_elements, USE_PDL)
