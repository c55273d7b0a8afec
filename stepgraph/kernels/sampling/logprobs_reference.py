"""Logprobs and ranks of chosen tokens and their best alternatives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws

_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class LogprobQuery:
    """What each slot wants to know about its logits."""

    count: Tensor  # [slots] alternatives beside the chosen token; -1 asks for nothing at all
    listed: Tensor | None = None  # [slots, limit] the alternatives; -1 first means the best ones
    temperature: Tensor | None = None  # [slots] divides the logits, unless it is 0
    cutoff: Tensor | None = None  # [rows] logits below it count as -inf
    normalize: bool = True  # False reports logits


def rank_tokens(
    logits: Tensor, draws: Draws, tokens: Tensor, query: LogprobQuery, entries: Tensor
) -> None:
    """Write (id, logprob's bits, rank) `entries` [rows, width, 3] for the rows that ask.

    The first entry is the token that `tokens` holds at the row's position, and alternatives
    follow as far as there is room. Of equal logits, the lower id has the better rank.
    It never waits for the device, so a GPU can use it for rows too wide for the kernel.
    """
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        slots = draws.slots[rows].clamp(min=0)
        scores = logits[rows].float() + 0.0  # -0.0 and 0.0 are a tie
        if query.cutoff is not None:
            scores.masked_fill_(scores < query.cutoff[rows, None], -torch.inf)

        chosen = tokens[slots, draws.positions[rows]].long().clamp(0, scores.shape[1] - 1)
        listed = None if query.listed is None else query.listed[slots]
        ids, ranks = _rank(scores, chosen[:, None], listed, entries.shape[1] - 1)

        if query.normalize:
            scores -= scores.amax(1, keepdim=True)
        if query.temperature is not None:
            heat = query.temperature[slots, None]
            scores /= torch.where(heat > 0, heat, 1)
        values = scores.gather(1, ids)
        if query.normalize:
            # In 64 bits, the order of the sum, which goes by the number of rows, rounds away.
            values -= scores.exp_().sum(1, keepdim=True, dtype=torch.float64).log_().float()
        entries[rows] = torch.stack([ids.int(), values.view(torch.int32), ranks.int()], 2)


def _rank(
    scores: Tensor, chosen: Tensor, listed: Tensor | None, width: int
) -> tuple[Tensor, Tensor]:
    vocab = torch.arange(scores.shape[1], device=scores.device)
    bits = scores.view(torch.int32)
    order = ((bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32) - vocab  # no two are equal
    ids = order.topk(width).indices
    ranks = (vocab[:width] + 1).expand_as(ids).clone()
    if listed is not None:
        named = listed[:, :width].long().clamp(0, len(vocab) - 1)
        for column, token in enumerate(named.split(1, dim=1) if width else ()):
            uses, here = listed[:, :1] >= 0, slice(column, column + 1)
            ids[:, here] = torch.where(uses, token, ids[:, here])
            ranks[:, here] = torch.where(uses, _rank_of(order, token), ranks[:, here])
    return torch.cat([chosen, ids], 1), torch.cat([_rank_of(order, chosen), ranks], 1)


def _rank_of(order: Tensor, token: Tensor) -> Tensor:
    return (order >= order.gather(1, token)).sum(1, keepdim=True)
