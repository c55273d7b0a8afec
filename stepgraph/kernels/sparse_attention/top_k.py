"""The indexer's top-k, by bisection on the bits of the k-th best score.

A program holds one tile of scores in registers. A longer row is first cut down to its candidates:
the maxima of its tiles' columns are distinct scores, so their k-th best bounds the cutoff.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.sparse_attention import tiles
from stepgraph.kernels.sparse_attention.calls import PagedEntries, Tokens
from stepgraph.kernels.sparse_attention.entries import entry_address, paging_arguments

_LOWEST = tl.constexpr(-(2**31))
"""Below every score: `sortable` never gives it."""


def select_top_k(
    scratch: Tensor, first_token: int, keys: PagedEntries, tokens: Tokens, selected: Tensor
) -> None:
    """Fill the rows of `selected` from `first_token` on.

    `scratch` is [num_tokens, 2, max_keys]: each token's scores, and room for their indices.
    """
    top_k = selected.shape[1]
    block_n, num_warps = tiles.for_top_k(top_k)
    _select_top_k[(len(scratch),)](
        scratch_ptr=scratch,
        selected_ptr=selected,
        first_token=first_token,
        max_keys=scratch.shape[2],
        TOP_K=top_k,
        BLOCK_K=next_power_of_2(top_k),
        BLOCK_N=block_n,
        num_warps=num_warps,
        **paging_arguments(keys, tokens),
        **pdl_options(),
    )


@triton.jit
def sortable(scores: tl.tensor) -> tl.tensor:
    """Float32 scores as int32 in the same order. Both zeros give 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["first_token"])
def _select_top_k(
    scratch_ptr: tl.tensor,  # [tokens of this pass, 2, max_keys]
    selected_ptr: tl.tensor,  # [num_tokens, TOP_K]
    first_token: tl.tensor,  # of this pass
    max_keys: tl.tensor,
    # See `paging_arguments`
    positions_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    # Constants
    TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,  # TOP_K, padded
    BLOCK_N: tl.constexpr,  # scores in a tile: at least TOP_K
    USE_PDL: tl.constexpr,
) -> None:
    """One program selects one token's entries. Grid: (tokens of this pass,)."""
    pdl_launch_dependents(USE_PDL)
    token = first_token + tl.program_id(0).to(tl.int64)
    slot = tl.load(token_slots_ptr + token)
    num_keys = (tl.load(positions_ptr + token) + 1) // RATIO
    pdl_wait(USE_PDL)
    if slot < 0:
        return

    out_ptr = selected_ptr + token * TOP_K
    offs_k = tl.arange(0, BLOCK_K)
    mask_k = offs_k < tl.minimum(num_keys, TOP_K)
    indices = offs_k
    if num_keys > TOP_K:
        scores_ptr = scratch_ptr + tl.program_id(0).to(tl.int64) * 2 * max_keys
        indices_ptr = scores_ptr + max_keys
        is_long = num_keys > BLOCK_N
        num_scores = num_keys
        if is_long:
            num_scores = _keep_candidates(scores_ptr, indices_ptr, num_keys, TOP_K, BLOCK_N)
        _store_best(scores_ptr, indices_ptr, is_long, num_scores, out_ptr, TOP_K, BLOCK_N)
        tl.debug_barrier()
        indices = tl.load(out_ptr + offs_k, mask_k, 0)
        tl.debug_barrier()
    blocks_ptr = block_table_ptr + slot * block_table_stride
    addresses = entry_address(blocks_ptr, indices, mask_k, BLOCK_SIZE, RATIO)
    tl.store(out_ptr + offs_k, addresses, mask_k)


