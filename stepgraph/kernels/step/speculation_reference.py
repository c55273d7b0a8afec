"""Steps whose rows hold several tokens: laying them out, and keeping the drafts that were right.

A draft is right if it is the very token that the sampler draws at its position. The draw's noise
depends only on seed, position and token, so what is kept is what a run without drafts would give.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.batch import Batch, Draws, SlotState
from stepgraph.kernels.step.inputs_reference import decode_lines, fill, list_work

REJECTED, UNDRAFTED = -2, -3
"""In place of a sampled token: it followed a wrong draft, or the row had fewer drafts."""


class Span(NamedTuple):
    """Which tokens a row holds. By default, the newest known token and then its drafts."""

    shift: int = 0  # from the newest token's position to the span's first
    lookahead: int = 0  # a position takes its token from so much further on
    draft: int = -1  # if not -1, rows that are to have this draft fill the span, and no others run


def prepare_spans(
    schedule: Tensor, state: SlotState, span: Span, tokens: Tensor, batch: Batch, draws: Draws
) -> None:
    """`prepare_inputs` for rows of `batch.width` places. The last `draws.width` of each draw.

    A row's decode lines are those of its first token, with the last one's end moved to its own.
    """
    width, used = batch.width, int(schedule[0, 0])
    slots, counts = schedule[1 : 1 + used].unbind(1)
    if span.draft >= 0:
        counts = width * (counts > span.draft + 1)
    firsts, place = state.computed[slots] + span.shift, torch.arange(width, device=tokens.device)
    real = place < counts[:, None]
    owners, positions = torch.where(real, slots[:, None], -1), (firsts[:, None] + place) * real
    ids = state.tokens[slots[:, None], positions + span.lookahead] * real

    starts = torch.arange(used, device=tokens.device) * width
    fill(tokens, ids.flatten(), padding=0)
    fill(batch.positions, positions.flatten(), padding=0)
    fill(batch.owners, owners.flatten(), padding=-1)
    rows = torch.stack([slots, starts, counts, firsts + counts], 1) * (counts > 0)[:, None]
    fill(batch.rows, rows, padding=0)
    predicted = (positions + 1 + span.lookahead) * real
    fill(draws.slots, owners[:, -draws.width :].flatten(), padding=-1)
    fill(draws.positions, predicted[:, -draws.width :].flatten(), padding=0)

    spans = {token: (slot, count, end) for slot, token, count, end in rows.tolist() if count}
    first_tokens = [
        [slot, token, 1, end - count + 1] for token, (slot, count, end) in spans.items()
    ]
    lines = decode_lines(first_tokens, len(batch.decode_work) - 1 - len(batch.rows))
    for line in lines:
        if line[3] == line[4]:
            line[3] = spans[line[0]][2]
    list_work(batch.decode_work, lines)


def accept_drafts(
    state: SlotState, rows: Tensor, tokens: Tensor, draws: Draws, sampled: Tensor, last: Tensor
) -> None:
    """`commit_step` for spans: append what was sampled, up to the first wrong draft's place.

    The other places of `sampled` are marked, and leave `draws`. `last` gets the last kept place.
    In a row with drafts a failed draw is not kept, even the first: a draft's NaN can spread to it.
    """
    for row, (slot, start, count, context) in enumerate(rows.tolist()):
        if not count:
            last[row] = 0
            continue
        drawn, drafts = sampled[start : start + count], tokens[start + 1 : start + count]
        kept = 1 + int(((drawn[:-1] == drafts) & (drawn[1:] >= 0)).cumprod(0).sum())
        kept = kept if drawn[0] >= 0 or count == 1 else 0
        known = context - count + 1
        state.tokens[slot, known : known + kept] = drawn[:kept].clamp(min=0)
        state.length[slot], state.computed[slot] = known + kept, known + kept - 1
        drawn[kept:] = REJECTED
        sampled[start + count : start + draws.width] = UNDRAFTED
        draws.slots[start + kept : start + count] = -1
        last[row] = start + max(kept - 1, 0)
