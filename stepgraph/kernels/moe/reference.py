"""A mixture of experts: each token goes through the few gated MLPs that its router picks."""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.linear.projection_reference import Projection, project


class Routing(NamedTuple):
    """How a router's logits become a choice of experts, and each one's share."""

    top_k: int
    scoring: str = "softmax"  # or "sigmoid"
    normalize: bool = True  # whether the chosen scores are divided by their sum
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # only experts of so many groups may be chosen
    group_leaders: int = 1  # a group counts as the sum of its best one or two experts


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, experts] in float32, whatever the type of `x` and of the [experts, size] weight."""
    return x.float() @ weight.float().t()


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, owners: Tensor
) -> tuple[Tensor, Tensor]:
    """The int32 experts and their float32 shares, each [tokens, top_k]. Padding gets expert -1.

    `bias` sways the choice but not the shares. Of equal scores, the first wins.
    """
    scores = (
        logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()
    )
    merit = scores if bias is None else scores + bias
    if routing.groups > 1:
        grouped = merit.unflatten(1, (routing.groups, -1))
        best = _first(grouped.topk(routing.group_leaders).values.sum(-1), routing.top_groups)
        barred = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
        merit = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
    chosen = _first(merit, routing.top_k)
    shares = scores.gather(1, chosen)
    if routing.normalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return chosen.int().masked_fill(owners[:, None] < 0, -1), shares * routing.scale


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    addends: tuple[Tensor | None, Tensor | None],
) -> Tensor:
    """The sum of `addends` and of the chosen experts' results. Expert -1 adds nothing."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, places = (chosen == expert).nonzero().unbind(1)
        y = x[tokens]
        for layer in (up, down):
            y = project(y, None, layer._replace(weight=layer.weight.of_expert(expert)))
        total.index_add_(0, tokens, y * shares[tokens, places, None])
    return sum((addend for addend in addends if addend is not None), total).to(x.dtype)


def _first(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
