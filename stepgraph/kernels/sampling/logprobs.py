"""Logprobs, ranks and top-k alternatives in one pass over the logits, with no log-softmax or sort.

The first kernel reads each tile of the vocabulary once. It leaves the tile's softmax statistics,
the maximum of each group of `GROUP_SIZE` adjacent tokens, and how many tokens outrank each
*target*: the sampled token, and any tokens that the request lists.

The second kernel merges the statistics into the row's LSE and sums the counts into ranks. It then
extracts the top tokens one by one: the highest group maximum names the only group to read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.sampling.logprobs_reference import LogprobQuery

_BLOCK_SIZE = 4096
_GROUP_SIZE = 128

# Softmax statistics of a tile.
_TILE_MAX = tl.constexpr(0)
_TILE_SUM = tl.constexpr(1)
_STAT_FIELDS = tl.constexpr(2)

# An entry of the output.
_ENTRY_TOKEN_ID = tl.constexpr(0)
_ENTRY_LOGPROB = tl.constexpr(1)
_ENTRY_RANK = tl.constexpr(2)
_ENTRY_FIELDS = tl.constexpr(3)


def rank_tokens(
    logits: Tensor, draws: SampleRows, tokens: Tensor, query: LogprobQuery, entries: Tensor
) -> None:
    """Write each row's logprob entries. `logprobs_reference.rank_tokens` is the specification."""
    num_rows, vocab_size = logits.shape
    num_entries = entries.shape[1]
    num_tiles = cdiv(vocab_size, _BLOCK_SIZE)
    num_groups = num_tiles * _BLOCK_SIZE // _GROUP_SIZE
    max_targets = 1 if query.listed is None else num_entries
    group_max = logits.new_empty((num_rows, num_groups), dtype=torch.float32)
    tile_stats = group_max.new_empty((num_rows, num_tiles, 2))
    rank_counts = entries.new_empty((num_rows, max_targets, num_tiles))
    common_arguments = {
        "logits_ptr": logits,
        "slots_ptr": draws.slots,
        "positions_ptr": draws.positions,
        "tokens_ptr": tokens,
        "num_logprobs_ptr": query.count,
        "listed_ptr": query.listed,
        "temperature_ptr": query.temperature,
        "cutoff_ptr": query.cutoff,
        "group_max_ptr": group_max,
        "tile_stats_ptr": tile_stats,
        "rank_counts_ptr": rank_counts,
        "num_entries": num_entries,
        "rank_counts_stride": rank_counts.stride(0),
        "logits_stride": logits.stride(0),
        "tokens_stride": tokens.stride(0),
        "listed_stride": 0 if query.listed is None else query.listed.stride(0),
        "VOCAB_SIZE": vocab_size,
        "BLOCK_SIZE": _BLOCK_SIZE,
        "GROUP_SIZE": _GROUP_SIZE,
    }
    _logprob_tile_stats[(num_rows, num_tiles)](**common_arguments)
    _write_logprobs[(num_rows,)](
        **common_arguments,
        entries_ptr=entries,
        PADDED_TILES=next_power_of_2(num_tiles),
        NORMALIZE=query.normalize,
    )


