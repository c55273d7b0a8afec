"""Keeping the device's state: diffs in, a step's inputs out, sampled tokens back in."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import MIN_SPLIT_TOKENS, PREFILL_TILE, Batch, Draws, SlotState

_MIN_SPLIT = tl.constexpr(MIN_SPLIT_TOKENS)


def apply_writes(memory: Tensor, writes: Tensor) -> None:
    _apply_writes[(16,)](memory, writes, TILE=512)


def prepare_inputs(
    schedule: Tensor, state: SlotState, tokens: Tensor, batch: Batch, draws: Draws, last: Tensor
) -> None:
    rows = len(batch.rows)
    _prepare_inputs[(rows + 1,)](
        schedule, state.tokens, state.length, state.computed,
        tokens, batch.positions, batch.owners, batch.rows, batch.decode_work,
        batch.prefill_work, draws.slots, draws.positions, last,
        len(tokens), len(batch.decode_work) - 1 - rows,
        state.tokens.stride(0), batch.decode_work.stride(0),
        SLOTS=triton.next_power_of_2(len(state.length)),
        QUERIES=PREFILL_TILE, TILE=512,
    )  # fmt: skip


def commit_step(state: SlotState, rows: Tensor, draws: Draws, sampled: Tensor) -> None:
    _commit_step[(triton.cdiv(len(rows), 128),)](
        state.tokens, state.length, state.computed, rows, draws.slots, draws.positions, sampled,
        len(rows), state.tokens.stride(0), TILE=128,
    )  # fmt: skip


@triton.jit
def _apply_writes(memory: tl.tensor, writes: tl.tensor, TILE: tl.constexpr) -> None:
    """Programs take turns at tiles of (address, value) lines."""
    count = tl.load(writes)
    for start in range(tl.program_id(0) * TILE, count, tl.num_programs(0) * TILE):
        index = start + tl.arange(0, TILE)
        address = tl.load(writes + 2 + 2 * index, index < count)
        value = tl.load(writes + 3 + 2 * index, index < count)
        tl.store(memory + address, value, index < count)


@triton.jit(do_not_specialize=["num_tokens", "target_num_splits"])
def _prepare_inputs(
    schedule: tl.tensor, history: tl.tensor, length: tl.tensor, computed: tl.tensor,
    tokens: tl.tensor, positions: tl.tensor, owners: tl.tensor,
    rows: tl.tensor, decode_work: tl.tensor, prefill_work: tl.tensor, draw_slots: tl.tensor,
    draw_positions: tl.tensor, last: tl.tensor,
    num_tokens: tl.tensor, target_num_splits: tl.tensor, history_stride: tl.tensor,
    decode_stride: tl.tensor, QUERIES: tl.constexpr,
    SLOTS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes one row's tokens and work lines; the last one pads and counts.

    Each sums over the rows before its own to find its place, so none waits for another.
    """
    row = tl.program_id(0)
    used = tl.load(schedule)
    other = tl.arange(0, SLOTS)
    slots = tl.load(schedule + 2 + 2 * other, other < used, 0)
    counts = tl.load(schedule + 3 + 2 * other, other < used, 0)
    contexts = tl.load(computed + slots, other < used, 0) + counts
    all_splits = count_stretches(tl.where(counts == 1, contexts, 0), target_num_splits)
    all_tiles = tl.where(counts > 1, tl.cdiv(counts, QUERIES), 0)

    before = other < row
    start = tl.sum(tl.where(before, counts, 0))
    first_tile = tl.sum(tl.where(before, all_tiles, 0))
    lane = tl.arange(0, TILE)

    if row == tl.num_programs(0) - 1:
        tl.store(decode_work, tl.sum(all_splits))
        tl.store(prefill_work, first_tile)
        for offset in range(start, num_tokens, TILE):
            index = offset + lane
            tl.store(tokens + index, 0, index < num_tokens)
            tl.store(positions + index, 0, index < num_tokens)
            tl.store(owners + index, -1, index < num_tokens)
    else:
        real = row < used
        slot = tl.load(schedule + 2 + 2 * row, real, 0)
        count = tl.load(schedule + 3 + 2 * row, real, 0)
        done = tl.load(computed + slot, real, 0)
        context = done + count
        tl.store(rows + 4 * row, slot)
        tl.store(rows + 4 * row + 1, tl.where(real, start, 0))
        tl.store(rows + 4 * row + 2, count)
        tl.store(rows + 4 * row + 3, context)
        tl.store(draw_slots + row, tl.where(real & (context == tl.load(length + slot)), slot, -1))
        tl.store(draw_positions + row, context)
        tl.store(last + row, tl.where(real, start + count - 1, 0))

        for offset in range(0, count, TILE):
            index = offset + lane
            inside, position = index < count, done + index
            token = tl.load(history + slot * history_stride + position, inside)
            tl.store(tokens + start + index, token, inside)
            tl.store(positions + start + index, position, inside)
            tl.store(owners + start + index, slot, inside)

        if count == 1:
            list_stretches(
                decode_work, decode_stride, all_splits, row, start, slot, context, context, TILE
            )
        else:
            tiles = tl.cdiv(count, QUERIES)
            for offset in range(0, tiles, TILE):
                index = offset + lane
                tile_line = prefill_work + (1 + first_tile + index) * 4
                skipped = (tiles - 1 - index) * QUERIES
                tl.store(tile_line, start + skipped, index < tiles)
                tl.store(tile_line + 1, slot, index < tiles)
                tl.store(tile_line + 2, tl.minimum(QUERIES, count - skipped), index < tiles)
                tl.store(tile_line + 3, done + skipped, index < tiles)


