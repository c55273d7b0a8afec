"""Logprobs and ranks in one pass over the logits, without a log-softmax of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.sampling.logprobs_reference import LogprobQuery

_TILE = 4096
_GROUP = 128


def rank_tokens(
    logits: Tensor, draws: Draws, tokens: Tensor, query: LogprobQuery, entries: Tensor
) -> None:
    rows, vocab_size = logits.shape
    width, tiles = entries.shape[1], triton.cdiv(vocab_size, _TILE)
    peaks = logits.new_empty((rows, tiles * _TILE // _GROUP), dtype=torch.float32)
    masses = peaks.new_empty((rows, tiles, 2))
    ahead = entries.new_empty((rows, 1 if query.listed is None else width, tiles))
    shared = (
        logits, draws.slots, draws.positions, tokens, query.count, query.listed,
        query.temperature, query.cutoff, peaks, masses, ahead, width, ahead.stride(0),
        logits.stride(0), tokens.stride(0), 0 if query.listed is None else query.listed.stride(0),
    )  # fmt: skip
    _summarize_tile[(rows, tiles)](*shared, VOCAB=vocab_size, TILE=_TILE, GROUP=_GROUP)
    _write_entries[(rows,)](
        *shared, entries, VOCAB=vocab_size, TILE=_TILE, GROUP=_GROUP,
        PADDED_TILES=triton.next_power_of_2(tiles), NORMALIZE=query.normalize,
    )  # fmt: skip


@triton.jit(do_not_specialize=["width", "ahead_stride"])
def _summarize_tile(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, history: tl.tensor,
    counts: tl.tensor, listed: tl.tensor, temperature: tl.tensor, cutoff: tl.tensor,
    peaks: tl.tensor, masses: tl.tensor, ahead: tl.tensor, width: tl.tensor,
    ahead_stride: tl.tensor, row_stride: tl.tensor, history_stride: tl.tensor,
    listed_stride: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums up one tile: its groups' peaks, its mass, and who beats each named token."""
    row, tile, tiles = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots + row)
    count = tl.minimum(tl.load(counts + slot, slot >= 0, -1), width - 1)
    if count >= 0:
        logits += row.to(tl.int64) * row_stride
        floor, heat = _floor_and_heat(cutoff, temperature, row, slot)
        group = tile * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
        ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        score = _load_scores(logits, ids, floor, VOCAB)
        group_peak = tl.max(score, 1)
        tl.store(peaks + row * tiles * (TILE // GROUP) + group, group_peak)
        peak = tl.maximum(tl.max(group_peak), -3e38)
        tl.store(masses + (row * tiles + tile) * 2, peak)
        tl.store(masses + (row * tiles + tile) * 2 + 1, tl.sum(tl.exp((score - peak) * (1 / heat))))

        chosen = tl.load(history + slot * history_stride + tl.load(positions + row))
        for entry in range(1 + _listed_count(listed, slot, listed_stride, count)):
            token = _named_token(chosen, listed, slot, listed_stride, entry)
            own = _load_scores(logits, token, floor, VOCAB)
            beats = (score > own) | ((score == own) & (ids < token))
            tl.store(ahead + row * ahead_stride + entry * tiles + tile, tl.sum(beats.to(tl.int32)))


@triton.jit(do_not_specialize=["width", "ahead_stride"])
def _write_entries(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, history: tl.tensor,
    counts: tl.tensor, listed: tl.tensor, temperature: tl.tensor, cutoff: tl.tensor,
    peaks: tl.tensor, masses: tl.tensor, ahead: tl.tensor, width: tl.tensor,
    ahead_stride: tl.tensor, row_stride: tl.tensor, history_stride: tl.tensor,
    listed_stride: tl.tensor, entries: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr, GROUP: tl.constexpr, PADDED_TILES: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program finishes one row. Each next-best token costs a look at one group."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    count = tl.minimum(tl.load(counts + slot, slot >= 0, -1), width - 1)
    if count >= 0:
        logits += row.to(tl.int64) * row_stride
        entries += row.to(tl.int64) * width * 3
        floor, heat = _floor_and_heat(cutoff, temperature, row, slot)
        tile = tl.arange(0, PADDED_TILES)
        top, log_mass = 0.0, 0.0
        if NORMALIZE:
            tile_peak = tl.load(masses + (row * TILES + tile) * 2, tile < TILES, -3e38)
            tile_mass = tl.load(masses + (row * TILES + tile) * 2 + 1, tile < TILES, 0.0)
            top = tl.max(tile_peak)
            log_mass = tl.log(tl.sum(tile_mass * tl.exp((tile_peak - top) / heat)))

        chosen = tl.load(history + slot * history_stride + tl.load(positions + row))
        named = _listed_count(listed, slot, listed_stride, count)
        for entry in range(1 + named):
            token = _named_token(chosen, listed, slot, listed_stride, entry)
            beaten_by = tl.load(ahead + row * ahead_stride + entry * TILES + tile, tile < TILES, 0)
            own = (_load_scores(logits, token, floor, VOCAB) - top) / heat - log_mass
            _store_entry(entries + 3 * entry, token, own, 1 + tl.sum(beaten_by))

        group = tl.arange(0, PADDED_TILES * (TILE // GROUP))
        remains = group < GROUPS
        peak = tl.load(peaks + row * TILES * (TILE // GROUP) + group, remains, float("-inf"))
        previous, previous_id = float("inf"), -1
        for rank in range(1, 1 + count - named):
            best = tl.max(peak)
            home = tl.min(tl.where(remains & (peak == best), group, GROUPS - 1))
            ids = home * GROUP + tl.arange(0, GROUP)
            score = _load_scores(logits, ids, floor, VOCAB)
            unseen = ids > tl.where(best < previous, -1, previous_id)
            previous_id = tl.min(tl.where(unseen & (score == best), ids, VOCAB - 1))
            previous = best
            _store_entry(entries + 3 * rank, previous_id, (best - top) / heat - log_mass, rank)
            later = ((score < best) | ((score == best) & (ids > previous_id))) & (ids < VOCAB)
            peak = tl.where(group == home, tl.max(tl.where(later, score, float("-inf"))), peak)
            remains &= group != tl.where(tl.max(later.to(tl.int32)) > 0, -1, home)


@triton.jit
def _floor_and_heat(
    cutoff: tl.tensor, temperature: tl.tensor, row: tl.tensor, slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    floor, heat = float("-inf"), 1.0
    if cutoff is not None:
        floor = tl.load(cutoff + row)
    if temperature is not None:
        heat = tl.load(temperature + slot)
        heat = tl.where(heat > 0, heat, 1.0)
    return floor, heat


@triton.jit
def _load_scores(
    logits: tl.tensor, ids: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    score = tl.load(logits + ids, ids < VOCAB, float("-inf")).to(tl.float32)
    return tl.where(score < floor, float("-inf"), score)


@triton.jit
def _listed_count(
    listed: tl.tensor, slot: tl.tensor, stride: tl.tensor, count: tl.tensor
) -> tl.tensor:
    named = 0
    if listed is not None:
        named = tl.where(tl.load(listed + slot * stride) >= 0, count, 0)
    return named


@triton.jit
def _named_token(
    chosen: tl.tensor, listed: tl.tensor, slot: tl.tensor, stride: tl.tensor, entry: tl.tensor
) -> tl.tensor:
    if listed is not None:
        chosen = tl.load(listed + slot * stride + entry - 1, entry > 0, chosen)
    return chosen


@triton.jit
def _store_entry(entry: tl.tensor, token: tl.tensor, value: tl.tensor, rank: tl.tensor) -> None:
    tl.store(entry, token)
    tl.store(entry + 1, value.to(tl.int32, bitcast=True))
    tl.store(entry + 2, rank)
