"""A `Window` in kernels: finding a token's last inputs, and appending a step's.

An input of this step is read where the projection left it, and an earlier one from the ring. A
prefill may be longer than the ring, so appending is a kernel of its own, after all reads.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent.fields import (
    CHUNK_SIZE,
    CHUNK_SNAPSHOT,
    NO_ENTRY,
    NUM_DECODE_ROWS,
    NUM_ROWS,
    STATE_ENTRY,
    STATE_FIRST_CHUNK,
    STATE_FIRST_TOKEN,
    STATE_POSITION,
    STATE_QUERY_LEN,
    STATE_SNAPSHOT,
    STATE_SOURCE,
    count_chunks,
    state_chunk_ptr,
    state_row_ptr,
)
from stepgraph.kernels.sparse_attention.calls import Window

_SEARCH_TILE = tl.constexpr(256)
"""Rows or chunks that a search reads at once."""


def window_arguments(x: Tensor | None, window: Window) -> dict[str, Any]:
    """What a kernel takes to read the window. `x` is the step's inputs."""
    ring_len = 0
    query_len = 0
    if x is not None:
        ring, work = window.tensors
        ring_len = ring.shape[1]
        query_len = work.decode_query_len(len(x)) if work.is_decode_step else 0
    return {
        "x_ptr": x,
        "x_stride": 0 if x is None else x.stride(0),
        "ring_ptr": window.ring,
        "rows_ptr": window.rows,
        "WINDOW": window.size,
        "RING_LEN": ring_len,
        "QUERY_LEN": query_len,
    }


