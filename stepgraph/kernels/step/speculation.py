"""Speculative decoding: building a verify step's inputs, and rejection sampling of its drafts.

A verify row is a sequence's newest token and then its drafts, padded to the step's query length.
The target model samples a token at each of these draft positions, with noise that depends only on
the seed, the position and the token id. Rejection sampling then needs no probabilities: a draft is
accepted if it equals the token sampled for its position. `speculation_reference.py` says why that
is exact, and describes the arguments.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.work_lists import target_num_splits_of
from stepgraph.kernels.batch import Batch, SampleRows, SlotState
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.step.fields import (
    ROW_FIRST_TOKEN,
    ROW_QUERY_LEN,
    ROW_SEQ_LEN,
    ROW_SLOT,
    ROW_STRIDE,
    SCHEDULE_QUERY_LEN,
    SCHEDULE_SLOT,
    schedule_field,
)
from stepgraph.kernels.step.speculation_reference import REJECTED, UNDRAFTED, QueryRange
from stepgraph.kernels.step.work_items import count_kv_splits, write_decode_items

MAX_QUERY_LEN = tl.constexpr(32)
"""The most tokens in a verify row: one for each thread of a warp."""


def prepare_spans(
    schedule: Tensor,
    state: SlotState,
    span: QueryRange,
    tokens: Tensor,
    batch: Batch,
    draws: SampleRows,
) -> None:
    _prepare_verify_inputs[(len(batch.rows),)](
        schedule_ptr=schedule,
        history_ptr=state.tokens,
        computed_ptr=state.computed,
        prefix_rows_ptr=batch.prefix_rows if batch.shares_prefixes else None,
        input_ids_ptr=tokens,
        positions_ptr=batch.positions,
        token_slots_ptr=batch.owners,
        rows_ptr=batch.rows,
        decode_work_ptr=batch.decode_work,
        sample_slots_ptr=draws.slots,
        sample_positions_ptr=draws.positions,
        shift=span.shift,
        lookahead=span.lookahead,
        draft_index=span.draft,
        step_query_len=batch.width,
        samples_per_row=draws.width,
        target_num_splits=target_num_splits_of(batch),
        history_stride=state.tokens.stride(0),
        decode_work_stride=batch.decode_work.stride(0),
        MAX_ROWS=next_power_of_2(len(state.length)),
        BLOCK=512,
    )


def accept_drafts(
    state: SlotState, rows: Tensor, tokens: Tensor, draws: SampleRows, sampled: Tensor, last: Tensor
) -> None:
    _accept_drafts[(len(rows),)](
        history_ptr=state.tokens,
        length_ptr=state.length,
        computed_ptr=state.computed,
        rows_ptr=rows,
        input_ids_ptr=tokens,
        sample_slots_ptr=draws.slots,
        sampled_ptr=sampled,
        last_token_ptr=last,
        history_stride=state.tokens.stride(0),
        QUERY_LEN=draws.width,
        REJECTED=REJECTED,
        UNDRAFTED=UNDRAFTED,
        num_warps=1,
    )


@triton.jit(
    do_not_specialize=[
        "shift",
        "lookahead",
        "draft_index",
        "step_query_len",
        "samples_per_row",
        "target_num_splits",
    ]
)
def _prepare_verify_inputs(
    # Inputs
    schedule_ptr: tl.tensor,  # [1 + max rows, 2] the row count, then each `ScheduleEntry`
    history_ptr: tl.tensor,  # [slots, history_stride] each sequence's token ids, then its drafts
    computed_ptr: tl.tensor,  # [slots] tokens in the KV cache
    prefix_rows_ptr: tl.tensor,  # [num_rows, 4] each `PrefixRow`; None if the step cannot share
    # Outputs
    input_ids_ptr: tl.tensor,  # [num_rows * step_query_len]
    positions_ptr: tl.tensor,  # like input_ids_ptr
    token_slots_ptr: tl.tensor,  # like input_ids_ptr; -1 for padding
    rows_ptr: tl.tensor,  # [num_rows, 4] each `Row`
    decode_work_ptr: tl.tensor,  # the item count, then each `DecodeItem`
    sample_slots_ptr: tl.tensor,  # [num_rows * samples_per_row] -1 where nothing is sampled
    sample_positions_ptr: tl.tensor,  # like sample_slots_ptr
    # Scalars
    shift: tl.tensor,  # from the newest known token's position to the row's first
    lookahead: tl.tensor,  # from a position to the one whose token id is its input
    draft_index: tl.tensor,  # the draft that a drafter's forward produces; -1 when verifying
    step_query_len: tl.tensor,  # tokens in each row, padding included
    samples_per_row: tl.tensor,  # so many of a row's last tokens are sampled from
    target_num_splits: tl.tensor,
    # Strides
    history_stride: tl.tensor,
    decode_work_stride: tl.tensor,
    # Constants
    MAX_ROWS: tl.constexpr,  # the number of slots, padded to a power of two
    BLOCK: tl.constexpr,  # at least a row's number of KV splits
) -> None:
    """One program writes one row's tokens and decode work items.

    Grid: (rows,). Each program reads the whole schedule, since KV splits depend on all the rows.
    """
    row = tl.program_id(0)
    all_rows = tl.arange(0, MAX_ROWS)
    is_scheduled = all_rows < tl.load(schedule_ptr)
    slots = tl.load(schedule_field(schedule_ptr, all_rows, SCHEDULE_SLOT), is_scheduled, 0)
    query_lens = tl.load(
        schedule_field(schedule_ptr, all_rows, SCHEDULE_QUERY_LEN), is_scheduled, 0
    )
    # A drafter's forward runs only the rows that are to get this draft, each at the full length.
    query_lens = tl.where(
        draft_index < 0, query_lens, tl.where(query_lens > draft_index + 1, step_query_len, 0)
    )
    # Up to and including each row's first token.
    seq_lens = tl.where(
        query_lens > 0, tl.load(computed_ptr + slots, is_scheduled, 0) + shift + 1, 0
    )
    splits_per_row = count_kv_splits(seq_lens, prefix_rows_ptr, target_num_splits)
    if row == 0:
        tl.store(decode_work_ptr, tl.sum(splits_per_row))

    is_own_row = (all_rows == row) & (query_lens > 0)
    slot = tl.sum(tl.where(is_own_row, slots, 0))
    query_len = tl.sum(tl.where(is_own_row, query_lens, 0))
    seq_len = tl.sum(tl.where(is_own_row, seq_lens, 0))
    first_token = row * step_query_len
    kv_end = tl.maximum(seq_len - 1, 0) + query_len
    row_ptr = rows_ptr + row * ROW_STRIDE
    tl.store(row_ptr + ROW_SLOT, slot)
    tl.store(row_ptr + ROW_FIRST_TOKEN, tl.where(query_len > 0, first_token, 0))
    tl.store(row_ptr + ROW_QUERY_LEN, query_len)
    tl.store(row_ptr + ROW_SEQ_LEN, kv_end)

    offs = tl.arange(0, MAX_QUERY_LEN)
    is_token = offs < query_len  # and not padding
    position = seq_len - 1 + offs
    token_id = tl.load(history_ptr + slot * history_stride + position + lookahead, is_token, 0)
    tl.store(input_ids_ptr + first_token + offs, token_id, offs < step_query_len)
    tl.store(
        positions_ptr + first_token + offs, tl.where(is_token, position, 0), offs < step_query_len
    )
    tl.store(
        token_slots_ptr + first_token + offs, tl.where(is_token, slot, -1), offs < step_query_len
    )

    sample_index = (row + 1) * samples_per_row - step_query_len + offs
    is_sampled = (offs >= step_query_len - samples_per_row) & (offs < step_query_len)
    tl.store(sample_slots_ptr + sample_index, tl.where(is_token, slot, -1), is_sampled)
    tl.store(
        sample_positions_ptr + sample_index,
        tl.where(is_token, position + 1 + lookahead, 0),
        is_sampled,
    )
    if query_len > 0:
        write_decode_items(
            decode_work_ptr,
            decode_work_stride,
            splits_per_row,
            prefix_rows_ptr,
            row,
            first_token,
            slot,
            seq_len,
            kv_end,
            BLOCK,
        )


@triton.jit
def _accept_drafts(
    # The state to update
    history_ptr: tl.tensor,  # [slots, history_stride] each sequence's token ids
    length_ptr: tl.tensor,  # [slots] how many are known
    computed_ptr: tl.tensor,  # [slots] how many are in the KV cache
    # The step
    rows_ptr: tl.tensor,  # [num_rows, 4] each `Row`
    input_ids_ptr: tl.tensor,  # [num_rows * QUERY_LEN] a row's newest token, then its drafts
    sample_slots_ptr: tl.tensor,  # [num_rows * QUERY_LEN] set to -1 where a sample is dropped
    sampled_ptr: tl.tensor,  # [num_rows * QUERY_LEN] the token sampled after each input; -1 failed
    last_token_ptr: tl.tensor,  # [num_rows] gets the index of the last kept sample
    # Strides
    history_stride: tl.tensor,
    # Constants
    QUERY_LEN: tl.constexpr,  # tokens in each row, padding included
    REJECTED: tl.constexpr,  # replaces a sample that follows a rejected draft
    UNDRAFTED: tl.constexpr,  # replaces a sample at a padding token
) -> None:
    """One program does the rejection sampling of one row, and appends the samples that it keeps.

    Grid: (rows,). Sample i is kept if the drafts at 1 to i each equal the sample before them.
    """
    row = tl.program_id(0)
    offs = tl.arange(0, MAX_QUERY_LEN)
    row_ptr = rows_ptr + row * ROW_STRIDE
    query_len = tl.load(row_ptr + ROW_QUERY_LEN)
    if query_len > 0:
        slot = tl.load(row_ptr + ROW_SLOT)
        length = tl.load(row_ptr + ROW_SEQ_LEN) - query_len + 1  # known tokens, without drafts
        token = row * QUERY_LEN + offs
        is_draft = (offs > 0) & (offs < query_len)
        sampled = tl.load(sampled_ptr + token, offs < query_len, -1)
        previous_sample = tl.load(sampled_ptr + token - 1, is_draft, -1)
        is_accepted = previous_sample == tl.load(input_ids_ptr + token, is_draft, 0)
        # A failed sample is kept only in a row without drafts: a draft's NaN can spread to it.
        can_keep = tl.where(
            offs == 0, (sampled >= 0) | (query_len == 1), (sampled >= 0) & is_accepted
        )
        num_kept = tl.min(tl.where(can_keep, QUERY_LEN, offs))
        tl.debug_barrier()  # all of the row's samples must be read before any is overwritten

        is_dropped = (offs >= num_kept) & (offs < QUERY_LEN)
        tl.store(sampled_ptr + token, tl.where(offs < query_len, REJECTED, UNDRAFTED), is_dropped)
        tl.store(sample_slots_ptr + token, -1, is_dropped)
        append_ptrs = history_ptr + slot * history_stride + length + offs
        tl.store(append_ptrs, tl.maximum(sampled, 0), offs < num_kept)
        tl.store(length_ptr + slot, length + num_kept)
        tl.store(computed_ptr + slot, length + num_kept - 1)
        tl.store(last_token_ptr + row, row * QUERY_LEN + tl.maximum(num_kept - 1, 0))
    else:
        tl.store(last_token_ptr + row, 0)
