"""The PyTorch reference for penalties. They change `scores`, the logits [rows, vocab], in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.batch import History, SampleRows
from stepgraph.kernels.sampling.logit_ops_reference import active_rows


@dataclass(frozen=True)
class PenaltyTables:
    """Each slot's repetition, frequency and presence penalties, and its token counts."""

    strengths: Tensor
    """[slots, 4] The three penalties, then 1 if the prompt has token ids and 0 for embeddings."""
    first_draw: Tensor
    """[slots] Position of the first sample since admission. 0 turns the penalties off."""
    counts: Tensor
    """[slots, vocab] 2 * (the token's count in the output) + (1 if it is in the prompt)."""


def penalize(scores: Tensor, draws: SampleRows, history: History, tables: PenaltyTables) -> None:
    """Apply the repetition, frequency and presence penalties.

    A slot's first sample rebuilds its counts. The draft tokens before a row count as output.
    """
    vocab_size = tables.counts.shape[1]
    for row, slot, position in active_rows(draws, tables.first_draw > 0):
        repetition, frequency, presence, prompt_has_ids = tables.strengths[slot]
        counts = tables.counts[slot]
        tokens = history.tokens[slot, :position]
        if position == tables.first_draw[slot]:
            prompt, output = tokens.tensor_split([int(history.prompt_length[slot])])
            counts[:] = 2 * output.bincount(minlength=vocab_size)
            counts[prompt] |= int(prompt_has_ids)
        num_drafts = row % draws.width
        if num_drafts:
            counts = counts + 2 * tokens[-num_drafts:].bincount(minlength=vocab_size)
        seen = counts.nonzero()[:, 0]
        output_counts = counts[seen] >> 1
        logits = scores[row, seen]
        logits = torch.where(logits > 0, logits / repetition, logits * repetition)
        scores[row, seen] = logits - frequency * output_counts - presence * (output_counts > 0)


def count_tokens(draws: SampleRows, history: History, tables: PenaltyTables) -> None:
    """Add the tokens that were sampled and accepted to the penalties' counts."""
    for _, slot, position in active_rows(draws, tables.first_draw > 0):
        tables.counts[slot, history.tokens[slot, position]] += 2
