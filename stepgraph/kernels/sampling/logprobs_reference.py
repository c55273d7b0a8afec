"""PyTorch reference for the logprobs and ranks of sampled tokens and their alternatives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows

_ROWS_PER_CHUNK = 16


@dataclass(frozen=True)
class LogprobQuery:
    """Which logprobs each slot asks for, and how they are computed."""

    count: Tensor  # [slots] alternatives beside the sampled token; -1 asks for no logprobs
    listed: Tensor | None = None  # [slots, limit] their token ids; -1 first asks for the top ones
    temperature: Tensor | None = None  # [slots] divides the logits, unless it is 0
    cutoff: Tensor | None = None  # [rows] logits below it count as -inf
    normalize: bool = True  # False reports logits in place of logprobs


def rank_tokens(
    logits: Tensor, draws: SampleRows, tokens: Tensor, query: LogprobQuery, entries: Tensor
) -> None:
    """Write `entries` [rows, num_entries, 3] of int32: (token id, logprob's bits, rank).

    The first entry is for the token that `tokens` [slots, max_model_len] holds at the row's
    position. Alternatives fill the rest. Of equal logits, the lower id has the better rank.

    It never synchronizes with the device, so a GPU uses it for more entries than the kernel suits.
    """
    vocab_size = logits.shape[1]
    num_alternatives = entries.shape[1] - 1
    for start in range(0, len(logits), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        slots = draws.slots[rows].clamp(min=0)
        chunk = logits[rows].float() + 0.0  # copies, and turns -0.0 into 0.0 so that they tie
        if query.cutoff is not None:
            chunk.masked_fill_(chunk < query.cutoff[rows, None], -torch.inf)

        sampled = tokens[slots, draws.positions[rows]].long().clamp(0, vocab_size - 1)
        listed = None if query.listed is None else query.listed[slots]
        token_ids, ranks = _token_ids_and_ranks(chunk, sampled[:, None], listed, num_alternatives)

        if query.normalize:
            chunk -= chunk.amax(1, keepdim=True)
        if query.temperature is not None:
            temperature = query.temperature[slots, None]
            chunk /= torch.where(temperature > 0, temperature, 1)
        logprobs = chunk.gather(1, token_ids)
        if query.normalize:
            # The order of the sum depends on the number of rows. In float64 that does not show.
            row_sum = chunk.exp_().sum(1, keepdim=True, dtype=torch.float64)
            logprobs -= row_sum.log_().float()
        entries[rows] = torch.stack([token_ids.int(), logprobs.view(torch.int32), ranks.int()], 2)


def _token_ids_and_ranks(
    logits: Tensor, sampled: Tensor, listed: Tensor | None, num_alternatives: int
) -> tuple[Tensor, Tensor]:
    """Both are [rows, 1 + num_alternatives], with the `sampled` [rows, 1] token first."""
    vocab = torch.arange(logits.shape[1], device=logits.device)
    # Distinct int64 keys that sort as the logits do, with the token id to break ties.
    bits = logits.view(torch.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    sort_keys = (ordered_bits.long() << 32) - vocab

    token_ids = sort_keys.topk(num_alternatives).indices
    ranks = (vocab[:num_alternatives] + 1).expand_as(token_ids).clone()
    if listed is not None:
        uses_list = listed[:, :1] >= 0
        listed_ids = listed[:, :num_alternatives].long().clamp(0, len(vocab) - 1)
        for index in range(listed_ids.shape[1]):
            column = slice(index, index + 1)
            token = listed_ids[:, column]
            token_ids[:, column] = torch.where(uses_list, token, token_ids[:, column])
            ranks[:, column] = torch.where(uses_list, _rank_of(sort_keys, token), ranks[:, column])
    token_ids = torch.cat([sampled, token_ids], 1)
    ranks = torch.cat([_rank_of(sort_keys, sampled), ranks], 1)
    return token_ids, ranks


def _rank_of(sort_keys: Tensor, token: Tensor) -> Tensor:
    return (sort_keys >= sort_keys.gather(1, token)).sum(1, keepdim=True)
