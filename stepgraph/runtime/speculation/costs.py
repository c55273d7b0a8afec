"""What drafts add to a step, estimated from the weights. Only the ratios matter.

Attention's reads are left out. Drafts share them, so on long contexts the estimate is too high.
"""

import math
from dataclasses import dataclass

import torch
from torch import nn

from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.layers.linear import Matrix
from stepgraph.models.layers.moe import Experts


@dataclass(frozen=True)
class _Machine:
    bytes_a_second: float
    flops: float
    layer_seconds: tuple[float, float]  # of launches, for one or two tokens and for more


_CARD = _Machine(3e12, 8e14, (12e-6, 20e-6))  # an H100
_CPU = _Machine(2e10, 1e11, (4e-4, 6e-4))


def draft_costs(target: nn.Module, drafter: nn.Module | None, width: int, rows: int) -> list[float]:
    """For 1 to `rows` rows, a step with drafts as a multiple of a step without."""
    verifying, drafting = _Forward(target), _Forward(drafter) if drafter else lambda tokens: 0
    return [
        (verifying(count * width) + (width - 1) * drafting(count)) / verifying(count)
        for count in range(1, rows + 1)
    ]


class _Forward:
    def __init__(self, model: nn.Module) -> None:
        example = next(model.parameters())
        self._machine, self._itemsize = _CPU if example.is_cpu else _CARD, example.itemsize
        self._layers = sum(isinstance(module, CachedLayer) for module in model.modules())
        shares = {
            matrix: module.top_k / module.count
            for module in model.modules()
            if isinstance(module, Experts)
            for matrix in module.children()
        }
        # Elements, by the share of them that a token uses and by their bytes.
        self._weights: dict[tuple[float, float], int] = {}
        for matrix in (module for module in model.modules() if isinstance(module, Matrix)):
            elements = torch.Size(matrix.shape).numel()
            size = matrix.packed.tensors()[0].nbytes / elements if matrix.packed else self._itemsize
            kind = shares.get(matrix, 1.0), size
            self._weights[kind] = self._weights.get(kind, 0) + elements

    def __call__(self, tokens: int) -> float:
        read = flops = 0.0
        for (share, size), elements in self._weights.items():
            size = size if tokens <= 2 else self._itemsize  # unpacking for tiles takes as long
            read += elements * size * (1 - (1 - share) ** tokens)
            flops += 2 * elements * share * tokens
        machine = self._machine
        work = math.hypot(read / machine.bytes_a_second, flops / machine.flops)
        return work + self._layers * machine.layer_seconds[tokens > 2]
