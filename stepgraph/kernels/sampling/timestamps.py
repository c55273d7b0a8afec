"""Whisper's timestamp rules. `timestamps_reference` is the specification.

The kernel keeps no state: it reads what it needs from the slot's tokens. So a preempted or forked
sequence needs no work.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.sampling.timestamps_reference import TimestampIds


def mask_timestamps(
    scores: Tensor, draws: SampleRows, tokens: Tensor, starts: Tensor, ids: TimestampIds
) -> None:
    num_rows, vocab_size = scores.shape
    _mask_timestamps[(num_rows,)](
        logits_ptr=scores,
        slots_ptr=draws.slots,
        positions_ptr=draws.positions,
        tokens_ptr=tokens,
        starts_ptr=starts,
        logits_stride=scores.stride(0),
        tokens_stride=tokens.stride(0),
        EOS=ids.eos,
        FIRST_TIMESTAMP=ids.first_timestamp,
        LAST_INITIAL_TIMESTAMP=ids.last_initial_timestamp,
        VOCAB_SIZE=vocab_size,
        BLOCK_TOKENS=next_power_of_2(tokens.shape[1]),
        BLOCK_TIMESTAMPS=next_power_of_2(vocab_size - ids.first_timestamp),
        BLOCK_TEXT=8192,
        num_warps=8,
    )


@triton.jit
def _mask_timestamps(
    # Pointers
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows]
    positions_ptr: tl.tensor,  # [rows] position of the token to sample
    tokens_ptr: tl.tensor,  # [slots, max_model_len]
    starts_ptr: tl.tensor,  # [slots] position of the transcript's first token; -1 for no rules
    # Strides
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    # Constants
    EOS: tl.constexpr,
    FIRST_TIMESTAMP: tl.constexpr,
    LAST_INITIAL_TIMESTAMP: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,  # holds a whole sequence
    BLOCK_TIMESTAMPS: tl.constexpr,  # holds all timestamps
    BLOCK_TEXT: tl.constexpr,
) -> None:
    """One program masks one row. Grid: (rows,).

    The rules leave one range of text ids and one range of timestamps. The text is masked too if
    its likeliest token is less likely than the timestamps together.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    start = tl.load(starts_ptr + slot, slot >= 0, -1)
    position = tl.load(positions_ptr + row)
    if (start >= 0) & (position >= start):
        logits_ptr += row * logits_stride
        transcript_ptr = tokens_ptr + slot * tokens_stride + start
        length = position - start
        token_offs = tl.arange(0, BLOCK_TOKENS)
        # The latest timestamp, if there is one. A text id is below all that it is compared with.
        latest = tl.max(tl.load(transcript_ptr + token_offs, token_offs < length, 0))
        ends_in_timestamp = tl.load(transcript_ptr + length - 1, length >= 1, 0) >= FIRST_TIMESTAMP
        before_last = tl.load(transcript_ptr + length - 2, length >= 2, FIRST_TIMESTAMP)
        has_closed_segment = ends_in_timestamp & (before_last < FIRST_TIMESTAMP)
        has_opened_segment = ends_in_timestamp & (before_last >= FIRST_TIMESTAMP)

        timestamps_begin = tl.where(has_closed_segment, latest, latest + 1)
        timestamps_end = tl.where(length == 0, LAST_INITIAL_TIMESTAMP + 1, VOCAB_SIZE)
        timestamps_end = tl.where(has_opened_segment, 0, timestamps_end)
        timestamps = FIRST_TIMESTAMP + tl.arange(0, BLOCK_TIMESTAMPS)
        in_vocab = timestamps < VOCAB_SIZE
        is_allowed = (timestamps >= timestamps_begin) & (timestamps < timestamps_end)
        timestamp_logits = tl.load(logits_ptr + timestamps, in_vocab & is_allowed, float("-inf"))
        timestamps_lse = _logsumexp(timestamp_logits.to(tl.float32))
        tl.store(logits_ptr + timestamps, float("-inf"), in_vocab & ~is_allowed)

        no_timestamps = FIRST_TIMESTAMP - 1  # always masked, and so the end of the text ids
        text_begin = tl.where(has_closed_segment, EOS, 0)
        text_begin = tl.where(length == 0, no_timestamps, text_begin)
        text_max = tl.full((BLOCK_TEXT,), float("-inf"), tl.float32)
        for block_start in tl.static_range(0, FIRST_TIMESTAMP, BLOCK_TEXT):
            offs = block_start + tl.arange(0, BLOCK_TEXT)
            is_text = (offs >= text_begin) & (offs < no_timestamps)
            text_logits = tl.load(logits_ptr + offs, is_text, float("-inf"))
            text_max = tl.maximum(text_max, text_logits.to(tl.float32))
        text_begin = tl.where(timestamps_lse > tl.max(text_max), no_timestamps, text_begin)

        for masked_start in range(0, text_begin, BLOCK_TEXT):
            masked = masked_start + tl.arange(0, BLOCK_TEXT)
            tl.store(logits_ptr + masked, float("-inf"), masked < text_begin)
        tl.store(logits_ptr + no_timestamps, float("-inf"))


@triton.jit
def _logsumexp(logits: tl.tensor) -> tl.tensor:
    """-inf if all of `logits` are."""
    row_max = tl.max(logits)
    shift = tl.where(row_max > float("-inf"), row_max, 0.0)
    # The sum is at least 1 unless all are masked.
    return row_max + tl.log(tl.maximum(tl.sum(tl.exp(logits - shift)), 1.0))