@triton.jit(do_not_specialize=["num_entries", "rank_counts_stride"])
def _logprob_tile_stats(
    # Inputs
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows] -1 skips the row
    positions_ptr: tl.tensor,  # [rows] position of the sampled token
    tokens_ptr: tl.tensor,  # [slots, max_model_len]
    num_logprobs_ptr: tl.tensor,  # [slots] alternatives to report; -1 skips the slot
    listed_ptr: tl.tensor,  # [slots, limit] their ids, or -1 first for the top ones; or None
    temperature_ptr: tl.tensor,  # [slots] or None
    cutoff_ptr: tl.tensor,  # [rows] lower logits count as -inf; or None
    # Outputs
    group_max_ptr: tl.tensor,  # [rows, groups]
    tile_stats_ptr: tl.tensor,  # [rows, tiles, _STAT_FIELDS] max, and sum of exp(logit - max)
    rank_counts_ptr: tl.tensor,  # [rows, targets, tiles] tokens that outrank the target
    # Scalars
    num_entries: tl.tensor,  # room in a row of the output: the sampled token and alternatives
    # Strides
    rank_counts_stride: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    listed_stride: tl.tensor,
    # Constants
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """One program computes the partial results of one tile of one row. Grid: (rows, tiles)."""
    GROUPS_PER_TILE: tl.constexpr = BLOCK_SIZE // GROUP_SIZE
    row = tl.program_id(0)
    tile = tl.program_id(1)
    num_tiles = tl.num_programs(1)
    slot = tl.load(slots_ptr + row)
    num_logprobs = tl.minimum(tl.load(num_logprobs_ptr + slot, slot >= 0, -1), num_entries - 1)
    if num_logprobs >= 0:
        logits_ptr += row.to(tl.int64) * logits_stride
        cutoff, temperature = _load_cutoff_and_temperature(cutoff_ptr, temperature_ptr, row, slot)
        groups = tile * GROUPS_PER_TILE + tl.arange(0, GROUPS_PER_TILE)
        offs = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        logits = _load_logits(logits_ptr, offs, cutoff, VOCAB_SIZE)
        group_max = tl.max(logits, 1)
        tl.store(group_max_ptr + row * num_tiles * GROUPS_PER_TILE + groups, group_max)
        tile_max = tl.maximum(tl.max(group_max), -3e38)  # finite, since -inf - -inf is NaN
        stats_ptr = tile_stats_ptr + (row * num_tiles + tile) * _STAT_FIELDS
        tl.store(stats_ptr + _TILE_MAX, tile_max)
        tl.store(stats_ptr + _TILE_SUM, tl.sum(tl.exp((logits - tile_max) * (1 / temperature))))

        sampled = tl.load(tokens_ptr + slot * tokens_stride + tl.load(positions_ptr + row))
        for entry in range(1 + _num_listed(listed_ptr, slot, listed_stride, num_logprobs)):
            target = _target_token(sampled, listed_ptr, slot, listed_stride, entry)
            target_logit = _load_logits(logits_ptr, target, cutoff, VOCAB_SIZE)
            outranks = (logits > target_logit) | ((logits == target_logit) & (offs < target))
            count_ptr = rank_counts_ptr + row * rank_counts_stride + entry * num_tiles + tile
            tl.store(count_ptr, tl.sum(outranks.to(tl.int32)))


@triton.jit(do_not_specialize=["num_entries", "rank_counts_stride"])
def _write_logprobs(
    # Inputs, as in `_logprob_tile_stats`
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows]
    positions_ptr: tl.tensor,  # [rows]
    tokens_ptr: tl.tensor,  # [slots, max_model_len]
    num_logprobs_ptr: tl.tensor,  # [slots]
    listed_ptr: tl.tensor,  # [slots, limit] or None
    temperature_ptr: tl.tensor,  # [slots] or None
    cutoff_ptr: tl.tensor,  # [rows] or None
    # Partial results from `_logprob_tile_stats`
    group_max_ptr: tl.tensor,  # [rows, groups]
    tile_stats_ptr: tl.tensor,  # [rows, tiles, _STAT_FIELDS]
    rank_counts_ptr: tl.tensor,  # [rows, targets, tiles]
    # Scalars
    num_entries: tl.tensor,
    # Strides
    rank_counts_stride: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    listed_stride: tl.tensor,
    # Output
    entries_ptr: tl.tensor,  # [rows, num_entries, _ENTRY_FIELDS] int32; the sampled token first
    # Constants
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_TILES: tl.constexpr,  # the number of tiles rounded up to a power of two
    NORMALIZE: tl.constexpr,  # False reports logits in place of logprobs
) -> None:
    """One program merges one row's tiles and writes its entries. Grid: (rows,)."""
    NUM_TILES: tl.constexpr = (VOCAB_SIZE + BLOCK_SIZE - 1) // BLOCK_SIZE
    NUM_GROUPS: tl.constexpr = (VOCAB_SIZE + GROUP_SIZE - 1) // GROUP_SIZE
    GROUPS_PER_TILE: tl.constexpr = BLOCK_SIZE // GROUP_SIZE
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row)
    num_logprobs = tl.minimum(tl.load(num_logprobs_ptr + slot, slot >= 0, -1), num_entries - 1)
    if num_logprobs >= 0:
        logits_ptr += row.to(tl.int64) * logits_stride
        entries_ptr += row.to(tl.int64) * num_entries * _ENTRY_FIELDS
        cutoff, temperature = _load_cutoff_and_temperature(cutoff_ptr, temperature_ptr, row, slot)
        tiles = tl.arange(0, PADDED_TILES)

        # The LSE, in two parts: logprob = (logit - row_max) / temperature - log_row_sum.
        row_max = 0.0
        log_row_sum = 0.0
        if NORMALIZE:
            stats_ptrs = tile_stats_ptr + (row * NUM_TILES + tiles) * _STAT_FIELDS
            tile_max = tl.load(stats_ptrs + _TILE_MAX, tiles < NUM_TILES, -3e38)
            tile_sum = tl.load(stats_ptrs + _TILE_SUM, tiles < NUM_TILES, 0.0)
            row_max = tl.max(tile_max)
            rescale = tl.exp((tile_max - row_max) / temperature)
            log_row_sum = tl.log(tl.sum(tile_sum * rescale))

        # The sampled token and the listed ones.
        sampled = tl.load(tokens_ptr + slot * tokens_stride + tl.load(positions_ptr + row))
        num_listed = _num_listed(listed_ptr, slot, listed_stride, num_logprobs)
        for entry in range(1 + num_listed):
            target = _target_token(sampled, listed_ptr, slot, listed_stride, entry)
            count_ptrs = rank_counts_ptr + row * rank_counts_stride + entry * NUM_TILES + tiles
            counts = tl.load(count_ptrs, tiles < NUM_TILES, 0)
            target_logit = _load_logits(logits_ptr, target, cutoff, VOCAB_SIZE)
            logprob = (target_logit - row_max) / temperature - log_row_sum
            _store_entry(entries_ptr + entry * _ENTRY_FIELDS, target, logprob, 1 + tl.sum(counts))

        # The top tokens, by falling logit and then by rising id.
        groups = tl.arange(0, PADDED_TILES * GROUPS_PER_TILE)
        has_tokens_left = groups < NUM_GROUPS
        group_max_ptrs = group_max_ptr + row * NUM_TILES * GROUPS_PER_TILE + groups
        group_max = tl.load(group_max_ptrs, has_tokens_left, float("-inf"))
        previous_logit = float("inf")
        token = -1
        for rank in range(1, 1 + num_logprobs - num_listed):
            logit = tl.max(group_max)
            group = tl.min(tl.where(has_tokens_left & (group_max == logit), groups, NUM_GROUPS - 1))
            offs = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
            logits = _load_logits(logits_ptr, offs, cutoff, VOCAB_SIZE)
            # In a tie with the previous token, the ids up to that one are already written.
            unwritten = offs > tl.where(logit < previous_logit, -1, token)
            token = tl.min(tl.where(unwritten & (logits == logit), offs, VOCAB_SIZE - 1))
            previous_logit = logit
            entry_ptr = entries_ptr + rank * _ENTRY_FIELDS
            _store_entry(entry_ptr, token, (logit - row_max) / temperature - log_row_sum, rank)
            # Lower the group's maximum to that of the tokens that it has left.
            is_left = (logits < logit) | ((logits == logit) & (offs > token))
            is_left &= offs < VOCAB_SIZE
            group_max = tl.where(
                groups == group, tl.max(tl.where(is_left, logits, float("-inf"))), group_max
            )
            emptied_group = tl.where(tl.max(is_left.to(tl.int32)) > 0, -1, group)
            has_tokens_left &= groups != emptied_group


