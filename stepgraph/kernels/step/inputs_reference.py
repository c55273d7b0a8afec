"""Keeping the device's state: diffs in, a step's inputs out, sampled tokens back in."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import MIN_SPLIT_TOKENS, PREFILL_TILE, Batch, Draws, SlotState


def apply_writes(memory: Tensor, writes: Tensor) -> None:
    """Store each (address, value) line of `writes`. Its first line holds their number."""
    addresses, values = writes[1 : 1 + int(writes[0, 0])].unbind(1)
    memory[addresses] = values


def prepare_inputs(
    schedule: Tensor, state: SlotState, tokens: Tensor, batch: Batch, draws: Draws, last: Tensor
) -> None:
    """Fill `tokens`, `batch`, `draws` and each row's `last` token index.

    `schedule` has a (slot, token count) line for each row, after a line with their number.
    """
    used = int(schedule[0, 0])
    slots, counts = schedule[1 : 1 + used].unbind(1)
    ends = counts.cumsum(0, dtype=torch.int32)
    contexts = state.computed[slots] + counts

    token_slots = slots.repeat_interleave(counts)
    total = len(token_slots)
    offsets = (contexts - ends).repeat_interleave(counts)
    positions = torch.arange(total, device=tokens.device) + offsets

    fill(tokens, state.tokens[token_slots, positions], padding=0)
    fill(batch.positions, positions, padding=0)
    fill(batch.owners, token_slots, padding=-1)
    fill(batch.rows, torch.stack([slots, ends - counts, counts, contexts], 1), padding=0)
    fill(draws.slots, torch.where(contexts == state.length[slots], slots, -1), padding=-1)
    fill(draws.positions, contexts, padding=0)
    fill(last, ends - 1, padding=0)

    rows = batch.rows[:used].tolist()
    target = len(batch.decode_work) - 1 - len(batch.rows)
    list_work(batch.decode_work, decode_lines(rows, target))
    list_work(batch.prefill_work, _prefill_lines(rows))


def commit_step(state: SlotState, rows: Tensor, draws: Draws, sampled: Tensor) -> None:
    """Count the rows' tokens as computed, and append what was sampled. A failed draw appends 0."""
    slots, _, _, contexts = rows[rows[:, 2] > 0].unbind(1)
    state.computed[slots] = contexts
    drew = draws.slots >= 0
    slots, positions = draws.slots[drew], draws.positions[drew]
    state.tokens[slots, positions] = sampled[drew].clamp(min=0)
    state.length[slots] = positions + 1


def fill(buffer: Tensor, values: Tensor, padding: int) -> None:
    buffer[: len(values)] = values
    buffer[len(values) :] = padding


def decode_lines(rows: list[list[int]], target: int) -> list[list[int]]:
    decodes = [(token, slot, context) for slot, token, count, context in rows if count == 1]
    share = -(-sum(context for _, _, context in decodes) // target)
    longest = _round_up(max(share, 1), MIN_SPLIT_TOKENS)
    lines, partial = [], 0
    for token, slot, context in decodes:
        splits = -(-context // longest)
        span = _round_up(-(-context // splits), MIN_SPLIT_TOKENS)
        for split in range(splits):
            begin, end = split * span, min(context, (split + 1) * span)
            lines.append([token, slot, begin, end, context, split, splits, partial])
        partial += splits if splits > 1 else 0
    return lines


def _prefill_lines(rows: list[list[int]]) -> list[list[int]]:
    # A row's last tile sees the longest context, so it starts first.
    return [
        [token + offset, slot, min(PREFILL_TILE, count - offset), context - count + offset]
        for slot, token, count, context in rows
        if count > 1
        for offset in reversed(range(0, count, PREFILL_TILE))
    ]


def list_work(work: Tensor, lines: list[list[int]]) -> None:
    work[0, 0] = len(lines)
    if lines:
        work[1 : 1 + len(lines), : len(lines[0])] = torch.tensor(lines)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
