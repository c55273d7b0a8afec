"""Repetition, frequency and presence penalties, and the per-slot token counts that they read.

Each kernel looks up its row's slot (-1 for a row that samples nothing), and exits at once if that
slot has no penalties. `penalties_reference` is the specification; `scores` are the logits.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import History, SampleRows
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.sampling.penalties_reference import PenaltyTables

_PENALTY_BLOCK_SIZE = 4096

# Columns of `PenaltyTables.strengths`.
_REPETITION = tl.constexpr(0)
_FREQUENCY = tl.constexpr(1)
_PRESENCE = tl.constexpr(2)
_PROMPT_HAS_IDS = tl.constexpr(3)
_PENALTY_FIELDS = tl.constexpr(4)


def penalize(scores: Tensor, draws: SampleRows, history: History, tables: PenaltyTables) -> None:
    num_rows, vocab_size = scores.shape
    _apply_penalties[(num_rows, cdiv(vocab_size, _PENALTY_BLOCK_SIZE))](
        logits_ptr=scores,
        slots_ptr=draws.slots,
        positions_ptr=draws.positions,
        tokens_ptr=history.tokens,
        prompt_len_ptr=history.prompt_length,
        penalties_ptr=tables.strengths,
        first_position_ptr=tables.first_draw,
        counts_ptr=tables.counts,
        logits_stride=scores.stride(0),
        tokens_stride=history.tokens.stride(0),
        counts_stride=tables.counts.stride(0),
        QUERY_LEN=draws.width,
        VOCAB_SIZE=vocab_size,
        BLOCK_SIZE=_PENALTY_BLOCK_SIZE,
        num_warps=8,
    )


@triton.jit
def _apply_penalties(
    # Pointers
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows]
    positions_ptr: tl.tensor,  # [rows] position of the token to sample
    tokens_ptr: tl.tensor,  # [slots, max_model_len] prompt, output and draft tokens
    prompt_len_ptr: tl.tensor,  # [slots]
    penalties_ptr: tl.tensor,  # [slots, _PENALTY_FIELDS]
    first_position_ptr: tl.tensor,  # [slots] of the first sample since admission; 0: no penalties
    counts_ptr: tl.tensor,  # [slots, VOCAB_SIZE] 2 * (count in the output) + (1 if in the prompt)
    # Strides
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    counts_stride: tl.tensor,
    # Constants
    QUERY_LEN: tl.constexpr,  # consecutive rows of one request: 1 + its draft tokens
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program applies the three penalties to one tile of one row. Grid: (rows, tiles).

    At a slot's first sample it rebuilds the tile's counts from the sequence's tokens. After that,
    `_count_sampled_tokens` keeps them current.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    first_position = tl.load(first_position_ptr + slot, slot >= 0, 0)
    if first_position > 0:
        position = tl.load(positions_ptr + row)
        offs = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        tokens_ptr += slot * tokens_stride
        counts_ptr += slot * counts_stride
        if position == first_position:
            tl.store(counts_ptr + offs, 0, offs < VOCAB_SIZE)
            tl.debug_barrier()
            prompt_len = tl.load(prompt_len_ptr + slot)
            has_ids = tl.load(penalties_ptr + slot * _PENALTY_FIELDS + _PROMPT_HAS_IDS).to(tl.int32)
            for start in range(0, position, BLOCK_SIZE):
                index = start + tl.arange(0, BLOCK_SIZE)
                token = tl.load(tokens_ptr + index, index < position, 0)
                mask = (index < position) & (token // BLOCK_SIZE == tl.program_id(1))
                tl.atomic_or(
                    counts_ptr + token, has_ids, mask & (index < prompt_len), sem="relaxed"
                )
                tl.atomic_add(counts_ptr + token, 2, mask & (index >= prompt_len), sem="relaxed")
            tl.debug_barrier()
        # ".cg" bypasses L1, which does not see the atomics above.
        counts = tl.load(counts_ptr + offs, offs < VOCAB_SIZE, 0, cache_modifier=".cg")
        # The draft tokens before this row count too, but are not stored: they may be rejected.
        for distance in tl.static_range(1, QUERY_LEN):
            draft = tl.load(tokens_ptr + position - distance, distance <= row % QUERY_LEN, -1)
            counts += tl.where(offs == draft, 2, 0)

        logit_ptrs = logits_ptr + row * logits_stride + offs
        output_counts = (counts >> 1).to(tl.float32)
        logits = tl.load(logit_ptrs, counts > 0, 0.0)
        slot_penalties_ptr = penalties_ptr + slot * _PENALTY_FIELDS
        repetition = tl.load(slot_penalties_ptr + _REPETITION)
        logits *= tl.where(logits > 0, 1 / repetition, repetition)
        logits -= tl.load(slot_penalties_ptr + _FREQUENCY) * output_counts
        logits -= tl.load(slot_penalties_ptr + _PRESENCE) * tl.minimum(output_counts, 1.0)
        tl.store(logit_ptrs, logits, counts > 0)


def count_tokens(draws: SampleRows, history: History, tables: PenaltyTables) -> None:
    _count_sampled_tokens[(len(draws.slots),)](
        slots_ptr=draws.slots,
        positions_ptr=draws.positions,
        tokens_ptr=history.tokens,
        first_position_ptr=tables.first_draw,
        counts_ptr=tables.counts,
        tokens_stride=history.tokens.stride(0),
        counts_stride=tables.counts.stride(0),
        num_warps=1,
    )


@triton.jit
def _count_sampled_tokens(
    # Pointers
    slots_ptr: tl.tensor,  # [rows] -1 for a row whose token was not accepted
    positions_ptr: tl.tensor,  # [rows] position of the sampled token
    tokens_ptr: tl.tensor,  # [slots, max_model_len]
    first_position_ptr: tl.tensor,  # [slots] 0: no penalties
    counts_ptr: tl.tensor,  # [slots, vocab] 2 * (count in the output) + (1 if in the prompt)
    # Strides
    tokens_stride: tl.tensor,
    counts_stride: tl.tensor,
) -> None:
    """One program adds one row's sampled token to its slot's counts. Grid: (rows,)."""
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    if tl.load(first_position_ptr + slot, slot >= 0, 0) > 0:
        token = tl.load(tokens_ptr + slot * tokens_stride + tl.load(positions_ptr + row))
        tl.atomic_add(counts_ptr + slot * counts_stride + token, 2, sem="relaxed")
