"""The compressor: pooling a few tokens into one cache entry. `reference.py` has the math."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.online_softmax import to_cache_dtype
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.sparse_attention.calls import Compression, PagedEntries, Tokens, Window
from stepgraph.kernels.sparse_attention.entries import entry_address, paging_arguments
from stepgraph.kernels.sparse_attention.rope import load_tail_factors, rotate_pairs
from stepgraph.kernels.sparse_attention.window import (
    append_to_window,
    find_row,
    window_arguments,
    window_pointers,
)


def compress(
    x: Tensor, compression: Compression, window: Window, entries: PagedEntries, tokens: Tokens
) -> None:
    entry_dim = len(compression.norm_weight)
    block_t = min(16, next_power_of_2(window.size))
    block_d = next_power_of_2(entry_dim)
    _compress[(len(x),)](
        bias_ptr=compression.position_bias,
        norm_weight_ptr=compression.norm_weight,
        eps=compression.eps,
        cos_sin_ptr=compression.table,
        cache_ptr=entries.cache,
        ENTRY_DIM=entry_dim,
        ROPE_DIM=compression.table.shape[1],
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        num_warps=8 if block_t * block_d > 4096 else 4,
        **window_arguments(x, window),
        **paging_arguments(entries, tokens),
        **pdl_options(),
    )
    append_to_window(x, window)


@triton.jit
def _compress(
    # Weights
    bias_ptr: tl.tensor,  # [RATIO, WINDOW / RATIO * ENTRY_DIM]
    norm_weight_ptr: tl.tensor,  # [ENTRY_DIM]
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,  # [positions, ROPE_DIM]
    # The result
    cache_ptr: tl.tensor,  # [addresses, ENTRY_DIM]
    # See `window_arguments`. A token's input is its values, then as many gates
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    ring_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    WINDOW: tl.constexpr,  # RATIO, or twice that with overlap
    RING_LEN: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    # See `paging_arguments`
    positions_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    # Constants
    ENTRY_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,  # tokens in a tile
    BLOCK_D: tl.constexpr,  # ENTRY_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program stores the entry that its token completes, if any. Grid: (tokens,)."""
    NUM_VALUES: tl.constexpr = WINDOW // RATIO * ENTRY_DIM
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0)
    slot = tl.load(token_slots_ptr + token)
    position = tl.load(positions_ptr + token)
    if (slot < 0) | ((position + 1) % RATIO != 0):
        pdl_wait(USE_PDL)
        return
    source, row_position = find_row(rows_ptr, token, QUERY_LEN)
    window = (x_ptr, x_stride, ring_ptr, source, row_position, token - position)
    blocks_ptr = block_table_ptr + slot * block_table_stride
    address = entry_address(blocks_ptr, position // RATIO, slot >= 0, BLOCK_SIZE, RATIO)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < ENTRY_DIM
    norm_weight = tl.load(norm_weight_ptr + offs_d, mask_d, 0.0)
    cos, sin = load_tail_factors(cos_sin_ptr, position + 1 - RATIO, ENTRY_DIM, ROPE_DIM, BLOCK_D)
    pdl_wait(USE_PDL)

    # An online softmax in each channel.
    gate_max = tl.full((1, BLOCK_D), -1e30, tl.float32)
    weight_sum = tl.zeros((1, BLOCK_D), tl.float32)
    acc = tl.zeros((1, BLOCK_D), tl.float32)
    for start in range(0, WINDOW, BLOCK_T):
        offs_t = start + tl.arange(0, BLOCK_T)
        positions = position + 1 - WINDOW + offs_t
        input_ptrs = window_pointers(window, positions, RING_LEN, 2 * NUM_VALUES)
        columns = (offs_t // RATIO * ENTRY_DIM)[:, None] + offs_d
        mask = ((offs_t < WINDOW) & (positions >= 0))[:, None] & mask_d
        values = tl.load(input_ptrs[:, None] + columns, mask, 0.0).to(tl.float32)
        gates = tl.load(input_ptrs[:, None] + NUM_VALUES + columns, mask, 0.0).to(tl.float32)
        bias_ptrs = bias_ptr + (offs_t % RATIO * NUM_VALUES)[:, None] + columns
        gates += tl.load(bias_ptrs, mask, float("-inf"))

        new_max = tl.maximum(gate_max, tl.max(gates, 0, keep_dims=True))
        weights = tl.exp(gates - new_max)
        rescale = tl.exp(gate_max - new_max)
        weight_sum = weight_sum * rescale + tl.sum(weights, 0, keep_dims=True)
        acc = acc * rescale + tl.sum(weights * values, 0, keep_dims=True)
        gate_max = new_max

    pooled = acc / tl.where(mask_d, weight_sum, 1.0)
    normed = pooled * tl.rsqrt(tl.sum(pooled * pooled) / ENTRY_DIM + eps) * norm_weight
    entry = to_cache_dtype(rotate_pairs(normed, cos, sin), cache_ptr)
    tl.store(cache_ptr + address.to(tl.int64) * ENTRY_DIM + offs_d, entry, mask_d)
