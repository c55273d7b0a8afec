"""The online softmax of absorbed MLA: the inner loop that its decode and prefill kernels share."""

import triton
import triton.language as tl

from stepgraph.kernels.attention.online_softmax import (
    cast_query_for_cache,
    online_softmax_init,
    online_softmax_update,
)


@triton.jit
def attend_latent_range(
    q_ptr: tl.tensor,
    q_index: tl.tensor,  # [BLOCK_M] token * NUM_HEADS + head
    mask_m: tl.tensor,  # [BLOCK_M]
    q_positions: tl.tensor,  # [BLOCK_M] a query sees no key beyond its position
    cache_ptr: tl.tensor,
    blocks_ptr: tl.tensor,  # [max_blocks] the sequence's entry in the block table
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    qk_scale: tl.tensor,
    LATENT_DIM: tl.constexpr,
    ENTRY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Run an online softmax over the cache entries at positions [kv_start, kv_end).

    The latent and the RoPE key are separate tiles, because their sizes add up to no power of two.
    """
    offs_latent = tl.arange(0, BLOCK_LATENT)[None, :]
    offs_rope = LATENT_DIM + tl.arange(0, BLOCK_ROPE)[None, :]
    q_ptrs = q_ptr + q_index[:, None] * ENTRY_DIM
    q_latent = tl.load(q_ptrs + offs_latent, mask_m[:, None] & (offs_latent < LATENT_DIM), 0.0)
    q_rope = tl.load(q_ptrs + offs_rope, mask_m[:, None] & (offs_rope < ENTRY_DIM), 0.0)
    q_latent = cast_query_for_cache(q_latent, cache_ptr)
    q_rope = cast_query_for_cache(q_rope, cache_ptr)
    acc, row_max, row_sum = online_softmax_init(q_index.shape[0], BLOCK_LATENT)
    for start_n in range(kv_start, kv_end, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask_n = offs_n < kv_end
        block = tl.load(blocks_ptr + offs_n // BLOCK_SIZE, mask_n, 0).to(tl.int64)
        # Multiplied out, because Triton overestimates the alignment of (a + b) * ENTRY_DIM.
        entry_offsets = block * (BLOCK_SIZE * ENTRY_DIM) + offs_n % BLOCK_SIZE * ENTRY_DIM
        k_ptrs = cache_ptr + entry_offsets[:, None]
        latent = tl.load(k_ptrs + offs_latent, mask_n[:, None] & (offs_latent < LATENT_DIM), 0.0)
        latent = latent.to(q_latent.dtype)
        k_rope = tl.load(k_ptrs + offs_rope, mask_n[:, None] & (offs_rope < ENTRY_DIM), 0.0)
        k_rope = k_rope.to(q_latent.dtype)
        scores = tl.dot(q_latent, tl.trans(latent), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee") * qk_scale
        visible = (q_positions[:, None] >= offs_n[None, :]) & mask_n[None, :]
        scores = tl.where(visible, scores, float("-inf"))
        acc, row_max, row_sum = online_softmax_update(scores, latent, acc, row_max, row_sum)
    return acc, row_max, row_sum
