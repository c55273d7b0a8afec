"""Steps whose rows hold several tokens: laying them out, and keeping the drafts that were right."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Batch, Draws, SlotState
from stepgraph.kernels.step.inputs import count_stretches, list_stretches
from stepgraph.kernels.step.speculation_reference import REJECTED, UNDRAFTED, Span


def prepare_spans(
    schedule: Tensor, state: SlotState, span: Span, tokens: Tensor, batch: Batch, draws: Draws
) -> None:
    rows = len(batch.rows)
    _prepare_spans[(rows,)](
        schedule, state.tokens, state.computed, tokens, batch.positions, batch.owners, batch.rows,
        batch.decode_work, draws.slots, draws.positions, *span, batch.width, draws.width,
        len(batch.decode_work) - 1 - rows, state.tokens.stride(0), batch.decode_work.stride(0),
        SLOTS=triton.next_power_of_2(len(state.length)), TILE=512,
    )  # fmt: skip


def accept_drafts(
    state: SlotState, rows: Tensor, tokens: Tensor, draws: Draws, sampled: Tensor, last: Tensor
) -> None:
    _accept_drafts[(len(rows),)](
        state.tokens, state.length, state.computed, rows, tokens, draws.slots, sampled, last,
        state.tokens.stride(0), WIDTH=draws.width, REJECTED=REJECTED, UNDRAFTED=UNDRAFTED,
        num_warps=1,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["shift", "lookahead", "draft", "width", "drawn", "target_num_splits"]
)
def _prepare_spans(
    schedule: tl.tensor, history: tl.tensor, computed: tl.tensor, tokens: tl.tensor,
    positions: tl.tensor, owners: tl.tensor, rows: tl.tensor, decode_work: tl.tensor,
    draw_slots: tl.tensor, draw_positions: tl.tensor, shift: tl.tensor, lookahead: tl.tensor,
    draft: tl.tensor, width: tl.tensor, drawn: tl.tensor, target_num_splits: tl.tensor,
    history_stride: tl.tensor, decode_stride: tl.tensor, SLOTS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes one row's places and work lines."""
    row, other = tl.program_id(0), tl.arange(0, SLOTS)
    listed = other < tl.load(schedule)
    slots = tl.load(schedule + 2 + 2 * other, listed, 0)
    counts = tl.load(schedule + 3 + 2 * other, listed, 0)
    counts = tl.where(draft < 0, counts, tl.where(counts > draft + 1, width, 0))
    contexts = tl.where(counts > 0, tl.load(computed + slots, listed, 0) + shift + 1, 0)
    all_splits = count_stretches(contexts, target_num_splits)
    if row == 0:
        tl.store(decode_work, tl.sum(all_splits))

    own = (other == row) & (counts > 0)
    slot, count = tl.sum(tl.where(own, slots, 0)), tl.sum(tl.where(own, counts, 0))
    context, start = tl.sum(tl.where(own, contexts, 0)), row * width
    end = tl.maximum(context - 1, 0) + count
    tl.store(rows + 4 * row, slot)
    tl.store(rows + 4 * row + 1, tl.where(count > 0, start, 0))
    tl.store(rows + 4 * row + 2, count)
    tl.store(rows + 4 * row + 3, end)

    place = tl.arange(0, 32)
    real, position = place < count, context - 1 + place
    token = tl.load(history + slot * history_stride + position + lookahead, real, 0)
    tl.store(tokens + start + place, token, place < width)
    tl.store(positions + start + place, tl.where(real, position, 0), place < width)
    tl.store(owners + start + place, tl.where(real, slot, -1), place < width)
    draw, draws = (row + 1) * drawn - width + place, (place >= width - drawn) & (place < width)
    tl.store(draw_slots + draw, tl.where(real, slot, -1), draws)
    tl.store(draw_positions + draw, tl.where(real, position + 1 + lookahead, 0), draws)
    if count > 0:
        list_stretches(decode_work, decode_stride, all_splits, row, start, slot, context, end, TILE)


@triton.jit
def _accept_drafts(
    history: tl.tensor, length: tl.tensor, computed: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    draw_slots: tl.tensor, sampled: tl.tensor, last: tl.tensor, history_stride: tl.tensor,
    WIDTH: tl.constexpr, REJECTED: tl.constexpr, UNDRAFTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program advances one row."""
    row, place = tl.program_id(0), tl.arange(0, 32)
    count = tl.load(rows + 4 * row + 2)
    if count > 0:
        slot, known = tl.load(rows + 4 * row), tl.load(rows + 4 * row + 3) - count + 1
        cell, drafted = row * WIDTH + place, (place > 0) & (place < count)
        drawn = tl.load(sampled + cell, place < count, -1)
        right = tl.load(sampled + cell - 1, drafted, -1) == tl.load(tokens + cell, drafted, 0)
        good = tl.where(place == 0, (drawn >= 0) | (count == 1), (drawn >= 0) & right)
        kept = tl.min(tl.where(good, WIDTH, place))
        tl.debug_barrier()  # `sampled` is read whole before any of it is marked
        dropped = (place >= kept) & (place < WIDTH)
        tl.store(sampled + cell, tl.where(place < count, REJECTED, UNDRAFTED), dropped)
        tl.store(draw_slots + cell, -1, dropped)
        cells = history + slot * history_stride + known + place
        tl.store(cells, tl.maximum(drawn, 0), place < kept)
        tl.store(length + slot, known + kept)
        tl.store(computed + slot, known + kept - 1)
        tl.store(last + row, row * WIDTH + tl.maximum(kept - 1, 0))
    else:
        tl.store(last + row, 0)