@triton.jit
def _keep_candidates(
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    num_scores: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Move the scores that may be in the top-k to the front, with their indices, and count them."""
    offs_n = tl.arange(0, BLOCK_N)
    maxima = tl.full((BLOCK_N,), _LOWEST, tl.int32)
    for start in range(0, num_scores, BLOCK_N):
        maxima = tl.maximum(maxima, _load_tile(scores_ptr, start, num_scores, BLOCK_N))
    bound = _find_cutoff(maxima, scores_ptr, BLOCK_N, TOP_K, min(2 * TOP_K, BLOCK_N // 2))

    num_kept = 0
    for start in range(0, num_scores, BLOCK_N):
        scores = _load_tile(scores_ptr, start, num_scores, BLOCK_N)
        is_kept = (scores >= bound) & (scores != _LOWEST)
        targets = num_kept + tl.cumsum(is_kept.to(tl.int32)) - 1
        tl.debug_barrier()  # the stores may overwrite this tile
        tl.store(scores_ptr + targets, scores, is_kept)
        tl.store(indices_ptr + targets, start + offs_n, is_kept)
        num_kept += tl.sum(is_kept.to(tl.int32))
    tl.debug_barrier()
    return num_kept


@triton.jit
def _store_best(
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    has_indices: tl.tensor,  # otherwise a score's index is its offset
    num_scores: tl.tensor,
    out_ptr: tl.tensor,  # [TOP_K] gets the indices of the best scores, in order of index
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first_tile = _load_tile(scores_ptr, 0, num_scores, BLOCK_N)
    cutoff = _find_cutoff(first_tile, scores_ptr, num_scores, TOP_K, TOP_K)
    ties_left = TOP_K - _count_above(first_tile, scores_ptr, num_scores, cutoff)
    num_stored = 0
    for start in range(0, num_scores, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        scores = _load_tile(scores_ptr, start, num_scores, BLOCK_N)
        indices = tl.load(indices_ptr + offs_n, has_indices & (offs_n < num_scores), 0)
        is_above = scores > cutoff
        is_tie = (scores == cutoff) & (offs_n < num_scores)
        # One scan counts both, in the two halves of an int32.
        both = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)
        counts = tl.cumsum(both)
        targets = num_stored + (counts & 0xFFFF) + tl.minimum(counts >> 16, ties_left) - 1
        is_selected = is_above | (is_tie & (counts >> 16 <= ties_left))
        tl.store(out_ptr + targets, tl.where(has_indices, indices, offs_n), is_selected)
        total = tl.sum(both)
        num_ties = tl.minimum(total >> 16, ties_left)
        num_stored += (total & 0xFFFF) + num_ties
        ties_left -= num_ties


@triton.jit
def _find_cutoff(
    first_tile: tl.tensor,  # [BLOCK_N] the first scores. Any others are read from `scores_ptr`
    scores_ptr: tl.tensor,
    num_scores: tl.tensor,
    AT_LEAST: tl.constexpr,
    AT_MOST: tl.constexpr,
) -> tl.tensor:
    """A value that from AT_LEAST to AT_MOST scores reach. Only ties at it can make them more."""
    cutoff = tl.full((), _LOWEST, tl.int32)
    count = tl.full((), 0, tl.int32) + num_scores
    bit = tl.full((), 31, tl.int32)
    while (count > AT_MOST) & (bit >= 0):
        trial = cutoff ^ (1 << bit)  # the first trial clears the sign, and the others set a bit
        trial_count = _count_above(first_tile, scores_ptr, num_scores, trial - 1)
        cutoff = tl.where(trial_count >= AT_LEAST, trial, cutoff)
        count = tl.where(trial_count >= AT_LEAST, trial_count, count)
        bit -= 1
    return cutoff


@triton.jit
def _count_above(
    first_tile: tl.tensor, scores_ptr: tl.tensor, num_scores: tl.tensor, value: tl.tensor
) -> tl.tensor:
    BLOCK_N: tl.constexpr = first_tile.shape[0]
    counts = (first_tile > value).to(tl.int32)
    for start in range(BLOCK_N, num_scores, BLOCK_N):  # only if there are very many ties
        counts += (_load_tile(scores_ptr, start, num_scores, BLOCK_N) > value).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _load_tile(
    scores_ptr: tl.tensor, start: tl.tensor, num_scores: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    offs_n = start + tl.arange(0, BLOCK_N)
    return tl.load(scores_ptr + offs_n, offs_n < num_scores, _LOWEST)