def append_to_window(x: Tensor, window: Window) -> None:
    ring, work = window.tensors
    _, ring_len, num_channels = ring.shape
    block_c = next_power_of_2(num_channels)
    block_t = max(1, 8192 // block_c)
    _append_to_window[(len(work.rows) - 1, cdiv(ring_len, block_t))](
        x_ptr=x,
        x_stride=x.stride(0),
        ring_ptr=ring,
        rows_ptr=work.rows,
        chunks_ptr=None if work.is_decode_step else work.chunks,
        RING_LEN=ring_len,
        NUM_CHANNELS=num_channels,
        BLOCK_T=block_t,
        BLOCK_C=block_c,
        **pdl_options(),
    )


@triton.jit
def find_row(
    rows_ptr: tl.tensor,  # the step's `StateRow`s
    token: tl.tensor,
    QUERY_LEN: tl.constexpr,  # of every row, or 0 in a mixed step
) -> tuple[tl.tensor, tl.tensor]:
    """For the row that has `token`: the entry that it reads, and its first position."""
    if QUERY_LEN > 0:
        row = token // QUERY_LEN
    else:
        num_rows = tl.load(rows_ptr + NUM_ROWS)
        row = -1
        for start in range(0, num_rows, _SEARCH_TILE):
            rows = start + tl.arange(0, _SEARCH_TILE)
            first_token_ptrs = state_row_ptr(rows_ptr, rows) + STATE_FIRST_TOKEN
            first_tokens = tl.load(first_token_ptrs, rows < num_rows, token + 1)
            row += tl.sum((first_tokens <= token).to(tl.int32))
    row_ptr = state_row_ptr(rows_ptr, row)
    return tl.load(row_ptr + STATE_SOURCE), tl.load(row_ptr + STATE_POSITION)


@triton.jit
def window_pointers(
    window: tl.tuple,
    positions: tl.tensor,  # [BLOCK_N]
    RING_LEN: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N] Where a row's inputs at `positions` start. Mask those below 0.

    `window` has the step's inputs and their stride, the rings, the two results of `find_row`, and
    a token's index in the step less its position.
    """
    x_ptr, x_stride, ring_ptr, source, row_position, token_offset = window
    new_ptrs = x_ptr + (token_offset + positions).to(tl.int64) * x_stride
    entry_ptr = ring_ptr + source.to(tl.int64) * (RING_LEN * NUM_CHANNELS)
    earlier_ptrs = entry_ptr + positions % RING_LEN * NUM_CHANNELS
    return tl.where(positions >= row_position, new_ptrs, earlier_ptrs)


@triton.jit
def _append_to_window(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    x_stride: tl.tensor,
    ring_ptr: tl.tensor,  # [entries, RING_LEN, NUM_CHANNELS]
    rows_ptr: tl.tensor,  # the step's `StateRow`s
    chunks_ptr: tl.tensor,  # its `StateChunk`s; None in a decode step
    # Constants
    RING_LEN: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    BLOCK_T: tl.constexpr,  # ring indices in a tile
    BLOCK_C: tl.constexpr,  # NUM_CHANNELS, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program writes BLOCK_T indices of one row's ring, and of that row's snapshots.

    Grid: (rows, tiles of the ring). No other program reads or writes what it overwrites.
    """
    pdl_launch_dependents(USE_PDL)
    row = tl.program_id(0)
    row_ptr = state_row_ptr(rows_ptr, row)
    is_row = row < tl.load(rows_ptr + NUM_ROWS)
    is_decode_row = row < tl.load(rows_ptr + NUM_DECODE_ROWS)
    entry = tl.load(row_ptr + STATE_ENTRY)
    source = tl.load(row_ptr + STATE_SOURCE)
    position = tl.load(row_ptr + STATE_POSITION)
    query_len = tl.load(row_ptr + STATE_QUERY_LEN)
    snapshot = tl.load(row_ptr + STATE_SNAPSHOT)
    token_offset = tl.load(row_ptr + STATE_FIRST_TOKEN) - position
    pdl_wait(USE_PDL)
    if not is_row:
        return

    # Snapshots come first, since they may need what the row's own ring is about to lose.
    window = (x_ptr, x_stride, ring_ptr, source, position, token_offset)
    if snapshot != NO_ENTRY:
        _write_ring(window, snapshot, position, RING_LEN, NUM_CHANNELS, BLOCK_T, BLOCK_C)
    if chunks_ptr is not None:
        chunk_ptr = state_chunk_ptr(chunks_ptr, tl.load(row_ptr + STATE_FIRST_CHUNK))
        num_chunks = tl.where(is_decode_row, 0, count_chunks(position, query_len))
        for start in range(0, num_chunks, _SEARCH_TILE):
            chunks = start + tl.arange(0, _SEARCH_TILE)
            snapshot_ptrs = state_chunk_ptr(chunk_ptr, chunks - 1) + CHUNK_SNAPSHOT
            targets = tl.load(snapshot_ptrs, chunks < num_chunks, NO_ENTRY)
            for _ in range(tl.sum((targets != NO_ENTRY).to(tl.int32))):
                target, index = tl.max(targets, 0, return_indices=True)
                end = (position // CHUNK_SIZE + start + index + 1) * CHUNK_SIZE
                _write_ring(window, target, end, RING_LEN, NUM_CHANNELS, BLOCK_T, BLOCK_C)
                targets = tl.where(targets == target, NO_ENTRY, targets)
    tl.debug_barrier()
    _write_ring(window, entry, position + query_len, RING_LEN, NUM_CHANNELS, BLOCK_T, BLOCK_C)


@triton.jit
def _write_ring(
    window: tl.tuple,  # see `window_pointers`
    entry: tl.tensor,
    end: tl.tensor,
    RING_LEN: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Make this program's part of `entry` hold the last inputs before position `end`."""
    _, _, ring_ptr, source, row_position, _ = window
    index = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    positions = end - 1 - (end - 1 - index + RING_LEN) % RING_LEN
    is_in_place = (entry == source) & (positions < row_position)
    is_needed = (index < RING_LEN) & (positions >= 0) & ~is_in_place
    offs_c = tl.arange(0, BLOCK_C)[None, :]
    mask = is_needed[:, None] & (offs_c < NUM_CHANNELS)
    input_ptrs = window_pointers(window, positions, RING_LEN, NUM_CHANNELS)
    entry_ptr = ring_ptr + entry.to(tl.int64) * (RING_LEN * NUM_CHANNELS)
    values = tl.load(input_ptrs[:, None] + offs_c, mask)
    tl.store(entry_ptr + index[:, None] * NUM_CHANNELS + offs_c, values, mask)