@triton.jit
def _load_cutoff_and_temperature(
    cutoff_ptr: tl.tensor, temperature_ptr: tl.tensor, row: tl.tensor, slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """They default to -inf and 1. A greedy request's temperature counts as 1."""
    cutoff = float("-inf")
    temperature = 1.0
    if cutoff_ptr is not None:
        cutoff = tl.load(cutoff_ptr + row)
    if temperature_ptr is not None:
        temperature = tl.load(temperature_ptr + slot)
        temperature = tl.where(temperature > 0, temperature, 1.0)
    return cutoff, temperature


@triton.jit
def _load_logits(
    logits_ptr: tl.tensor, offs: tl.tensor, cutoff: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """As float32, with -inf below the cutoff and past the vocabulary."""
    logits = tl.load(logits_ptr + offs, offs < VOCAB_SIZE, float("-inf")).to(tl.float32)
    return tl.where(logits < cutoff, float("-inf"), logits)


@triton.jit
def _num_listed(
    listed_ptr: tl.tensor, slot: tl.tensor, listed_stride: tl.tensor, num_logprobs: tl.tensor
) -> tl.tensor:
    """`num_logprobs` if the slot lists its alternatives, and 0 if it wants the top ones."""
    num_listed = 0
    if listed_ptr is not None:
        num_listed = tl.where(tl.load(listed_ptr + slot * listed_stride) >= 0, num_logprobs, 0)
    return num_listed


@triton.jit
def _target_token(
    sampled: tl.tensor,
    listed_ptr: tl.tensor,
    slot: tl.tensor,
    listed_stride: tl.tensor,
    entry: tl.tensor,
) -> tl.tensor:
    """Entry 0 is the sampled token, and the listed tokens follow."""
    target = sampled
    if listed_ptr is not None:
        target = tl.load(listed_ptr + slot * listed_stride + entry - 1, entry > 0, sampled)
    return target


@triton.jit
def _store_entry(
    entry_ptr: tl.tensor, token: tl.tensor, logprob: tl.tensor, rank: tl.tensor
) -> None:
    tl.store(entry_ptr + _ENTRY_TOKEN_ID, token)
    tl.store(entry_ptr + _ENTRY_LOGPROB, logprob.to(tl.int32, bitcast=True))
    tl.store(entry_ptr + _ENTRY_RANK, rank)
