"""Min-p, top-k and top-p as one number a row: the lowest score that may still be drawn."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.sampling.logit_ops_reference import rows_where


def find_cutoffs(
    scores: Tensor, draws: Draws, temperature: Tensor, truncation: Tensor, cutoff: Tensor
) -> None:
    """`truncation` is [slots, 3]: min_p, top_k and top_p, which 0, 0 and 1 turn off.

    Each works on what the one before has left, and tokens with equal scores share one fate.
    """
    cutoff.fill_(-torch.inf)
    truncates = (truncation[:, 0] > 0) | (truncation[:, 1] > 0) | (truncation[:, 2] < 1)
    for row, slot, _ in rows_where(draws, truncates):
        (min_p, top_k, top_p), heat = truncation[slot], temperature[slot]
        left, top = scores[row], scores[row].max()
        if not top.isfinite():
            continue  # the draw fails it
        if min_p > 0:
            left = left[left >= top + heat * min_p.log()]
        if 0 < top_k < len(left):
            left = left[left >= left.topk(int(top_k)).values[-1]]
        if top_p < 1:
            left = _nucleus(left, top, heat, top_p)
        cutoff[row] = left.min()


def _nucleus(scores: Tensor, top: Tensor, heat: Tensor, top_p: Tensor) -> Tensor:
    masses = ((scores - top) / heat).double().exp()
    total = masses.sum()
    # All the tokens below this bound together weigh less than what is cut off.
    heavy = masses >= (1 - top_p) * total / len(scores)
    ordered, order = scores[heavy].sort(descending=True)
    return ordered[: 1 + int((masses[heavy][order].cumsum(0) < top_p * total).sum())]
