"""The PyTorch reference for planning a step's recurrent layers, and for reading that plan."""

import itertools

from torch import Tensor

from stepgraph.kernels.recurrent.calls import StateWork
from stepgraph.kernels.recurrent.work import (
    CHUNK_SIZE,
    MAX_SNAPSHOTS,
    NO_ENTRY,
    SlotEntries,
    StateChunk,
    StateRow,
)


def prepare_states(
    rows: Tensor, slot_entries: Tensor, checkpoints: Tensor, interval: int, work: StateWork
) -> None:
    """Fill `work` from the step's `rows`, and advance `checkpoints`.

    `slot_entries` has each slot's `SlotEntries`, and `checkpoints` [slots] how many tokens its
    checkpoint covers. A decode row folds its inputs up to the last multiple of `interval`.
    """
    state_rows: list[StateRow] = []
    chunks: list[StateChunk] = []
    num_decodes = 0
    for index, (slot, first_token, query_len, seq_len) in enumerate(rows.tolist()):
        if not query_len:
            break
        entries, snapshots = _read_slot(slot_entries[slot].tolist())
        position = seq_len - query_len
        first_chunk = len(chunks)
        snapshot = NO_ENTRY
        if position >= entries.prefill_len:
            num_decodes += 1
            source = entries.entry
            checkpoint = int(checkpoints[slot])
            new_checkpoint = max(checkpoint, position // interval * interval)
            for snapshot_position, entry in snapshots.items():
                if checkpoint < snapshot_position <= position:
                    new_checkpoint = snapshot_position
                    snapshot = entry
        else:
            source = entries.source
            checkpoint = position
            new_checkpoint = seq_len
            boundaries = range((position // CHUNK_SIZE + 1) * CHUNK_SIZE, seq_len, CHUNK_SIZE)
            for start, end in itertools.pairwise([position, *boundaries, seq_len]):
                token = first_token + start - position
                chunks.append(StateChunk(index, token, end - start, snapshots.get(end, NO_ENTRY)))
        checkpoints[slot] = new_checkpoint
        row = StateRow(
            entry=entries.entry,
            source=source,
            first_token=first_token,
            query_len=query_len,
            position=position,
            checkpoint=checkpoint,
            new_checkpoint=new_checkpoint,
            snapshot=snapshot,
            first_chunk=first_chunk,
        )
        state_rows.append(row)

    work.rows[0, 0] = num_decodes
    work.rows[0, 1] = len(state_rows)
    work.chunks[0, 0] = len(chunks)
    for table, items in ((work.rows, state_rows), (work.chunks, chunks)):
        if items:
            table[1 : 1 + len(items)] = table.new_tensor(items)


def decode_rows(work: StateWork) -> list[StateRow]:
    return [StateRow(*row) for row in work.rows[1 : 1 + int(work.rows[0, 0])].tolist()]


def prefill_rows(work: StateWork) -> list[tuple[StateRow, list[StateChunk]]]:
    chunks = [StateChunk(*x) for x in work.chunks[1 : 1 + int(work.chunks[0, 0])].tolist()]
    by_row = itertools.groupby(chunks, lambda chunk: chunk.row)
    return [(StateRow(*work.rows[1 + row].tolist()), list(own)) for row, own in by_row]


def _read_slot(fields: list[int]) -> tuple[SlotEntries, dict[int, int]]:
    """Also returns the snapshots' entries, by position."""
    positions = fields[-2 * MAX_SNAPSHOTS : -MAX_SNAPSHOTS]
    snapshots = dict(zip(positions, fields[-MAX_SNAPSHOTS:], strict=True))
    return SlotEntries(*fields[: -2 * MAX_SNAPSHOTS]), snapshots
