"""The tensors that tell recurrent layers what to do in a step. This module needs no torch.

The named tuples name the columns of int32 tensors, in order. `fields.py` has them for Triton.
"""

from typing import NamedTuple

CHUNK_SIZE = 64
"""A prefill is cut into chunks at the positions that are multiples of this."""
MAX_SNAPSHOTS = 8
"""The most that one row of a step writes."""
NO_ENTRY = -1


class SlotEntries(NamedTuple):
    """What the host sets for a slot. `MAX_SNAPSHOTS` positions follow, and then their entries.

    The state after that many tokens is copied to that entry. An unused position is 0.
    """

    entry: int  # the sequence's own
    source: int  # the entry that its next prefill starts from, or `NO_ENTRY` for zeros
    prefill_len: int  # tokens from here on are decoded


class StateRow(NamedTuple):
    """One row of a step. The list starts with a header: (decode rows, all rows)."""

    entry: int
    source: int  # the entry that it reads: its own, unless it starts a prefill
    first_token: int  # index among the step's tokens
    query_len: int
    position: int  # of its first token
    checkpoint: int  # how many tokens the entry's checkpoint covers before the step
    new_checkpoint: int  # and after it
    snapshot: int  # for a decode row, the entry that gets a copy at `new_checkpoint`, if any
    first_chunk: int  # for a prefill row, the index of its first `StateChunk`


class StateChunk(NamedTuple):
    """Up to `CHUNK_SIZE` tokens of a prefill row. The list starts with a header: their count."""

    row: int
    first_token: int
    num_tokens: int
    snapshot: int  # the entry that gets a copy of the state after this chunk, if any


SLOT_FIELDS = len(SlotEntries._fields) + 2 * MAX_SNAPSHOTS
STATE_ROW_FIELDS = len(StateRow._fields)
STATE_CHUNK_FIELDS = len(StateChunk._fields)


def max_chunks(num_tokens: int, num_rows: int) -> int:
    """A row may start and end with a partial chunk."""
    return min(num_tokens, num_tokens // CHUNK_SIZE + 2 * num_rows)
