"""What a checkpoint decides of a model's tensors besides their values."""

import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.layers.linear import LinearBase, QuantizedWeight
from stepgraph.models.loading.weights import allocate_weights, untie_head
from stepgraph.models.quantization.method import QuantizedLinearMethod
from stepgraph.runtime.planning.plan import Plan


@dataclass(frozen=True)
class WeightLayout:
    """With it, another model of the same shard gets the same tensors without the checkpoint."""

    quantized: dict[str, tuple[QuantizedLinearMethod, QuantizedWeight]]
    """By layer. The weights are on the meta device."""
    layers_with_kv_scales: list[str]
    is_head_tied: bool

    @classmethod
    def of(cls, model: Backbone) -> Self:
        quantized = {}
        layers_with_kv_scales = []
        for path, layer in model.named_modules():
            if isinstance(layer, LinearBase) and layer.quantized is not None:
                assert isinstance(layer.linear_method, QuantizedLinearMethod)
                quantized[path] = layer.linear_method, _without_values(layer.quantized)
            elif isinstance(layer, CachedLayer) and layer.kv_scales is not None:
                layers_with_kv_scales.append(path)
        return cls(quantized, layers_with_kv_scales, _is_head_tied(model))

    def allocate(self, model: Backbone, plan: Plan) -> None:
        """In place of loading. The tensors are left uninitialized."""
        modules = dict(model.named_modules())
        for path, (method, weight) in self.quantized.items():
            method.install(modules[path], weight)
        for path in self.layers_with_kv_scales:
            modules[path].kv_scales = torch.ones(2, dtype=torch.float32)
        lm_head = model.get_lm_head()
        if lm_head and not self.is_head_tied:  # a checkpoint may untie what its config ties
            untie_head(model, nn.Parameter(torch.empty_like(lm_head.weight), requires_grad=False))
        allocate_weights(model, plan.device, plan.dtype, {})
        model.finish_loading()


def _without_values(weight: QuantizedWeight) -> QuantizedWeight:
    # A tensor that is in deepcopy's memo is replaced by its entry.
    memo = {id(x): torch.empty_like(x, device="meta") for x in weight.buffers()}
    return copy.deepcopy(weight, memo)


def _is_head_tied(model: Backbone) -> bool:
    lm_head = model.get_lm_head()
    parameters = model.named_parameters(remove_duplicate=False)
    return lm_head is not None and sum(x is lm_head.weight for _, x in parameters) > 1
