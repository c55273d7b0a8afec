"""The kernels that keep the device's per-sequence state, so that a step needs no host round trip.

- `apply_writes` applies the host's changes to that state.
- `prepare_inputs` expands the schedule, a slot and a query length for each row, into the step's
  token ids, positions, rows and attention's work lists (`work_items.py`).
- `commit_step` appends the sampled tokens.

`inputs_reference.py` describes the arguments, and `batch.py` the fields of the tensors.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.work_lists import target_num_splits_of
from stepgraph.kernels.batch import Batch, SampleRows, SlotState
from stepgraph.kernels.host_math import cdiv, next_power_of_2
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
from stepgraph.kernels.step.work_items import (
    count_kv_splits,
    count_prefill_tiles,
    write_decode_items,
    write_prefill_items,
)

_WRITE_ADDRESS = tl.constexpr(0)
_WRITE_VALUE = tl.constexpr(1)
_WRITE_STRIDE = tl.constexpr(2)


def apply_writes(memory: Tensor, writes: Tensor) -> None:
    _apply_writes[(16,)](memory, writes, BLOCK=512)


def prepare_inputs(
    schedule: Tensor,
    state: SlotState,
    tokens: Tensor,
    batch: Batch,
    draws: SampleRows,
    last: Tensor,
) -> None:
    _prepare_inputs[(len(batch.rows) + 1,)](
        schedule_ptr=schedule,
        history_ptr=state.tokens,
        length_ptr=state.length,
        computed_ptr=state.computed,
        prefix_rows_ptr=batch.prefix_rows if batch.shares_prefixes else None,
        input_ids_ptr=tokens,
        positions_ptr=batch.positions,
        token_slots_ptr=batch.owners,
        rows_ptr=batch.rows,
        decode_work_ptr=batch.decode_work,
        prefill_work_ptr=batch.prefill_work,
        sample_slots_ptr=draws.slots,
        sample_positions_ptr=draws.positions,
        last_token_ptr=last,
        num_tokens=len(tokens),
        target_num_splits=target_num_splits_of(batch),
        history_stride=state.tokens.stride(0),
        decode_work_stride=batch.decode_work.stride(0),
        MAX_ROWS=next_power_of_2(len(state.length)),
        BLOCK=512,
    )


def commit_step(state: SlotState, rows: Tensor, draws: SampleRows, sampled: Tensor) -> None:
    _commit_step[(cdiv(len(rows), 128),)](
        history_ptr=state.tokens,
        length_ptr=state.length,
        computed_ptr=state.computed,
        rows_ptr=rows,
        sample_slots_ptr=draws.slots,
        sample_positions_ptr=draws.positions,
        sampled_ptr=sampled,
        num_rows=len(rows),
        history_stride=state.tokens.stride(0),
        BLOCK=128,
    )


@triton.jit
def _apply_writes(
    memory_ptr: tl.tensor,  # [size] the state that the host may change
    writes_ptr: tl.tensor,  # [1 + max_writes, 2] the write count, then (address, value) pairs
    BLOCK: tl.constexpr,
) -> None:
    """One program applies BLOCK writes at a time. The grid is fixed, and strides over the list."""
    num_writes = tl.load(writes_ptr)
    for start in range(tl.program_id(0) * BLOCK, num_writes, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        address_ptrs = writes_ptr + (_WRITE_STRIDE + _WRITE_ADDRESS) + index * _WRITE_STRIDE
        address = tl.load(address_ptrs, index < num_writes)
        value_ptrs = writes_ptr + (_WRITE_STRIDE + _WRITE_VALUE) + index * _WRITE_STRIDE
        value = tl.load(value_ptrs, index < num_writes)
        tl.store(memory_ptr + address, value, index < num_writes)


@triton.jit(do_not_specialize=["num_tokens", "target_num_splits"])
def _prepare_inputs(
    # Inputs
    schedule_ptr: tl.tensor,  # [1 + max rows, 2] the row count, then each `ScheduleEntry`
    history_ptr: tl.tensor,  # [slots, history_stride] each sequence's token ids
    length_ptr: tl.tensor,  # [slots] how many are known
    computed_ptr: tl.tensor,  # [slots] how many are in the KV cache
    prefix_rows_ptr: tl.tensor,  # [num_rows, 4] each `PrefixRow`; None if the step cannot share
    # Outputs
    input_ids_ptr: tl.tensor,  # [num_tokens]
    positions_ptr: tl.tensor,  # [num_tokens]
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 for padding
    rows_ptr: tl.tensor,  # [num_rows, 4] each `Row`
    decode_work_ptr: tl.tensor,  # the item count, then each `DecodeItem`
    prefill_work_ptr: tl.tensor,  # the item count, then each `PrefillItem`
    sample_slots_ptr: tl.tensor,  # [num_rows] -1 if the row samples nothing
    sample_positions_ptr: tl.tensor,  # [num_rows] the position of the token to sample
    last_token_ptr: tl.tensor,  # [num_rows] the index of the token whose logits are needed
    # Scalars
    num_tokens: tl.tensor,  # padding included
    target_num_splits: tl.tensor,
    # Strides
    history_stride: tl.tensor,
    decode_work_stride: tl.tensor,
    # Constants
    MAX_ROWS: tl.constexpr,  # the number of slots, padded to a power of two
    BLOCK: tl.constexpr,  # tokens that are written at once, and at least a row's KV splits
) -> None:
    """One program writes one row's tokens and work items.

    Grid: (rows + 1,). The last program writes the padding tokens and the item counts. Each program
    reads the whole schedule and sums over the rows before its own, so none waits for another.
    """
    row = tl.program_id(0)
    num_scheduled = tl.load(schedule_ptr)
    all_rows = tl.arange(0, MAX_ROWS)
    slots = tl.load(
        schedule_field(schedule_ptr, all_rows, SCHEDULE_SLOT), all_rows < num_scheduled, 0
    )
    query_lens = tl.load(
        schedule_field(schedule_ptr, all_rows, SCHEDULE_QUERY_LEN), all_rows < num_scheduled, 0
    )
    first_positions = tl.load(computed_ptr + slots, all_rows < num_scheduled, 0)
    decode_lens = tl.where(query_lens == 1, first_positions + 1, 0)
    splits_per_row = count_kv_splits(decode_lens, prefix_rows_ptr, target_num_splits)
    tiles_per_row = count_prefill_tiles(query_lens)

    first_token = tl.sum(tl.where(all_rows < row, query_lens, 0))
    offs = tl.arange(0, BLOCK)

    if row == tl.num_programs(0) - 1:
        # Every row is earlier, so `first_token` is the step's total.
        tl.store(decode_work_ptr, tl.sum(splits_per_row))
        tl.store(prefill_work_ptr, tl.sum(tiles_per_row))
        for start in range(first_token, num_tokens, BLOCK):
            index = start + offs
            tl.store(input_ids_ptr + index, 0, index < num_tokens)
            tl.store(positions_ptr + index, 0, index < num_tokens)
            tl.store(token_slots_ptr + index, -1, index < num_tokens)
    else:
        is_scheduled = row < num_scheduled
        slot = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_SLOT), is_scheduled, 0)
        query_len = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_QUERY_LEN), is_scheduled, 0)
        num_computed = tl.load(computed_ptr + slot, is_scheduled, 0)
        seq_len = num_computed + query_len
        row_ptr = rows_ptr + row * ROW_STRIDE
        tl.store(row_ptr + ROW_SLOT, slot)
        tl.store(row_ptr + ROW_FIRST_TOKEN, tl.where(is_scheduled, first_token, 0))
        tl.store(row_ptr + ROW_QUERY_LEN, query_len)
        tl.store(row_ptr + ROW_SEQ_LEN, seq_len)
        # A row samples only if it reaches the last known token, unlike an early prefill chunk.
        tl.store(
            sample_slots_ptr + row,
            tl.where(is_scheduled & (seq_len == tl.load(length_ptr + slot)), slot, -1),
        )
        tl.store(sample_positions_ptr + row, seq_len)
        tl.store(last_token_ptr + row, tl.where(is_scheduled, first_token + query_len - 1, 0))

        for start in range(0, query_len, BLOCK):
            index = start + offs
            mask = index < query_len
            position = num_computed + index
            token_id = tl.load(history_ptr + slot * history_stride + position, mask)
            tl.store(input_ids_ptr + first_token + index, token_id, mask)
            tl.store(positions_ptr + first_token + index, position, mask)
            tl.store(token_slots_ptr + first_token + index, slot, mask)

        if query_len == 1:
            write_decode_items(
                decode_work_ptr,
                decode_work_stride,
                splits_per_row,
                prefix_rows_ptr,
                row,
                first_token,
                slot,
                seq_len,
                kv_end=seq_len,
                BLOCK=BLOCK,
            )
        else:
            write_prefill_items(
                prefill_work_ptr,
                tiles_per_row,
                first_positions,
                row,
                first_token,
                slot,
                query_len,
                num_computed,
            )


@triton.jit(do_not_specialize=["num_rows"])
def _commit_step(
    # The state to update
    history_ptr: tl.tensor,  # [slots, history_stride] each sequence's token ids
    length_ptr: tl.tensor,  # [slots] how many are known
    computed_ptr: tl.tensor,  # [slots] how many are in the KV cache
    # The step
    rows_ptr: tl.tensor,  # [num_rows, 4] each `Row`
    sample_slots_ptr: tl.tensor,  # [num_rows] -1 if the row sampled nothing
    sample_positions_ptr: tl.tensor,  # [num_rows]
    sampled_ptr: tl.tensor,  # [num_rows] token ids; negative if sampling failed
    num_rows: tl.tensor,
    # Strides
    history_stride: tl.tensor,
    # Constants
    BLOCK: tl.constexpr,
) -> None:
    """One program counts BLOCK rows' tokens as computed, and appends what they sampled.

    Grid: (rows / BLOCK,).
    """
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = row < num_rows
    row_ptrs = rows_ptr + row * ROW_STRIDE
    query_len = tl.load(row_ptrs + ROW_QUERY_LEN, mask, 0)
    slot = tl.load(row_ptrs + ROW_SLOT, mask, 0)
    tl.store(computed_ptr + slot, tl.load(row_ptrs + ROW_SEQ_LEN, mask), query_len > 0)

    sample_slot = tl.load(sample_slots_ptr + row, mask, -1)
    position = tl.load(sample_positions_ptr + row, mask, 0)
    token_id = tl.maximum(tl.load(sampled_ptr + row, mask, 0), 0)
    tl.store(history_ptr + sample_slot * history_stride + position, token_id, sample_slot >= 0)
    tl.store(length_ptr + sample_slot, position + 1, sample_slot >= 0)
