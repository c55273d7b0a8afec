"""Online softmax, as in FlashAttention: the inner loop that the attention kernels share.

Keys are visited a tile at a time, and each query keeps three running values:

- `row_max`, its largest score so far;
- `row_sum`, the sum of exp2(score - row_max);
- `acc`, the sum of exp2(score - row_max) * value.

When a tile raises `row_max`, the other two are rescaled. The output is `acc / row_sum`, and the
log-sum-exp (LSE) of the scores is `row_max + log2(row_sum)`. Everything is in base 2, so launchers
multiply the softmax scale and the soft cap by `LOG2_E`.

A layer's paged KV cache is [num_blocks, 2, num_kv_heads, block_size, head_dim]. In every kernel,
`KV_STRIDE` is the stride of its second dimension: the distance from a key to its value.

With `kv_scales`, the cache holds key / k_scale and value / v_scale. A kernel multiplies k_scale
into the softmax scale and v_scale into its output, so the inner loop knows of neither.

An attention sink is one more key, whose score is learned and whose value is 0. Of the programs that
share a query's keys, only the one with its first KV split adds it.
"""

import triton
import triton.language as tl

from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.linear.quantize import reciprocal, round_to

LOG2_E = 1.4426950408889634
_LOG2_E = tl.constexpr(LOG2_E)


def padded_head_dim(head_dim: int) -> int:
    """`tl.dot` needs a power of two, and at least 16."""
    return max(16, next_power_of_2(head_dim))


