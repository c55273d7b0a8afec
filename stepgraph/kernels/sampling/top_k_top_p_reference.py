"""PyTorch reference for min-p, top-k and top-p as a cutoff: the lowest logit that is kept."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.sampling.logit_ops_reference import active_rows


def find_cutoffs(
    scores: Tensor, draws: SampleRows, temperature: Tensor, truncation: Tensor, cutoff: Tensor
) -> None:
    """Write `cutoff` [rows] for the logits `scores` [rows, vocab].

    `truncation` is [slots, 3]: min_p, top_k and top_p, which 0, 0 and 1 turn off. Each filters what
    the one before has kept. Tokens with equal logits are kept or dropped together.
    """
    cutoff.fill_(-torch.inf)
    truncates = (truncation[:, 0] > 0) | (truncation[:, 1] > 0) | (truncation[:, 2] < 1)
    for row, slot, _ in active_rows(draws, truncates):
        min_p, top_k, top_p = truncation[slot]
        kept = scores[row]
        row_max = kept.max()
        if not row_max.isfinite():
            continue  # sampling fails this row
        if min_p > 0:
            kept = kept[kept >= row_max + temperature[slot] * min_p.log()]
        if 0 < top_k < len(kept):
            kept = kept[kept >= kept.topk(int(top_k)).values[-1]]
        if top_p < 1:
            kept = _nucleus(kept, row_max, temperature[slot], top_p)
        cutoff[row] = kept.min()


def _nucleus(logits: Tensor, row_max: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    """The fewest highest logits whose probabilities add up to `top_p`."""
    probs = ((logits - row_max) / temperature).double().exp()  # not normalized
    row_sum = probs.sum()
    # Tokens below this bound add up to less than 1 - top_p, so they need no sorting.
    is_candidate = probs >= (1 - top_p) * row_sum / len(logits)
    sorted_logits, order = logits[is_candidate].sort(descending=True)
    cumulative = probs[is_candidate][order].cumsum(0)
    num_kept = 1 + int((cumulative < top_p * row_sum).sum())
    return sorted_logits[:num_kept]
