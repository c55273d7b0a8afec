"""Overwriting a loaded model's weights in place, from tensors with a checkpoint's names."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.linear import Matrix
from stepgraph.models.loading.weights import check_weight, weight_targets
from stepgraph.models.quantization.packing import Packer

Writes = dict[str, Callable[[], object]]
"""By the weight that each fills. Tied weights go by their first name."""


class Overwriter:
    def __init__(self, model: CausalLM, packer: Packer | None) -> None:
        self._model, self._packer, self._targets = model, packer, dict(weight_targets(model))
        first: dict[int, str] = {}
        named = model.named_parameters(remove_duplicate=False)
        self._place = {name: first.setdefault(id(x), name) for name, x in named}
        self._pieces = {
            piece.name: (module, piece)
            for path, module in model.named_modules()
            if isinstance(module, Matrix)
            for piece in module.pieces(path)
        }
        packed = {f"{name}.weight" for name, (matrix, _) in self._pieces.items() if matrix.packed}
        self.buffers = frozenset(name for name, _ in model.named_buffers()) & self._targets.keys()
        self.weights = (
            frozenset(self._place.get(x, x) for x in self._targets) - self.buffers | packed
        )
        """All that a trainer has as parameters."""

    def plan(self, pairs: Iterable[tuple[str, Tensor]]) -> Writes:
        """Check everything, and write nothing yet."""
        tensors = dict(own for pair in pairs for own in self._model.own_tensors(*pair))
        writes: Writes = {}
        if self._packer:
            writes, tensors = self._packer.plan_writes(self._pieces, tensors)
        sources: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if name not in self._targets:
                known = checks.nearest(name, self._targets)
                raise ValueError(f"the model has no weight {name}; {known}")
            check_weight(name, tensor, self._targets[name])
            place = self._place.get(name, name)
            tied = sources.setdefault(place, tensor)
            if tied is not tensor and not torch.equal(tied, tensor.to(tied)):
                raise ValueError(f"{name} differs from {place}, and this model ties the two")
            writes[place] = partial(self._targets[name].copy_, tensor)
        return writes
