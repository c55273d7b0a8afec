"""PyTorch references for the stateless logits processors.

Each changes `scores`, the logits [rows, vocab], in place, by the settings of each row's slot.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.batch import History, SampleRows


@dataclass(frozen=True)
class BanTables:
    """Each slot's ban rules.

    A rule is a token sequence. Its last token is banned if the output ends with those before it.
    """

    header: Tensor
    """[slots, 3] The number of rules, how many of the first ones expire, and at what position."""
    rules: Tensor
    """[slots, words] num_rules + 1 offsets into this row, then the tokens that they delimit."""


def mask_tokens(scores: Tensor, draws: SampleRows, masks: Tensor, mask_of: Tensor) -> None:
    """Apply token bitmasks: a logit whose bit is clear becomes -inf.

    `mask_of` [slots] is each slot's mask index, or -1 for none. `masks` is
    [indices * query length, ceil(vocab / 32)]: an index has a bitmask for each of a request's
    `draws.width` rows.
    """
    query_len = draws.width
    bits = torch.arange(32, dtype=torch.int32, device=scores.device)
    for row, slot, _ in active_rows(draws, mask_of >= 0):
        bitmask = masks[int(mask_of[slot]) * query_len + row % query_len]
        allowed = ((bitmask[:, None] >> bits) & 1).flatten()[: scores.shape[1]]
        scores[row].masked_fill_(allowed == 0, -torch.inf)


def add_bias(scores: Tensor, draws: SampleRows, count: Tensor, ids: Tensor, biases: Tensor) -> None:
    """Logit bias: add a slot's first `count[slot]` `biases` at its token `ids`, all distinct."""
    for row, slot, _ in active_rows(draws, count > 0):
        scores[row, ids[slot, : count[slot]]] += biases[slot, : count[slot]]


def ban_tokens(scores: Tensor, draws: SampleRows, history: History, tables: BanTables) -> None:
    """`bad_words` and `min_tokens`: set the last token of each matching rule to -inf."""
    for row, slot, position in active_rows(draws, tables.header[:, 0] > 0):
        num_rules, num_expiring, expiry_position = tables.header[slot].tolist()
        num_expired = num_expiring if position >= expiry_position else 0
        words = tables.rules[slot, : tables.rules[slot, num_rules]].tolist()
        output = history.tokens[slot, history.prompt_length[slot] : position].tolist()
        banned = []
        for rule in range(num_expired, num_rules):
            *prefix, last = words[words[rule] : words[rule + 1]]
            if _ends_with(output, prefix):
                banned.append(last)
        scores[row, banned] = -torch.inf


def end_thinking(
    scores: Tensor,
    draws: SampleRows,
    tokens: Tensor,
    budget: Tensor,
    opening: Tensor,
    closing: Tensor,
) -> None:
    """Thinking budget: force the end marker `closing`, one token a call.

    It applies once `budget[slot]` tokens follow a start marker `opening` that has not been closed.
    A budget of -1 is no limit.
    """
    end_marker = closing.tolist()
    for row, slot, position in active_rows(draws, budget >= 0):
        sequence = tokens[slot, :position]
        opened_at = _position_after_last(sequence, opening)
        closed_at = _position_after_last(sequence, closing)
        if opened_at > closed_at and position - opened_at >= budget[slot]:
            tail = sequence[max(opened_at, position - len(end_marker)) :].tolist()
            num_written = max(n for n in range(len(end_marker)) if _ends_with(tail, end_marker[:n]))
            scores[row] = -torch.inf
            scores[row, end_marker[num_written]] = 0


def active_rows(draws: SampleRows, enabled: Tensor) -> Iterator[tuple[int, int, int]]:
    """(row, slot, position) of each row that samples for a slot that is `enabled` [slots]."""
    rows = ((draws.slots >= 0) & enabled[draws.slots]).nonzero()[:, 0]
    slots = draws.slots[rows]
    positions = draws.positions[rows]
    return zip(rows.tolist(), slots.tolist(), positions.tolist(), strict=True)


def _ends_with(tokens: list[int], suffix: list[int]) -> bool:
    return not suffix or tokens[-len(suffix) :] == suffix


def _position_after_last(tokens: Tensor, marker: Tensor) -> int:
    """The position after the last occurrence of `marker`, or 0 if there is none."""
    if len(tokens) < len(marker):
        return 0
    starts = (tokens.unfold(0, len(marker), 1) == marker).all(1).nonzero()
    return int(starts[-1]) + len(marker) if len(starts) else 0
