"""The operation that load balancing puts between `moe_route` and `moe_compute`."""

from torch import Tensor

from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.platforms import find_platform

MAP_EXPERTS = "stepgraph::map_experts"


def _map_experts(topk_ids: Tensor, physical_ids: Tensor, load: Tensor, platform: str) -> Tensor:
    return find_platform(platform).map_experts(topk_ids.contiguous(), physical_ids, load)


def _like_ids(topk_ids: Tensor, physical_ids: Tensor, load: Tensor, platform: str) -> Tensor:
    return topk_ids.new_empty(topk_ids.shape)


# `load` is not declared as mutated. Nothing in a model reads it, and no pass fuses across a
# mutation.
define_op(MAP_EXPERTS, _map_experts, _like_ids)
