"""Changing rows of scores in place. A program whose row wants no change ends at once."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Draws, History
from stepgraph.kernels.sampling.logit_ops_reference import BanTables, PenaltyTables

_TILE = 8192


def mask_tokens(scores: Tensor, draws: Draws, masks: Tensor, mask_of: Tensor) -> None:
    rows, vocab_size = scores.shape
    _mask_tokens[(rows, triton.cdiv(vocab_size, _TILE))](
        scores, draws.slots, masks, mask_of, scores.stride(0), masks.stride(0),
        WIDTH=draws.width, VOCAB=vocab_size, TILE=_TILE, num_warps=8,
    )  # fmt: skip


def add_bias(scores: Tensor, draws: Draws, count: Tensor, ids: Tensor, biases: Tensor) -> None:
    _add_bias[(len(scores),)](
        scores, draws.slots, count, ids, biases, scores.stride(0), ids.stride(0), TILE=512
    )


def penalize(scores: Tensor, draws: Draws, history: History, tables: PenaltyTables) -> None:
    rows, vocab_size = scores.shape
    _penalize[(rows, triton.cdiv(vocab_size, _TILE // 2))](
        scores, draws.slots, draws.positions, history.tokens, history.prompt_length,
        tables.strengths, tables.first_draw, tables.counts,
        scores.stride(0), history.tokens.stride(0), tables.counts.stride(0),
        WIDTH=draws.width, VOCAB=vocab_size, TILE=_TILE // 2, num_warps=8,
    )  # fmt: skip


def count_tokens(draws: Draws, history: History, tables: PenaltyTables) -> None:
    _count_tokens[(len(draws.slots),)](
        draws.slots, draws.positions, history.tokens, tables.first_draw, tables.counts,
        history.tokens.stride(0), tables.counts.stride(0), num_warps=1,
    )  # fmt: skip


def ban_tokens(scores: Tensor, draws: Draws, history: History, tables: BanTables) -> None:
    _ban_tokens[(len(scores),)](
        scores, draws.slots, draws.positions, history.tokens, history.prompt_length, tables.header,
        tables.rules, scores.stride(0), history.tokens.stride(0), tables.rules.stride(0), TILE=512,
    )  # fmt: skip


def end_thinking(
    scores: Tensor, draws: Draws, tokens: Tensor, budget: Tensor, opening: Tensor, closing: Tensor
) -> None:
    _end_thinking[(len(scores),)](
        scores, draws.slots, draws.positions, tokens, budget, opening, closing,
        scores.stride(0), tokens.stride(0),
        OPENING=len(opening), CLOSING=len(closing), VOCAB=scores.shape[1], TILE=2048,
    )  # fmt: skip


@triton.jit
def _mask_tokens(
    scores: tl.tensor, slots: tl.tensor, masks: tl.tensor, mask_of: tl.tensor,
    row_stride: tl.tensor, mask_stride: tl.tensor, WIDTH: tl.constexpr, VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program masks one tile of one row."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    line = tl.load(mask_of + slot, slot >= 0, -1)
    if line >= 0:
        ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
        mask = masks + (line * WIDTH + row % WIDTH) * mask_stride
        word = tl.load(mask + ids // 32, ids < VOCAB, -1)
        tl.store(scores + row * row_stride + ids, float("-inf"), (word >> ids % 32 & 1) == 0)


@triton.jit
def _add_bias(
    scores: tl.tensor, slots: tl.tensor, counts: tl.tensor, ids: tl.tensor, biases: tl.tensor,
    row_stride: tl.tensor, slot_stride: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds one row's biases."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    count = tl.load(counts + slot, slot >= 0, 0)
    for start in range(0, count, TILE):
        index = start + tl.arange(0, TILE)
        cell = scores + row * row_stride + tl.load(ids + slot * slot_stride + index, index < count)
        bias = tl.load(biases + slot * slot_stride + index, index < count)
        tl.store(cell, tl.load(cell, index < count) + bias, index < count)


@triton.jit
def _penalize(
    scores: tl.tensor, slots: tl.tensor, positions: tl.tensor, history: tl.tensor,
    prompt_length: tl.tensor, strengths: tl.tensor, first_draw: tl.tensor, counts: tl.tensor,
    row_stride: tl.tensor, history_stride: tl.tensor, counts_stride: tl.tensor,
    WIDTH: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program applies the counts of one tile of one row's vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    first = tl.load(first_draw + slot, slot >= 0, 0)
    if first > 0:
        position, ids = tl.load(positions + row), tl.program_id(1) * TILE + tl.arange(0, TILE)
        history += slot * history_stride
        counts += slot * counts_stride
        if position == first:
            tl.store(counts + ids, 0, ids < VOCAB)
            tl.debug_barrier()
            prompt = tl.load(prompt_length + slot)
            has_ids = tl.load(strengths + 4 * slot + 3).to(tl.int32)
            for start in range(0, position, TILE):
                index = start + tl.arange(0, TILE)
                token = tl.load(history + index, index < position, 0)
                ours = (index < position) & (token // TILE == tl.program_id(1))
                tl.atomic_or(counts + token, has_ids, ours & (index < prompt), sem="relaxed")
                tl.atomic_add(counts + token, 2, ours & (index >= prompt), sem="relaxed")
            tl.debug_barrier()
        count = tl.load(counts + ids, ids < VOCAB, 0, cache_modifier=".cg")
        for back in tl.static_range(1, WIDTH):
            draft = tl.load(history + position - back, back <= row % WIDTH, -1)
            count += tl.where(ids == draft, 2, 0)

        cell, times = scores + row * row_stride + ids, (count >> 1).to(tl.float32)
        score, repetition = tl.load(cell, count > 0, 0.0), tl.load(strengths + 4 * slot)
        score *= tl.where(score > 0, 1 / repetition, repetition)
        score -= tl.load(strengths + 4 * slot + 1) * times
        score -= tl.load(strengths + 4 * slot + 2) * tl.minimum(times, 1.0)
        tl.store(cell, score, count > 0)


@triton.jit
def _count_tokens(
    slots: tl.tensor, positions: tl.tensor, history: tl.tensor, first_draw: tl.tensor,
    counts: tl.tensor, history_stride: tl.tensor, counts_stride: tl.tensor,
) -> None:  # fmt: skip
    """One program counts one row's token."""
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    if tl.load(first_draw + slot, slot >= 0, 0) > 0:
        token = tl.load(history + slot * history_stride + tl.load(positions + row))
        tl.atomic_add(counts + slot * counts_stride + token, 2, sem="relaxed")


