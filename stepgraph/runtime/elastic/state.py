"""What a new rank gets from a live one: its weights as they are now, and what goes with them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.lora.request import LoRARequest
from stepgraph.metrics import EPLBStats
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import QuantizedWeight
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.eplb.balancer import ExpertBalancer
from stepgraph.runtime.lora.files import Adapter
from stepgraph.runtime.lora.slots import LoRAManager
from stepgraph.runtime.weights.updates import UpdateHistory, WeightUpdater, checkpoint_tensors
from stepgraph.torch_private.state import module_hooks

_CHUNK_BYTES = 2**26
"""Bounds what a copy through the host takes there."""


@dataclass(frozen=True)
class HostState:
    """All but the model's tensors. It reaches a new rank through the parent."""

    structure: list[Any]
    history: UpdateHistory
    input_scales: list[dict[str, float]]
    eplb_stats: EPLBStats
    last_expert_load: list[np.ndarray] | None
    adapters: list[tuple[LoRARequest, Adapter]]
    """Those of `add_lora`, whose files may have changed since."""

    @classmethod
    def of(cls, engine: Engine) -> Self:
        (updater,) = engine.features_of(WeightUpdater)
        (balancer,) = engine.features_of(ExpertBalancer)
        return cls(
            structure=_structure(engine.model),
            history=updater.history(),
            input_scales=[x.input_scale_of_part for x in _quantized_weights(engine.model)],
            eplb_stats=balancer.stats,
            last_expert_load=balancer.last_load,
            adapters=[x for manager in engine.features_of(LoRAManager) for x in manager.added()],
        )

    def give_to(self, engine: Engine) -> None:
        if _structure(engine.model) != self.structure:
            raise ValueError(
                "the running model has layers or hooks that a new one lacks, as after apply_model"
            )
        (updater,) = engine.features_of(WeightUpdater)
        updater.adopt_history(self.history)
        (balancer,) = engine.features_of(ExpertBalancer)
        balancer.stats = self.eplb_stats
        balancer.last_load = self.last_expert_load
        for weight, scales in zip(_quantized_weights(engine.model), self.input_scales, strict=True):
            weight.input_scale_of_part = scales
        for manager in engine.features_of(LoRAManager):
            for lora, adapter in self.adapters:
                manager.add(lora, adapter)


def copy_weights(model: Backbone, peers: Group, num_old: int) -> None:
    """New replica r gets those of replica r % num_old. `peers` has one rank of each replica."""
    groups = peers.process_groups
    group = groups.nccl or groups.gloo
    for tensor in checkpoint_tensors(model):
        whole = tensor.contiguous()
        for chunk in whole.view(-1).view(torch.uint8).split(_CHUNK_BYTES):
            if peers.index < num_old:
                for peer in range(peers.index + num_old, peers.size, num_old):
                    dist.send(chunk if groups.nccl else chunk.cpu(), group=group, group_dst=peer)
            else:
                _receive(chunk, group, peers.index % num_old, through_host=not groups.nccl)
        if peers.index >= num_old and whole is not tensor:
            tensor.copy_(whole)


def _receive(chunk: Tensor, group: Any, peer: int, through_host: bool) -> None:
    received = torch.empty_like(chunk, device="cpu") if through_host and chunk.is_cuda else chunk
    dist.recv(received, group=group, group_src=peer)
    if received is not chunk:
        chunk.copy_(received)


def _structure(model: Backbone) -> list[Any]:
    modules = [(name, type(x).__name__, len(module_hooks(x))) for name, x in model.named_modules()]
    return modules + [(tensor.shape, tensor.dtype) for tensor in checkpoint_tensors(model)]


def _quantized_weights(model: Backbone) -> list[QuantizedWeight]:
    return [module for module in model.modules() if isinstance(module, QuantizedWeight)]
