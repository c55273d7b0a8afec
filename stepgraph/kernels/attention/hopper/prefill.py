"""Prefill and shared-prefix attention, warp-specialized as FlashAttention-3 is.

Each SM runs one persistent program of three warpgroups. The `producer` copies queries, keys and
values into ring buffers in shared memory, and two `consumer`s multiply them. All three walk the
same `query_tiles`, so they exchange nothing but that data. An FP8 cache takes a few more steps,
which are in `fp8_cache`.

It does what `attention/prefill.py` does. Triton's interpreter cannot run Gluon, so only a GPU tests
this folder.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.hopper import fp8_cache
from stepgraph.kernels.attention.hopper.consumer import consume
from stepgraph.kernels.attention.hopper.fp8_cache import allocate_staging
from stepgraph.kernels.attention.hopper.producer import produce, produce_from_fp8
from stepgraph.kernels.attention.hopper.query_tiles import Work
from stepgraph.kernels.attention.online_softmax import LOG2_E, load_kv_scales, padded_head_dim
from stepgraph.kernels.attention.shared_prefix import PrefixPartials
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.gpu import INTERPRETED, architecture, num_sms
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.ring_buffer import allocate_ring
from stepgraph.kernels.warpgroups import WARPGROUP_M, WARPGROUP_THREADS


def supports(query: Tensor, cache: Tensor, scoring: ScoreParams) -> bool:
    head_dim = query.shape[2]
    is_fp8 = cache.dtype == torch.float8_e4m3fn
    is_aligned = not (query.data_ptr() | query.stride(0) | query.stride(1) | head_dim) % 16
    return (
        architecture() == 90
        and not INTERPRETED.value
        and query.itemsize == 2
        and (is_fp8 or cache.dtype == query.dtype)
        and 32 < head_dim <= (fp8_cache.MAX_HEAD_DIM if is_fp8 else 256)
        and is_aligned
        and scoring.scale > 0  # a row's maximum is found before the scores are scaled
    )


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
    config = tiles.for_hopper_prefill(block_d)
    # Warpgroups cannot be handed None, so what a step lacks is a tensor that is never used.
    has_prefix = prefix.output is not None
    _hopper_prefill_attention[(num_sms(),)](
        q_ptr=query,
        sinks_ptr=sinks,
        cache_ptr=cache,
        kv_scales_ptr=kv_scales,
        block_table_ptr=batch.block_table,
        prefill_work_ptr=batch.prefill_work,
        out_ptr=output,
        prefix_work_ptr=batch.prefix_work if has_prefix else batch.rows,
        prefix_rows_ptr=batch.prefix_rows if has_prefix else batch.rows,
        prefix_out_ptr=prefix.output if has_prefix else output,
        prefix_lse_ptr=prefix.lse if has_prefix else batch.rows.view(torch.float32),
        qk_scale=scoring.scale * LOG2_E,
        has_prefill=int(not batch.is_decode_step),
        has_prefix=int(has_prefix),
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        block_table_stride=batch.block_table.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        WINDOW=scoring.window,
        SOFTCAP=scoring.cap * LOG2_E,
        QUERY_LEN=batch.width,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        NUM_STAGES=config.num_stages,
        num_warps=config.num_warps,
        maxnreg=168,  # the mean of the three warpgroups' registers
        **pdl_options(),
    )


@gluon.jit(do_not_specialize=["has_prefill", "has_prefix", "block_table_stride"])
def _hopper_prefill_attention(
    # Pointers
    q_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] after RoPE
    sinks_ptr: gl.tensor,  # [NUM_HEADS] attention sinks; or None
    cache_ptr: gl.tensor,  # [num_blocks, 2, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    kv_scales_ptr: gl.tensor,  # [2] what cached keys and values are divided by; or None
    block_table_ptr: gl.tensor,  # [slots, max_blocks]
    prefill_work_ptr: gl.tensor,  # the item count, then each `PrefillItem`
    out_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    # Shared prefixes
    prefix_work_ptr: gl.tensor,  # the item count, then each `PrefixItem`
    prefix_rows_ptr: gl.tensor,  # [num_rows, 4] each `PrefixRow`
    prefix_out_ptr: gl.tensor,  # see `PrefixPartials`
    prefix_lse_ptr: gl.tensor,
    # Scalars
    qk_scale: gl.tensor,  # the softmax scale times log2(e)
    has_prefill: gl.tensor,  # 1 if that work list counts, and else 0
    has_prefix: gl.tensor,
    # Strides
    q_token_stride: gl.tensor,
    q_head_stride: gl.tensor,
    block_table_stride: gl.tensor,
    # Constants
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,  # tokens in a cache block
    HEAD_DIM: gl.constexpr,
    WINDOW: gl.constexpr,  # sliding window, or 0
    SOFTCAP: gl.constexpr,  # times log2(e), or 0
    QUERY_LEN: gl.constexpr,  # tokens in each decode row
    BLOCK_N: gl.constexpr,  # keys in a tile
    BLOCK_D: gl.constexpr,  # HEAD_DIM, padded
    NUM_STAGES: gl.constexpr,  # tiles in the ring of keys, and in that of values
    USE_PDL: gl.constexpr,
) -> None:
    """One program attends for one query tile in each wave.

    Grid: (SMs,).
    """
    IS_FP8: gl.constexpr = cache_ptr.dtype.element_ty.is_fp8()
    DTYPE: gl.constexpr = gl.float16 if IS_FP8 else q_ptr.dtype.element_ty
    KV_ARRIVALS: gl.constexpr = 1 if IS_FP8 else WARPGROUP_THREADS
    num_prefix_tiles = has_prefix * gl.load(prefix_work_ptr) * NUM_KV_HEADS
    num_tiles = num_prefix_tiles + has_prefill * gl.load(prefill_work_ptr) * NUM_HEADS
    if gl.program_id(0) >= gl.maximum(num_tiles, 1):  # leave the SM to the next kernel
        return

    work = Work(prefill_work_ptr, prefix_work_ptr, prefix_rows_ptr, num_prefix_tiles, num_tiles)
    rings = (
        allocate_ring(DTYPE, 2, WARPGROUP_M, BLOCK_D, NUM_READERS=1),  # a stage for each consumer
        allocate_ring(DTYPE, NUM_STAGES, BLOCK_N, BLOCK_D, NUM_READERS=2, NUM_ARRIVALS=KV_ARRIVALS),
        allocate_ring(DTYPE, NUM_STAGES, BLOCK_N, BLOCK_D, NUM_READERS=2, NUM_ARRIVALS=KV_ARRIVALS),
    )
    if IS_FP8:
        staging = allocate_staging(cache_ptr.dtype.element_ty, BLOCK_N, BLOCK_D)
        q_ptr = q_ptr.to(gl.pointer_type(DTYPE))  # the bits are copied, and converted later
    inputs = (q_ptr, cache_ptr, block_table_ptr, q_token_stride, q_head_stride, block_table_stride)
    outputs: gl.tuple = (out_ptr, prefix_out_ptr, prefix_lse_ptr)
    if kv_scales_ptr is not None:
        k_scale, v_scale = load_kv_scales(kv_scales_ptr)
        qk_scale *= k_scale
        outputs = (out_ptr, prefix_out_ptr, prefix_lse_ptr, v_scale)
    sinks: gl.tuple = () if sinks_ptr is None else (sinks_ptr,)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)

    # The constants are spelled out, because a tuple that has a name would make tensors of them.
    # fmt: off
    if IS_FP8:
        gl.warp_specialize(
            [
                (consume, (work, rings, outputs, sinks, qk_scale,
                           NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, QUERY_LEN, WINDOW, SOFTCAP, 0)),
                (consume, (work, rings, outputs, sinks, qk_scale,
                           NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, QUERY_LEN, WINDOW, SOFTCAP, 1)),
                (produce_from_fp8, (work, rings, staging, inputs,
                                    NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, QUERY_LEN, WINDOW,
                                    BLOCK_SIZE)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[224, 56],  # converting takes the producer more registers
        )
    else:
        gl.warp_specialize(
            [
                (consume, (work, rings, outputs, sinks, qk_scale,
                           NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, QUERY_LEN, WINDOW, SOFTCAP, 0)),
                (consume, (work, rings, outputs, sinks, qk_scale,
                           NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, QUERY_LEN, WINDOW, SOFTCAP, 1)),
                (produce, (work, rings, inputs,
                           NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, QUERY_LEN, WINDOW, BLOCK_SIZE)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[232, 40],
        )
    # fmt: on
