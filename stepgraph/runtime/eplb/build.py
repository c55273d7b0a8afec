"""Wiring expert-parallel load balancing. Sharding has already given the layers their maps."""

from functools import partial

import numpy as np
import torch.distributed as dist

from stepgraph.config import EPLBConfig
from stepgraph.models.sharding.expert_placement import EMPTY_SLOT
from stepgraph.runtime.builder import BuildContext, DeviceResources, ExplainSections, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.eplb.balancer import ExpertBalancer
from stepgraph.runtime.eplb.layers import (
    balanced_layers,
    require_same_formats,
    share_input_scales,
)


class EPLBBuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.enable_eplb

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self._config = context.config.eplb_config or EPLBConfig()
        group = context.topology.eplb_group
        assert group
        needs_nccl = self._config.communicator == "torch_nccl" and not context.is_joining
        if needs_nccl and not group.process_groups.nccl:
            raise ValueError(
                'eplb_config\'s communicator "torch_nccl" needs a GPU of its own for each rank'
            )
        self._layers = list(balanced_layers(context.model, group.size))
        if draft := context.wiring.draft:
            self._layers += balanced_layers(draft.model, group.size)
        self.balancer: ExpertBalancer | None = None
        """None in a pipeline stage that has no experts."""

    def before_compile(self, resources: DeviceResources) -> None:
        for layer in self._layers:
            layer.make_orders_explicit()

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        if not self._layers:
            return []
        context = self.context
        updater = resources.weight_updater
        balancer = ExpertBalancer(
            self._config, self._layers, context.topology, after_move=updater.forget_layout
        )
        context.cleanup.callback(balancer.close)
        if not context.is_joining:  # such a rank becomes a copy of one that has agreed
            self._agree_with_peers(balancer)
        layer_bytes = max(sum(x.nbytes for x in layer.tensors()) for layer in self._layers)
        resources.budget.usage["moving experts (reserved)"] = layer_bytes
        updater.after_write.append(partial(share_input_scales, self._layers, balancer.group))
        context.wiring.step_hooks.append(balancer.before_every_step)
        self.balancer = balancer
        return [balancer]

    def explain(self) -> ExplainSections:
        if self.balancer is None:
            return {"Expert load balancing": [("layers", "0 in this stage")]}
        config = self._config
        stats = self.balancer.stats
        layer = self._layers[0]
        num_ranks, num_slots = layer.placement.shape
        num_redundant = layer.placement.size - layer.experts.num_experts
        when = "in the background" if config.use_async else "while steps wait"
        backend = "gloo" if self.balancer.link.through_host else "NCCL"
        window = f"by the load of the last {config.window_size:,}"
        balancedness = "not measured yet"
        if stats.windows:
            placed = self.balancer.placed_balancedness()
            balancedness = f"{stats.balancedness:.2f} in the last window, {placed:.2f} as placed"
        lines: list[tuple[str, ...]] = [
            ("layers", str(len(self._layers))),
            ("experts a rank", f"{num_slots} on {num_ranks} ranks ({num_redundant} redundant)"),
            ("rebalancing", f"every {config.step_interval:,} steps,", window),
            ("weights move", f"{when}, by {backend}"),
            ("balancedness", balancedness, "(the ranks' mean load over the busiest one's)"),
            ("experts moved", f"{stats.moved_experts:,}, after {stats.windows:,} windows"),
        ]
        return {"Expert load balancing": lines}

    def _agree_with_peers(self, balancer: ExpertBalancer) -> None:
        """All of the collectives at start-up."""
        require_same_formats(self._layers, balancer.group)
        share_input_scales(self._layers, balancer.group)
        if not balancer.link.through_host:  # all ranks must take part in NCCL's first call
            dist.all_reduce(self._layers[0].counters.clone(), group=balancer.link.group)
        if self.context.config.load_format == "dummy":  # each slot has random weights of its own
            for layer in self._layers:
                balancer.move(layer, _first_copies(layer.placement), layer.placement)


def _first_copies(placement: np.ndarray) -> np.ndarray:
    """`placement`, with each expert's other slots empty."""
    _, first_slots = np.unique(placement, return_index=True)
    firsts = np.full_like(placement, EMPTY_SLOT)
    firsts.flat[first_slots] = placement.flat[first_slots]
    return firsts
