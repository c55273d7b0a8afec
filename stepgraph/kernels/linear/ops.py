"""Operations for products: what passes make of linear layers; packed ones; experts; adapters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.collectives import all_gather_rows, reduce_scatter_rows
from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.platforms import find_platform

PROJECT = "stepgraph::project"
MIX_EXPERTS = "stepgraph::mix_experts"
ADAPT = "stepgraph::adapt"


class ProjectCall(NamedTuple):
    """The arguments of `stepgraph::project`: tensors in a model, and nodes in a pass."""

    x: Any
    norm: str = ""
    gain: Any = None
    shift: Any = None
    eps: float = 0.0
    data: Any = None
    scales: Any = None
    zeros: Any = None
    order: Any = None
    bias: Any = None
    activation: str = ""
    gated: bool = False
    factor: float = 1.0
    platform: str = ""


def _project(
    x: Tensor, norm: str, gain: Tensor | None, shift: Tensor | None, eps: float, data: Tensor,
    scales: Tensor | None, zeros: Tensor | None, order: Tensor | None, bias: Tensor | None,
    activation: str, gated: bool, factor: float, platform: str,
) -> Tensor:  # fmt: skip
    before = Norm(norm, gain, shift, eps) if norm else None
    projection = Projection(Weight(data, scales, zeros, order), bias, activation, gated, factor)
    return find_platform(platform).project(x.contiguous(), before, projection)


def _add_and_project(
    x: Tensor, into_data: Tensor, into_scales: Tensor | None, into_zeros: Tensor | None,
    into_order: Tensor | None, into_bias: Tensor | None, into_factor: float,
    residual: Tensor, norm: str, gain: Tensor | None, shift: Tensor | None, eps: float,
    data: Tensor | None, scales: Tensor | None, zeros: Tensor | None, order: Tensor | None,
    bias: Tensor | None, activation: str, gated: bool, factor: float, platform: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    weight = Weight(into_data, into_scales, into_zeros, into_order)
    into, onward = Projection(weight, into_bias, factor=into_factor), None
    if data is not None:
        onward = Projection(Weight(data, scales, zeros, order), bias, activation, gated, factor)
    run = find_platform(platform).add_and_project
    return run(x.contiguous(), into, residual.contiguous(), Norm(norm, gain, shift, eps), onward)


def _router_logits(x: Tensor, weight: Tensor, platform: str) -> Tensor:
    return find_platform(platform).router_logits(x.contiguous(), weight)


def _like_router_logits(x: Tensor, weight: Tensor, platform: str) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def _mix_experts(
    x: Tensor, logits: Tensor, bias: Tensor | None, owners: Tensor, top_k: int, scoring: str,
    normalize: bool, scale: float, groups: int, top_groups: int, group_leaders: int,
    up_data: Tensor, up_scales: Tensor | None, up_zeros: Tensor | None, up_order: Tensor | None,
    data: Tensor, scales: Tensor | None, zeros: Tensor | None, order: Tensor | None,
    activation: str, platform: str, first_expert: int, replicas: list[int], factor: float,
    first: Tensor | None, second: Tensor | None,
) -> Tensor:  # fmt: skip
    """The mixture times `factor`, plus the addends `first` and `second`: a pass fills these in.

    The weights are of the experts from `first_expert` on. `replicas` bring their tokens too.
    """
    routing = Routing(top_k, scoring, normalize, scale, groups, top_groups, group_leaders)
    up = Projection(Weight(up_data, up_scales, up_zeros, up_order), None, activation, True)
    down = Projection(Weight(data, scales, zeros, order), factor=factor)
    x, logits, *addends = (y if y is None else y.contiguous() for y in (x, logits, first, second))  # type: ignore[assignment]
    operations = find_platform(platform)
    chosen, shares = operations.route(logits, bias, routing, owners)
    if len(data) == logits.shape[1]:
        return operations.mix_experts(x, chosen, shares, up, down, addends)
    if replicas:  # one message of 32-bit words for the three
        parts = [y.view(torch.int32) for y in (x, chosen, shares)]
        words = all_gather_rows(torch.cat(parts, 1), replicas).split([y.shape[1] for y in parts], 1)
        x, chosen, shares = (
            y.contiguous().view(z.dtype) for y, z in zip(words, (x, chosen, shares), strict=True)
        )
    foreign = (chosen < first_expert) | (chosen >= first_expert + len(data))
    chosen = (chosen - first_expert).masked_fill(foreign, -1)
    y = operations.mix_experts(x, chosen, shares, up, down, (None, None))
    y = reduce_scatter_rows(y, replicas) if replicas else y
    return sum((addend for addend in addends if addend is not None), y)


def _adapt(
    x: Tensor, y: Tensor, down: Tensor, up: Tensor, ranks: Tensor, owners: Tensor, chosen: Tensor,
    sizes: list[int], platform: str,
) -> Tensor:  # fmt: skip
    adapters, output = Adapters(down, up, ranks, owners, chosen, sizes), y.new_empty(y.shape)
    find_platform(platform).adapt(x.contiguous(), y.contiguous(), adapters, output)
    return output


def _like_projected(*arguments: Any) -> Tensor:
    call = ProjectCall(*arguments)
    if call.data is None:
        return call.x.new_empty(call.x.shape)
    return call.x.new_empty((call.x.shape[0], call.data.shape[0] // (2 if call.gated else 1)))


def _like_added_and_projected(*arguments: Any) -> tuple[Tensor, Tensor]:
    """From the residual on, its arguments are a projection's."""
    onward = ProjectCall(*arguments[-len(ProjectCall._fields) :])
    return onward.x.new_empty(onward.x.shape), _like_projected(*onward)


define_op(PROJECT, _project, _like_projected)
define_op("stepgraph::add_and_project", _add_and_project, _like_added_and_projected)
define_op("stepgraph::router_logits", _router_logits, _like_router_logits)
define_op(MIX_EXPERTS, _mix_experts, lambda x, *_: x.new_empty(x.shape))
define_op(ADAPT, _adapt, lambda x, y, *_: y.new_empty(y.shape))
