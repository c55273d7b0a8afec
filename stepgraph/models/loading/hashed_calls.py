"""The fixed form in which `forward_digest` hashes our linear and MoE operations.

The digest is part of stored KV connector keys. An operation's own arguments may be renamed or
reordered, but a change to this form makes users' entries miss, and needs a new `KEY_VERSION`.
"""

from typing import Any

from stepgraph.kernels.linear.ops import ProjectCall, WeightArguments
from stepgraph.kernels.moe.ops import ComputeCall, RouteCall

HashedCall = tuple[str, tuple[Any, ...]]
"""A name and a list of arguments."""


def hashed_projection(call: ProjectCall) -> HashedCall:
    arguments = (call.x, *call.norm, *_tensors(call.weight), *call.epilogue, call.platform)
    return "stepgraph.project", arguments


def hashed_moe(route: RouteCall, compute: ComputeCall) -> HashedCall:
    """A layer's two operations are hashed as one."""
    return "stepgraph.mix_experts", (
        compute.x,
        route.logits,
        route.correction_bias,
        route.token_slots,
        *route.routing,
        *_tensors(compute.gate_up),
        *_tensors(compute.down),
        compute.activation,
        compute.platform,
        compute.shard.first_expert,
        compute.shard.replica_ranks,
        compute.factor,
        compute.first_addend,
        compute.second_addend,
    )


def _tensors(weight: WeightArguments) -> tuple[Any, ...]:
    """Without the format: the key covers the config and the weights' dtypes already."""
    return weight.data, weight.scales, weight.zeros, weight.order
