"""Overwriting a loaded model's weights in place, from tensors with a checkpoint's names."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import LinearBase, WeightPart
from stepgraph.models.loading.mapped import release
from stepgraph.models.loading.weights import check_routing_table, check_weight, weight_targets
from stepgraph.models.quantization.kv_scales import KVScaleLoader
from stepgraph.models.quantization.loader import QuantizedLoader

WeightWrites = dict[str, Callable[[], object]]
"""Deferred copies, by the name of the weight that each fills. Tied weights use their first name."""


class WeightOverwriter:
    """Owns the map from checkpoint names to views of a loaded model's weights."""

    def __init__(
        self,
        model: Backbone,
        quantized_loader: QuantizedLoader | None,
        kv_scale_loader: KVScaleLoader | None,
    ) -> None:
        self._model = model
        self._quantized_loader = quantized_loader
        self._kv_scale_loader = kv_scale_loader
        self._targets = dict(weight_targets(model))

        self._canonical_names: dict[str, str] = {}
        """Tied parameters all map to the first of their names."""
        first_names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._canonical_names[name] = first_names.setdefault(id(parameter), name)

        self._layers: dict[str, tuple[LinearBase, WeightPart]] = {}
        """Where each of the checkpoint's linear layers lies in the model."""
        for path, module in model.named_modules():
            if isinstance(module, LinearBase):
                for part in module.weight_parts(path):
                    self._layers[part.name] = (module, part)

        unquantized = {self._canonical_names.get(name, name) for name in self._targets}
        unquantized -= {name for name, _ in model.named_buffers()}
        quantized = {
            f"{name}.weight" for name, (layer, _) in self._layers.items() if layer.quantized
        }
        self.parameter_names = frozenset(unquantized | quantized)
        """What a full update must cover: all that a trainer has as parameters, so no buffers."""

    def plan(self, pairs: Iterable[tuple[str, Tensor]], is_whole: bool = False) -> WeightWrites:
        """Check every tensor, and return the writes without running them.

        `is_whole` says that they are all of a checkpoint's.
        """
        writes: WeightWrites = {}
        if self._kv_scale_loader:
            kv_scales, pairs = self._kv_scale_loader.split(pairs)
            writes |= self._kv_scale_loader.plan_writes(self._model, kv_scales, is_whole)
        tensors: dict[str, Tensor] = {}
        checkpoint_names: dict[str, str] = {}
        for checkpoint_name, whole in pairs:
            for name, tensor in self._model.map_weights(checkpoint_name, whole):
                tensors[name] = tensor
                checkpoint_names[name] = checkpoint_name
            release(whole)
        if self._quantized_loader:
            layer_writes, tensors = self._quantized_loader.plan_writes(
                self._layers, tensors, checkpoint_names, is_whole
            )
            writes |= layer_writes
        first_given: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if name not in self._targets:
                hint = checks.nearest(name, self._targets)
                raise ValueError(f"the model has no weight {name}; {hint}")
            check_weight(name, tensor, self._targets[name])
            check_routing_table(self._model, name, tensor)
            canonical_name = self._canonical_names.get(name, name)
            tied = first_given.setdefault(canonical_name, tensor)
            if tied is not tensor and not torch.equal(tied, tensor.to(tied)):
                raise ValueError(
                    f"{name} differs from {canonical_name}, and this model ties the two"
                )
            writes[canonical_name] = partial(_copy, self._targets[name], tensor)
        return writes


def _copy(target: Tensor, tensor: Tensor) -> None:
    target.copy_(tensor)
    release(tensor)