@triton.jit
def attend_kv_range(
    q: tl.tensor,  # [BLOCK_M, BLOCK_D]
    q_positions: tl.tensor,  # [BLOCK_M] a query sees no key beyond its position
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
    head_cache_ptr: tl.tensor,  # the KV head's keys in block 0
    blocks_ptr: tl.tensor,  # [max_blocks] the sequence's entry in the block table
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    qk_scale: tl.tensor,
    # Constants
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # sliding window, or 0
    SOFTCAP: tl.constexpr,  # or 0
    BLOCK_N: tl.constexpr,  # keys in a tile
    MASKED: tl.constexpr,  # False if the range is whole tiles that every query sees
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Continue the online softmax over the cached keys at positions [kv_start, kv_end)."""
    q = cast_query_for_cache(q, head_cache_ptr)
    IS_FP8: tl.constexpr = head_cache_ptr.dtype.element_ty.is_fp8() and q.dtype == tl.float16
    # With more queries, arithmetic takes the time. Half a head must be wide enough for `tl.dot`.
    if IS_FP8 and q.shape[0] <= 32 and HEAD_DIM % 32 == 0:
        return _attend_fp8_range(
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
        )
    for start_n in range(kv_start, kv_end, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        k, v = load_kv_tile(
            head_cache_ptr,
            blocks_ptr,
            offs_n,
            kv_end,
            NUM_KV_HEADS,
            BLOCK_SIZE,
            HEAD_DIM,
            q.shape[1],
            MASKED,
        )
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * qk_scale
        scores = apply_softcap(scores, SOFTCAP)
        if MASKED:
            distance = q_positions[:, None] - offs_n[None, :]
            visible = (distance >= 0) & (offs_n < kv_end)[None, :]
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        acc, row_max, row_sum = online_softmax_update(scores, v.to(q.dtype), acc, row_max, row_sum)
    return acc, row_max, row_sum


@triton.jit
def _attend_fp8_range(
    q: tl.tensor,  # float16. All parameters are as in `attend_kv_range`
    q_positions: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    head_cache_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    qk_scale: tl.tensor,
    # Constants
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`attend_kv_range` for a few queries and an FP8 cache, in half the instructions.

    The tensor cores need values transposed. `ldmatrix` transposes only 16-bit elements, so FP8
    values would leave shared memory a byte at a time. Here they are read as pairs of neighbouring
    columns, and the even and the odd columns each have their own half of `acc`.
    """
    KV_STRIDE: tl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM
    BLOCK_D: tl.constexpr = q.shape[1]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_pair = tl.arange(0, BLOCK_D // 2)[None, :]
    last_visible = tl.minimum(q_positions, kv_end - 1)[:, None]
    acc_even, acc_odd = tl.split(tl.reshape(acc, (q.shape[0], BLOCK_D // 2, 2)))
    for start_n in range(kv_start, kv_end, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask_n = offs_n < kv_end
        position = offs_n.to(tl.uint32)  # unsigned takes fewer instructions to divide and widen
        block = tl.load(blocks_ptr + position // BLOCK_SIZE, mask_n, 0).to(tl.uint32)
        k_offsets = block.to(tl.int64) * (2 * KV_STRIDE) + position % BLOCK_SIZE * HEAD_DIM
        k_ptrs = head_cache_ptr + k_offsets[:, None]
        k = tl.load(k_ptrs + offs_d, mask_n[:, None] & (offs_d < HEAD_DIM), 0.0)
        v_ptrs = (k_ptrs + KV_STRIDE).to(tl.pointer_type(tl.int16))
        v_pairs = tl.load(v_ptrs + offs_pair, mask_n[:, None] & (offs_pair < HEAD_DIM // 2), 0)

        scores = apply_softcap(tl.dot(q, tl.trans(k.to(tl.float16))) * qk_scale, SOFTCAP)
        visible = offs_n[None, :] <= last_visible
        if WINDOW:
            visible &= offs_n[None, :] > q_positions[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        # The compiler computes the softmax of these two calls only once.
        v_even = _fp8_of_pairs(v_pairs, 0)
        v_odd = _fp8_of_pairs(v_pairs, 1)
        acc_even, _, _ = online_softmax_update(scores, v_even, acc_even, row_max, row_sum)
        acc_odd, row_max, row_sum = online_softmax_update(scores, v_odd, acc_odd, row_max, row_sum)
    return tl.interleave(acc_even, acc_odd), row_max, row_sum


@triton.jit
def _fp8_of_pairs(pairs: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """Byte 0 or 1 of each int16, converted from FP8 to float16."""
    if INTERPRETED:
        return (pairs >> (8 * BYTE)).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    # Triton's code for the line above takes more than twice the instructions.
    return tl.inline_asm_elementwise(
        "{ .reg .b32 sorted; .reg .b16 even, odd; "
        "prmt.b32 sorted, $1, 0, 0x3120; mov.b32 {even, odd}, sorted; "
        "cvt.rn.f16x2.e4m3x2 $0, " + ("odd" if BYTE else "even") + "; }",
        constraints="=r,r",
        args=[pairs],
        dtype=tl.float16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def load_kv_tile(
    head_cache_ptr: tl.tensor,  # the KV head's keys in block 0
    blocks_ptr: tl.tensor,  # [max_blocks] the sequence's entry in the block table
    offs_n: tl.tensor,  # [BLOCK_N] positions
    kv_end: tl.tensor,
    # Constants
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    MASKED: tl.constexpr,  # False if all positions are below `kv_end`
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and values, each [BLOCK_N, BLOCK_D]. They are 0 from `kv_end` on."""
    KV_STRIDE: tl.constexpr = NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM
    offs_d = tl.arange(0, BLOCK_D)
    if MASKED:
        block = tl.load(blocks_ptr + offs_n // BLOCK_SIZE, offs_n < kv_end, 0)
    else:
        block = tl.load(blocks_ptr + offs_n // BLOCK_SIZE)
    k_offsets = block.to(tl.int64) * (2 * KV_STRIDE) + offs_n % BLOCK_SIZE * HEAD_DIM
    k_ptrs = head_cache_ptr + k_offsets[:, None] + offs_d[None, :]
    if MASKED or BLOCK_D != HEAD_DIM:
        kv_mask = (offs_n < kv_end)[:, None] & (offs_d < HEAD_DIM)[None, :]
        k = tl.load(k_ptrs, kv_mask, 0.0)
        v = tl.load(k_ptrs + KV_STRIDE, kv_mask, 0.0)
    else:
        k = tl.load(k_ptrs)
        v = tl.load(k_ptrs + KV_STRIDE)
    return k, v


@triton.jit
def online_softmax_init(
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax's state before any key."""
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    # Finite, because with -inf a fully masked tile would give exp2(-inf + inf), which is NaN.
    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    return acc, row_max, row_sum


@triton.jit
def online_softmax_update(
    scores: tl.tensor,  # [BLOCK_M, BLOCK_N] -inf where masked
    v: tl.tensor,  # [BLOCK_N, BLOCK_D]
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: add a tile of keys to the running state."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    probs = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(probs, 1)
    acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return acc, new_max, row_sum


@triton.jit
def load_sinks(sinks_ptr: tl.tensor, head: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each query's sink as a score in base 2, and -inf where `mask` is false."""
    return tl.load(sinks_ptr + head, mask, float("-inf")).to(tl.float32) * _LOG2_E


@triton.jit
def add_sinks(
    sinks: tl.tensor,  # [BLOCK_M] from `load_sinks`
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax_update` for each query's sink."""
    new_max = tl.maximum(row_max, sinks)
    rescale = tl.exp2(row_max - new_max)
    return acc * rescale[:, None], new_max, row_sum * rescale + tl.exp2(sinks - new_max)


@triton.jit
def apply_softcap(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """SOFTCAP * tanh(scores / SOFTCAP), by way of tanh(x) = 2 * sigmoid(2 * x) - 1."""
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def load_block_id(
    slot: tl.tensor,
    position: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """The cache block that holds a token, or -1 for padding, whose slot is -1."""
    entry_ptr = block_table_ptr + slot * block_table_stride + position // BLOCK_SIZE
    return tl.load(entry_ptr, slot >= 0, -1).to(tl.int64)


@triton.jit
def load_kv_scales(kv_scales_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """k_scale and v_scale. Like weights, they may be read before `pdl_wait`."""
    return tl.load(kv_scales_ptr), tl.load(kv_scales_ptr + 1)


@triton.jit
def divide_by_scale(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A new key or value as the cache holds it, but still in its own dtype."""
    return (x.to(tl.float32) * reciprocal(scale)).to(x.dtype)


@triton.jit
def to_cache_dtype(x: tl.tensor, cache_ptr: tl.tensor) -> tl.tensor:
    """Unlike the reference, this needs no clamp: the GPU's conversion to float8 saturates."""
    DTYPE: tl.constexpr = cache_ptr.dtype.element_ty
    if INTERPRETED and DTYPE.is_fp8():
        x = round_to(x.to(tl.float32), DTYPE)
    return x.to(DTYPE)


@triton.jit
def cast_query_for_cache(q: tl.tensor, cache_ptr: tl.tensor) -> tl.tensor:
    """Cast `q` to the dtype that keys will be read as. Float8 converts cheaply only to float16."""
    if cache_ptr.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float32).to(tl.float16)
    return q
