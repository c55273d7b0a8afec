"""The MoE layers that are balanced, and what their ranks must have alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.linear.quantize_reference import STATIC
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import LinearBase, QuantizedWeight
from stepgraph.models.layers.moe import Experts
from stepgraph.models.sharding.expert_placement import apply_placement, initial_placement
from stepgraph.runtime.distributed.topology import Group


@dataclass
class BalancedLayer:
    """One MoE layer of the model or of its drafter. It owns the layer's placement."""

    model: Backbone
    path: str
    experts: Experts
    placement: np.ndarray

    @property
    def projections(self) -> tuple[LinearBase, LinearBase]:
        return self.experts.gate_up_proj, self.experts.down_proj

    @property
    def counters(self) -> Tensor:
        """[num_experts] on the device: the tokens that this replica has routed to each so far."""
        assert self.experts.expert_load is not None
        return self.experts.expert_load

    def tensors(self) -> list[Tensor]:
        """All that is stored for each expert, as [slots, ...], whatever the format."""
        tensors: list[Tensor | None] = []
        for projection in self.projections:
            held = projection.quantized
            tensors += held.as_weight() if held else [projection.weight]
            tensors.append(projection.bias)
        return [tensor for tensor in tensors if tensor is not None]

    def make_orders_explicit(self) -> None:
        """Loading stores no activation order if, by chance, this rank's experts need none."""
        for projection in self.projections:
            held = projection.quantized
            act_order = getattr(projection.linear_method, "act_order", False)
            if held and act_order and held.order is None:
                num_slots, _, num_inputs = projection.shape
                in_order = torch.arange(num_inputs, dtype=torch.int32, device=held.data.device)
                held.order = in_order.repeat(num_slots, 1)

    def set_placement(self, placement: np.ndarray, rank: int, replica: int) -> None:
        """Call it between two steps, once the weights are in their new slots."""
        apply_placement(self.model.shard, self.path, self.experts, placement, rank, replica)
        self.placement = placement


def balanced_layers(model: Backbone, num_ranks: int) -> Iterator[BalancedLayer]:
    """Those that sharding has given a map, in the placement that it gave them."""
    for path, layer in model.named_modules():
        if isinstance(layer, Experts) and layer.physical_ids is not None:
            num_redundant = layer.num_physical_experts - layer.num_experts
            placement = initial_placement(layer.num_experts, num_redundant, num_ranks)
            yield BalancedLayer(model, path, layer, placement)


def require_same_formats(layers: Sequence[BalancedLayer], group: Group) -> None:
    """Any expert must fit any rank's slots. All ranks call it."""
    formats = [_describe_format(layer) for layer in layers]
    for theirs in group.all_gather_object(formats):
        for layer, own, other in zip(layers, formats, theirs, strict=True):
            if own != other:
                raise ValueError(
                    f"enable_eplb cannot move the experts of {layer.path}: they are not all "
                    "quantized alike"
                )


def share_input_scales(layers: Sequence[BalancedLayer], group: Group) -> None:
    """Give each W8A8 layer the largest static scale of all its experts, as one rank would have.

    The largest of a rank's own would change with every move. All ranks call it.
    """
    weights: list[QuantizedWeight] = []
    own_scales = []
    for layer in layers:
        for projection in layer.projections:
            weight = projection.quantized
            if weight and weight.input_scheme == STATIC:
                parts = projection.weight_parts(f"{layer.path}.")
                weights.append(weight)
                own_scales.append({x.name: weight.input_scale_of_part[x.name] for x in parts})
    if not weights:
        return
    of_each_rank = group.all_gather_object(own_scales)
    for index, weight in enumerate(weights):
        weight.set_input_scales(
            {name: scale for theirs in of_each_rank for name, scale in theirs[index].items()}
        )


def _describe_format(layer: BalancedLayer) -> tuple[object, ...]:
    schemes = [x.quantized.input_scheme for x in layer.projections if x.quantized]
    return schemes, [(tensor.shape, tensor.dtype) for tensor in layer.tensors()]
