"""Changing rows of scores in place, each by the settings of its slot."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws, History


@dataclass(frozen=True)
class PenaltyTables:
    strengths: Tensor  # [slots, 4] repetition, frequency, presence; 0 if the prompt has no ids
    first_draw: Tensor  # [slots] where counts are rebuilt, after admission; 0 for no penalties
    counts: Tensor  # [slots, vocab] twice a token's count in the output, + 1 if the prompt has it


@dataclass(frozen=True)
class BanTables:
    """A rule is a run of tokens. Its last is banned while the output ends with the others."""

    header: Tensor  # [slots, 3] rules; how many of the first ones lapse; the position they lapse at
    rules: Tensor  # [slots, words] each rule's start in this row, the last one's end, then tokens


def mask_tokens(scores: Tensor, draws: Draws, masks: Tensor, mask_of: Tensor) -> None:
    """Keep the tokens whose bit is set in line `mask_of[slot]` of `masks`. Line -1 keeps all.

    With a `draws.width` above 1, a line is so many masks, one for each of a request's rows.
    """
    bits = torch.arange(32, dtype=torch.int32, device=scores.device)
    for row, slot, _ in rows_where(draws, mask_of >= 0):
        line = int(mask_of[slot]) * draws.width + row % draws.width
        kept = (masks[line, :, None] >> bits & 1).flatten()[: scores.shape[1]]
        scores[row].masked_fill_(kept == 0, -torch.inf)


def add_bias(scores: Tensor, draws: Draws, count: Tensor, ids: Tensor, biases: Tensor) -> None:
    """Add the first `count[slot]` of a slot's `biases` to its `ids`, which are distinct."""
    for row, slot, _ in rows_where(draws, count > 0):
        scores[row, ids[slot, : count[slot]]] += biases[slot, : count[slot]]


def penalize(scores: Tensor, draws: Draws, history: History, tables: PenaltyTables) -> None:
    """Apply the penalties, to a row's drafts too. At a slot's first draw, count its tokens."""
    for row, slot, position in rows_where(draws, tables.first_draw > 0):
        counts, tokens = tables.counts[slot], history.tokens[slot, :position]
        if position == tables.first_draw[slot]:
            prompt, output = tokens.tensor_split([int(history.prompt_length[slot])])
            counts[:] = 2 * output.bincount(minlength=len(counts))
            counts[prompt] |= int(tables.strengths[slot, 3])
        if drafts := row % draws.width:
            counts = counts + 2 * tokens[-drafts:].bincount(minlength=len(counts))
        repetition, frequency, presence, _ = tables.strengths[slot]
        seen = counts.nonzero()[:, 0]
        score, times = scores[row, seen], counts[seen] >> 1
        score = torch.where(score > 0, score / repetition, score * repetition)
        scores[row, seen] = score - frequency * times - presence * (times > 0)


def count_tokens(draws: Draws, history: History, tables: PenaltyTables) -> None:
    """Add the tokens that were drawn and kept to the penalties' counts."""
    for _, slot, position in rows_where(draws, tables.first_draw > 0):
        tables.counts[slot, history.tokens[slot, position]] += 2


def ban_tokens(scores: Tensor, draws: Draws, history: History, tables: BanTables) -> None:
    for row, slot, position in rows_where(draws, tables.header[:, 0] > 0):
        count, lapsing, lapse_at = tables.header[slot].tolist()
        words = tables.rules[slot, : tables.rules[slot, count]].tolist()
        output = history.tokens[slot, history.prompt_length[slot] : position].tolist()
        rules = (words[words[i] : words[i + 1]] for i in range(count))
        banned = [
            last
            for index, (*before, last) in enumerate(rules)
            if (index >= lapsing or position < lapse_at) and _ends_with(output, before)
        ]
        scores[row, banned] = -torch.inf


def end_thinking(
    scores: Tensor, draws: Draws, tokens: Tensor, budget: Tensor, opening: Tensor, closing: Tensor
) -> None:
    """Force `closing`, once `budget[slot]` tokens follow an unclosed `opening`. -1 is no limit."""
    end = closing.tolist()
    for row, slot, position in rows_where(draws, budget >= 0):
        known = tokens[slot, :position]
        opened = _last_end(known, opening)
        if opened > _last_end(known, closing) and position - opened >= budget[slot]:
            tail = known[max(opened, position - len(end)) :].tolist()
            written = max(n for n in range(len(end)) if _ends_with(tail, end[:n]))
            scores[row] = -torch.inf
            scores[row, end[written]] = 0


def rows_where(draws: Draws, wanted: Tensor) -> Iterator[tuple[int, int, int]]:
    """(row, slot, position) of the rows that draw for a slot that is `wanted`."""
    rows = ((draws.slots >= 0) & wanted[draws.slots]).nonzero()[:, 0]
    columns = (rows, draws.slots[rows], draws.positions[rows])
    return zip(*(column.tolist() for column in columns), strict=True)


def _ends_with(tokens: list[int], ending: list[int]) -> bool:
    return not ending or tokens[-len(ending) :] == ending


def _last_end(tokens: Tensor, marker: Tensor) -> int:
    """The position after the last `marker`, or 0."""
    if len(tokens) < len(marker):
        return 0
    starts = (tokens.unfold(0, len(marker), 1) == marker).all(1).nonzero()
    return int(starts[-1]) + len(marker) if len(starts) else 0
