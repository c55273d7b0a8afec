"""The kernel that plans a step's recurrent layers. `prepare_reference.py` describes it."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.recurrent.calls import StateWork
from stepgraph.kernels.recurrent.fields import (
    CHUNK_FIRST_TOKEN,
    CHUNK_NUM_TOKENS,
    CHUNK_ROW,
    CHUNK_SIZE,
    CHUNK_SNAPSHOT,
    MAX_SNAPSHOTS,
    NO_ENTRY,
    NUM_DECODE_ROWS,
    NUM_ROWS,
    SLOT_ENTRY,
    SLOT_PREFILL_LEN,
    SLOT_SNAPSHOTS,
    SLOT_SOURCE,
    SLOT_STRIDE,
    STATE_CHECKPOINT,
    STATE_ENTRY,
    STATE_FIRST_CHUNK,
    STATE_FIRST_TOKEN,
    STATE_NEW_CHECKPOINT,
    STATE_POSITION,
    STATE_QUERY_LEN,
    STATE_SNAPSHOT,
    STATE_SOURCE,
    count_chunks,
    state_chunk_ptr,
    state_row_ptr,
)
from stepgraph.kernels.step.fields import (
    ROW_FIRST_TOKEN,
    ROW_QUERY_LEN,
    ROW_SEQ_LEN,
    ROW_SLOT,
    ROW_STRIDE,
)


def prepare_states(
    rows: Tensor, slot_entries: Tensor, checkpoints: Tensor, interval: int, work: StateWork
) -> None:
    _prepare_states[(len(rows),)](
        rows_ptr=rows,
        slot_entries_ptr=slot_entries,
        checkpoints_ptr=checkpoints,
        state_rows_ptr=work.rows,
        chunks_ptr=work.chunks,
        INTERVAL=interval,
        MAX_ROWS=next_power_of_2(len(checkpoints)),
        BLOCK=128,
    )


@triton.jit
def _prepare_states(
    # Inputs
    rows_ptr: tl.tensor,  # [num_rows, 4] each `Row`
    slot_entries_ptr: tl.tensor,  # [slots, SLOT_STRIDE] each `SlotEntries`, with its snapshots
    checkpoints_ptr: tl.tensor,  # [slots] tokens that each checkpoint covers; updated
    # Outputs
    state_rows_ptr: tl.tensor,  # the row counts, then each `StateRow`
    chunks_ptr: tl.tensor,  # the chunk count, then each `StateChunk`
    # Constants
    INTERVAL: tl.constexpr,  # tokens between a decoding sequence's checkpoints
    MAX_ROWS: tl.constexpr,  # the number of slots, padded to a power of two
    BLOCK: tl.constexpr,  # chunks that are written at once
) -> None:
    """One program writes one row and its chunks, and the first also the counts. Grid: (rows,)."""
    row = tl.program_id(0)
    all_rows = tl.arange(0, MAX_ROWS)
    all_ptrs = rows_ptr + all_rows * ROW_STRIDE
    in_step = all_rows < tl.num_programs(0)
    query_lens = tl.load(all_ptrs + ROW_QUERY_LEN, in_step, 0)
    positions = tl.load(all_ptrs + ROW_SEQ_LEN, in_step, 0) - query_lens
    slots = tl.load(all_ptrs + ROW_SLOT, in_step, 0)
    prefill_lens = tl.load(slot_entries_ptr + slots * SLOT_STRIDE + SLOT_PREFILL_LEN)
    are_prefills = (query_lens > 0) & (positions < prefill_lens)
    chunks_per_row = tl.where(are_prefills, count_chunks(positions, query_lens), 0)
    if row == 0:
        num_rows = tl.sum((query_lens > 0).to(tl.int32))
        tl.store(state_rows_ptr + NUM_DECODE_ROWS, num_rows - tl.sum(are_prefills.to(tl.int32)))
        tl.store(state_rows_ptr + NUM_ROWS, num_rows)
        tl.store(chunks_ptr, tl.sum(chunks_per_row))

    row_ptr = rows_ptr + row * ROW_STRIDE
    query_len = tl.load(row_ptr + ROW_QUERY_LEN)
    if query_len > 0:
        slot = tl.load(row_ptr + ROW_SLOT)
        first_token = tl.load(row_ptr + ROW_FIRST_TOKEN)
        seq_len = tl.load(row_ptr + ROW_SEQ_LEN)
        position = seq_len - query_len
        slot_ptr = slot_entries_ptr + slot * SLOT_STRIDE
        entry = tl.load(slot_ptr + SLOT_ENTRY)
        snapshot_ptrs = slot_ptr + SLOT_SNAPSHOTS + tl.arange(0, MAX_SNAPSHOTS)
        snapshot_positions = tl.load(snapshot_ptrs)
        snapshot_entries = tl.load(snapshot_ptrs + MAX_SNAPSHOTS)
        first_chunk = tl.sum(tl.where(all_rows < row, chunks_per_row, 0))

        if position >= tl.load(slot_ptr + SLOT_PREFILL_LEN):
            source = entry
            checkpoint = tl.load(checkpoints_ptr + slot)
            is_due = (checkpoint < snapshot_positions) & (snapshot_positions <= position)
            snapshot = tl.max(tl.where(is_due, snapshot_entries, NO_ENTRY))
            new_checkpoint = tl.where(
                snapshot == NO_ENTRY,
                tl.maximum(checkpoint, position // INTERVAL * INTERVAL),
                tl.max(tl.where(is_due, snapshot_positions, 0)),
            )
        else:
            source = tl.load(slot_ptr + SLOT_SOURCE)
            checkpoint = position
            snapshot = tl.full((), NO_ENTRY, tl.int32)
            new_checkpoint = seq_len
            num_chunks = count_chunks(position, query_len)
            for block_start in range(0, num_chunks, BLOCK):
                index = block_start + tl.arange(0, BLOCK)
                boundary = (position // CHUNK_SIZE + index) * CHUNK_SIZE
                start = tl.maximum(boundary, position)
                end = tl.minimum(boundary + CHUNK_SIZE, seq_len)
                is_here = end[:, None] == snapshot_positions[None, :]
                snapshots = tl.max(tl.where(is_here, snapshot_entries[None, :], NO_ENTRY), 1)
                chunk_ptrs = state_chunk_ptr(chunks_ptr, first_chunk + index)
                mask = index < num_chunks
                tl.store(chunk_ptrs + CHUNK_ROW, row, mask)
                tl.store(chunk_ptrs + CHUNK_FIRST_TOKEN, first_token + start - position, mask)
                tl.store(chunk_ptrs + CHUNK_NUM_TOKENS, end - start, mask)
                tl.store(chunk_ptrs + CHUNK_SNAPSHOT, snapshots, mask)

        tl.debug_barrier()  # every thread must have read the old checkpoint
        tl.store(checkpoints_ptr + slot, new_checkpoint)
        out_ptr = state_row_ptr(state_rows_ptr, row)
        tl.store(out_ptr + STATE_ENTRY, entry)
        tl.store(out_ptr + STATE_SOURCE, source)
        tl.store(out_ptr + STATE_FIRST_TOKEN, first_token)
        tl.store(out_ptr + STATE_QUERY_LEN, query_len)
        tl.store(out_ptr + STATE_POSITION, position)
        tl.store(out_ptr + STATE_CHECKPOINT, checkpoint)
        tl.store(out_ptr + STATE_NEW_CHECKPOINT, new_checkpoint)
        tl.store(out_ptr + STATE_SNAPSHOT, snapshot)
        tl.store(out_ptr + STATE_FIRST_CHUNK, first_chunk)
