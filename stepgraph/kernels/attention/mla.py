"""Multi-head latent attention (MLA). `mla_reference.py` has the math.

The cache holds one entry for each token: the normalized KV latent, then the rotated RoPE key. A
query head is a part without RoPE ("nope"), then a part with it. A layer runs four stages:

1. Store each token's cache entry, and rotate the RoPE part of its queries.
2. Absorb the key up-projection: multiply each head's nope part by W_UK, into the latent space.
3. Attend over the cached latents (`mla_absorbed.py`).
4. Multiply each head's result by the value up-projection W_UV.

Long prefill rows skip stages 2 to 4. Their latents are expanded into keys and values, over which
attention takes less arithmetic (`mla_expansion.py` and `mla_expanded.py`).
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.mla_absorbed import absorbed_attention
from stepgraph.kernels.attention.mla_expanded import expanded_attention
from stepgraph.kernels.attention.mla_expansion import plan_expansion
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.online_softmax import load_block_id, to_cache_dtype
from stepgraph.kernels.attention.rope import load_rope_factors
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.norm_activation import load_optional, normalize_unweighted
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def attend_latents(
    query: Tensor, compressed: Tensor, latent: MLAParams, cache: Tensor, batch: Batch, scale: float
) -> Tensor:
    w_uk, w_uv = latent.up_projections(query)
    num_tokens = len(query)
    _, nope_dim, latent_dim = w_uk.shape
    absorbed_query = rotate_and_store(query, compressed, latent, cache, batch)
    plan = plan_expansion(latent.expansion, cache, batch)
    context_starts = plan.context_starts if plan else None
    project_each_head(query, w_uk.mT, absorbed_query, batch.owners, context_starts)
    latent_output = absorbed_attention(
        absorbed_query, latent_dim, cache, batch, scale, context_starts
    )
    output = query.new_empty((num_tokens, *w_uv.shape[:2]))
    project_each_head(latent_output, w_uv, output, batch.owners, context_starts)
    if plan:
        del latent_output  # the scratch buffer can reuse its memory
        # This comes last, because the projection may write to the ends of an expanded row.
        q_nope = query[..., :nope_dim]
        q_rope = absorbed_query[..., latent_dim:]
        expanded_attention(q_nope, q_rope, latent.expansion, cache, batch, scale, plan, output)
    return output


def rotate_and_store(
    query: Tensor, compressed: Tensor, latent: MLAParams, cache: Tensor, batch: Batch
) -> Tensor:
    """Stage 1. Returns the absorbed queries, with only their RoPE part written."""
    w_uk, _ = latent.up_projections(query)
    num_tokens = len(query)
    num_heads, nope_dim, latent_dim = w_uk.shape
    rope_dim = latent.table.shape[1]
    absorbed_query = query.new_empty((num_tokens, num_heads, latent_dim + rope_dim))
    block_heads = min(16, next_power_of_2(num_heads))
    _mla_rotate_and_store[(num_tokens, cdiv(num_heads, block_heads))](
        q_rope_ptr=query[..., nope_dim:],
        kv_ptr=compressed,
        norm_weight_ptr=latent.gain,
        eps=latent.eps,
        cos_sin_ptr=latent.table,
        positions_ptr=batch.positions,
        token_slots_ptr=batch.owners,
        block_table_ptr=batch.block_table,
        q_out_ptr=absorbed_query,
        cache_ptr=cache,
        block_table_stride=batch.block_table.stride(0),
        q_token_stride=query.stride(0),
        q_head_stride=query.stride(1),
        kv_token_stride=compressed.stride(0),
        NUM_HEADS=num_heads,
        LATENT_DIM=latent_dim,
        ROPE_DIM=rope_dim,
        INTERLEAVED=latent.interleaved,
        BLOCK_SIZE=cache.shape[3],
        BLOCK_HEADS=block_heads,
        BLOCK_LATENT=next_power_of_2(latent_dim),
        BLOCK_ROPE=next_power_of_2(rope_dim),
        **pdl_options(),
    )
    return absorbed_query


def project_each_head(
    x: Tensor, weight: Tensor, output: Tensor, token_slots: Tensor, context_starts: Tensor | None
) -> None:
    """output[:, head, :N] = x[:, head, :K] @ weight[head].T, for a weight of [num_heads, N, K].

    The result is unspecified for the rows that `context_starts` marks as expanded.
    """
    num_heads, n, k = weight.shape
    num_tokens = len(x)
    config = tiles.for_mla_projection(num_tokens, weight)
    num_tiles = cdiv(num_tokens, config.block_m) * cdiv(n, config.block_n)
    _per_head_gemm[(num_tiles, num_heads)](
        x_ptr=x,
        w_ptr=weight,
        out_ptr=output,
        token_slots_ptr=token_slots,
        context_starts_ptr=context_starts,
        num_tokens=num_tokens,
        x_token_stride=x.stride(0),
        x_head_stride=x.stride(1),
        w_head_stride=weight.stride(0),
        w_n_stride=weight.stride(1),
        w_k_stride=weight.stride(2),
        out_token_stride=output.stride(0),
        out_head_stride=output.stride(1),
        N=n,
        K=k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )


@triton.jit
def _mla_rotate_and_store(
    # New tokens
    q_rope_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, ROPE_DIM] the RoPE part of the queries
    kv_ptr: tl.tensor,  # [num_tokens, LATENT_DIM + ROPE_DIM] the KV latent, then the RoPE key
    # RMS norm and RoPE
    norm_weight_ptr: tl.tensor,  # [LATENT_DIM]
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM]
    # Where each token goes
    positions_ptr: tl.tensor,  # [num_tokens]
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 for padding
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    # Results
    q_out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, LATENT_DIM + ROPE_DIM] gets the RoPE part
    cache_ptr: tl.tensor,  # [num_blocks, 1, 1, BLOCK_SIZE, LATENT_DIM + ROPE_DIM]
    # Strides
    block_table_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    kv_token_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,  # kv_lora_rank
    ROPE_DIM: tl.constexpr,  # qk_rope_head_dim
    INTERLEAVED: tl.constexpr,  # whether RoPE pairs neighbouring elements of the inputs
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    BLOCK_HEADS: tl.constexpr,  # query heads in a tile
    BLOCK_LATENT: tl.constexpr,  # LATENT_DIM, padded
    BLOCK_ROPE: tl.constexpr,  # ROPE_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program rotates the RoPE part of some of a token's queries.

    Grid: (tokens, tiles of heads). A token's first program also stores its cache entry.
    """
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + token)
    slot = tl.load(token_slots_ptr + token, tl.program_id(1) == 0, -1)
    block = load_block_id(slot, position, block_table_ptr, block_table_stride, BLOCK_SIZE)
    offs_latent = tl.arange(0, BLOCK_LATENT)
    offs_rope = tl.arange(0, BLOCK_ROPE)[None, :]
    norm_weight = load_optional(norm_weight_ptr, offs_latent, offs_latent < LATENT_DIM, 1.0)
    cos, sin = load_rope_factors(cos_sin_ptr, position, None, offs_rope, ROPE_DIM, ROPE_DIM, "")
    # The two input elements that each output element is made of.
    own = offs_rope
    partner = (offs_rope + ROPE_DIM // 2) % ROPE_DIM
    if INTERLEAVED:  # the output's first half comes from even elements, and its second from odd
        own = offs_rope % (ROPE_DIM // 2) * 2 + offs_rope // (ROPE_DIM // 2) % 2
        partner = own ^ 1
    pdl_wait(USE_PDL)

    latent_ptr = kv_ptr + token * kv_token_stride
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    q_ptrs = q_rope_ptr + token * q_token_stride + head * q_head_stride
    q_mask = (head < NUM_HEADS) & (offs_rope < ROPE_DIM)
    k_mask = (offs_rope < ROPE_DIM) & (block >= 0)
    latent = tl.load(latent_ptr + offs_latent, offs_latent < LATENT_DIM, 0.0)
    q_rope = tl.load(q_ptrs + own, q_mask) * cos + tl.load(q_ptrs + partner, q_mask) * sin
    k_rope_ptr = latent_ptr + LATENT_DIM
    k_rope = tl.load(k_rope_ptr + own, k_mask) * cos + tl.load(k_rope_ptr + partner, k_mask) * sin
    normed = (
        normalize_unweighted(latent, offs_latent < LATENT_DIM, eps, LATENT_DIM, "rms") * norm_weight
    )

    entry_ptr = cache_ptr + (block * BLOCK_SIZE + position % BLOCK_SIZE) * (LATENT_DIM + ROPE_DIM)
    tl.store(
        entry_ptr + offs_latent,
        to_cache_dtype(normed, cache_ptr),
        (offs_latent < LATENT_DIM) & (block >= 0),
    )
    tl.store(entry_ptr + LATENT_DIM + offs_rope, to_cache_dtype(k_rope, cache_ptr), k_mask)
    q_out_ptrs = q_out_ptr + (token * NUM_HEADS + head) * (LATENT_DIM + ROPE_DIM)
    tl.store(q_out_ptrs + LATENT_DIM + offs_rope, q_rope, q_mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _per_head_gemm(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, num_heads, at least K]
    w_ptr: tl.tensor,  # [num_heads, N, K]
    out_ptr: tl.tensor,  # [num_tokens, num_heads, at least N]
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 for padding
    context_starts_ptr: tl.tensor,  # [slots] -1 unless the row is expanded; or None
    # Scalars
    num_tokens: tl.tensor,
    # Strides
    x_token_stride: tl.tensor,
    x_head_stride: tl.tensor,
    w_head_stride: tl.tensor,
    w_n_stride: tl.tensor,
    w_k_stride: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    # Constants
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,  # tokens in a tile
    BLOCK_N: tl.constexpr,  # output channels in a tile
    BLOCK_K: tl.constexpr,  # if this covers K, the weights are loaded before `pdl_wait`
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes one [BLOCK_M, BLOCK_N] tile of one head's GEMM.

    Grid: (token tiles * output channel tiles, heads). A tile within one expanded row is skipped.
    """
    NUM_N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pdl_launch_dependents(USE_PDL)
    start_m = tl.program_id(0) // NUM_N_TILES * BLOCK_M
    if context_starts_ptr is not None:
        first_slot = tl.load(token_slots_ptr + start_m)
        last_slot = tl.load(token_slots_ptr + tl.minimum(start_m + BLOCK_M, num_tokens) - 1)
        pdl_wait(USE_PDL)
        is_one_row = (first_slot == last_slot) & (first_slot >= 0)
        if tl.load(context_starts_ptr + first_slot, is_one_row, -1) >= 0:
            return
    head = tl.program_id(1)
    offs_k = tl.arange(0, BLOCK_K)
    offs_n = tl.program_id(0) % NUM_N_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    w_ptrs = w_ptr + head * w_head_stride + offs_n * w_n_stride + offs_k[:, None] * w_k_stride
    if K <= BLOCK_K:
        w = tl.load(w_ptrs, (offs_n < N) & (offs_k < K)[:, None], 0.0)
    pdl_wait(USE_PDL)

    offs_m = (start_m + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    x_ptrs = x_ptr + offs_m * x_token_stride + head * x_head_stride + offs_k[None, :]
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        mask_k = offs_k < K - start_k
        if K > BLOCK_K:
            w = tl.load(w_ptrs + start_k * w_k_stride, (offs_n < N) & mask_k[:, None], 0.0)
        x = tl.load(x_ptrs + start_k, (offs_m < num_tokens) & mask_k[None, :], 0.0)
        y = tl.dot(x, w, y, input_precision="ieee")
    out_ptrs = out_ptr + offs_m * out_token_stride + head * out_head_stride + offs_n
    tl.store(out_ptrs, y, (offs_m < num_tokens) & (offs_n < N))
