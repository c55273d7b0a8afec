"""Low-rank adapters: each token's result gains `up @ down @ x`, with its own request's matrices."""

import itertools
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Adapters(NamedTuple):
    """One layer's, in slots. A layer that merges several of a checkpoint's has a part for each."""

    down: Tensor  # [adapter slots, parts, largest rank, inputs]
    up: Tensor  # [adapter slots, outputs, largest rank]
    ranks: Tensor  # [adapter slots, parts] 0 leaves the part alone; what lies past a rank is stale
    owners: Tensor  # [at least tokens] the slot of each token's request, or -1 for padding
    chosen: Tensor  # [request slots] the adapter's slot, or -1 for none
    sizes: list[int]  # each part's outputs

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.sizes, initial=0))


def adapt(x: Tensor, y: Tensor, adapters: Adapters, output: Tensor) -> None:
    """Write `y` plus what adapters add into `output`, which may be `y`.

    `x` is [tokens, inputs] or, for an embedding, [tokens] ids.
    """
    owners = adapters.owners[: len(x)]
    chosen = adapters.chosen[owners].masked_fill(owners < 0, -1)
    output.copy_(y)
    for slot in chosen[chosen >= 0].unique().tolist():
        (tokens,) = (chosen == slot).nonzero(as_tuple=True)
        for part, (begin, end) in enumerate(itertools.pairwise(adapters.bounds)):
            if rank := int(adapters.ranks[slot, part]):
                down, up = adapters.down[slot, part, :rank], adapters.up[slot, begin:end, :rank]
                shrunk = F.linear(x[tokens], down) if x.ndim == 2 else down.t()[x[tokens]]
                output[tokens, begin:end] += F.linear(shrunk, up)