@triton.jit
def _ban_tokens(
    scores: tl.tensor, slots: tl.tensor, positions: tl.tensor, history: tl.tensor,
    prompt_length: tl.tensor, header: tl.tensor, rules: tl.tensor,
    row_stride: tl.tensor, history_stride: tl.tensor, rules_stride: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program holds all of one row's rules against the end of its output."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    count = tl.load(header + 3 * slot, slot >= 0, 0)
    if count > 0:
        position = tl.load(positions + row)
        produced = position - tl.load(prompt_length + slot)
        lapsed = tl.load(header + 3 * slot + 1, position >= tl.load(header + 3 * slot + 2), 0)
        rules += slot * rules_stride
        for start in range(lapsed, count, TILE):
            rule = start + tl.arange(0, TILE)
            last = tl.load(rules + rule + 1, rule < count, 1) - 1
            before = last - tl.load(rules + rule, rule < count, 0)
            holds = (rule < count) & (before <= produced)
            for back in range(1, 1 + tl.max(tl.where(holds, before, 0))):
                seen = tl.load(history + slot * history_stride + position - back)
                wanted = tl.load(rules + last - back, holds & (before >= back), 0)
                holds &= (before < back) | (wanted == seen)
            token = tl.load(rules + last, holds, 0)
            tl.store(scores + row * row_stride + token, float("-inf"), holds)


@triton.jit
def _end_thinking(
    scores: tl.tensor, slots: tl.tensor, positions: tl.tensor, history: tl.tensor,
    budgets: tl.tensor, opening: tl.tensor, closing: tl.tensor, row_stride: tl.tensor,
    history_stride: tl.tensor, OPENING: tl.constexpr, CLOSING: tl.constexpr, VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one row's history backwards, as far as its last marker."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    budget = tl.load(budgets + slot, slot >= 0, -1)
    if budget >= 0:
        position = tl.load(positions + row)
        history += slot * history_stride
        opened, closed, end = 0, 0, position
        while (end > 0) & (opened + closed == 0):
            ends = end - tl.arange(0, TILE)
            opened = tl.max(tl.where(_ends_with(history, ends, opening, OPENING), ends, 0))
            closed = tl.max(tl.where(_ends_with(history, ends, closing, CLOSING), ends, 0))
            end -= TILE
        if (opened > closed) & (position - opened >= budget):
            written = 0
            for length in tl.static_range(1, CLOSING):
                begun = _ends_with(history + opened, position - opened, closing, length)
                written = tl.where(begun, length, written)
            forced = tl.load(closing + written)
            for start in range(0, VOCAB, TILE):
                ids = start + tl.arange(0, TILE)
                score = tl.where(ids == forced, 0.0, float("-inf"))
                tl.store(scores + row * row_stride + ids, score, ids < VOCAB)


@triton.jit
def _ends_with(
    tokens: tl.tensor, end: tl.tensor, marker: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    matches = end >= LENGTH
    for index in tl.static_range(LENGTH):
        matches &= tl.load(tokens + end - LENGTH + index, matches, -1) == tl.load(marker + index)
    return matches