@triton.jit
def count_stretches(contexts: tl.tensor, target_num_splits: tl.tensor) -> tl.tensor:
    """Into how many each row's context is cut."""
    share = tl.cdiv(tl.sum(contexts), target_num_splits)
    return tl.cdiv(contexts, tl.cdiv(tl.maximum(share, 1), _MIN_SPLIT) * _MIN_SPLIT)


@triton.jit
def list_stretches(
    work: tl.tensor, work_stride: tl.tensor, all_splits: tl.tensor, row: tl.tensor,
    token: tl.tensor, slot: tl.tensor, context: tl.tensor, end: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row's decode lines, of which the last reaches to `end`."""
    other, lane = tl.arange(0, all_splits.shape[0]), tl.arange(0, TILE)
    earlier = tl.where(other < row, all_splits, 0)
    splits = tl.sum(tl.where(other == row, all_splits, 0))
    span = tl.cdiv(tl.cdiv(context, splits), _MIN_SPLIT) * _MIN_SPLIT
    line, listed = work + (1 + tl.sum(earlier) + lane) * work_stride, lane < splits
    tl.store(line, token, listed)
    tl.store(line + 1, slot, listed)
    tl.store(line + 2, lane * span, listed)
    tl.store(line + 3, tl.where(lane == splits - 1, end, (lane + 1) * span), listed)
    tl.store(line + 4, context, listed)
    tl.store(line + 5, lane, listed)
    tl.store(line + 6, splits, listed)
    tl.store(line + 7, tl.sum(tl.where(earlier > 1, earlier, 0)), listed)


@triton.jit(do_not_specialize=["num_rows"])
def _commit_step(
    history: tl.tensor, length: tl.tensor, computed: tl.tensor, rows: tl.tensor,
    draw_slots: tl.tensor, draw_positions: tl.tensor, sampled: tl.tensor,
    num_rows: tl.tensor, history_stride: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program advances a tile of rows."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = row < num_rows
    count = tl.load(rows + 4 * row + 2, inside, 0)
    owner = tl.load(rows + 4 * row, inside, 0)
    tl.store(computed + owner, tl.load(rows + 4 * row + 3, inside), count > 0)

    slot = tl.load(draw_slots + row, inside, -1)
    position = tl.load(draw_positions + row, inside, 0)
    token = tl.maximum(tl.load(sampled + row, inside, 0), 0)
    tl.store(history + slot * history_stride + position, token, slot >= 0)
    tl.store(length + slot, position + 1, slot >= 0)
