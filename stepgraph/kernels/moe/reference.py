"""The reference for MoE: each token goes through the `top_k` MLPs that its router picks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.linear.projection_reference import Projection, project

SQRT_SOFTPLUS = "sqrtsoftplus"
SCORING_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    SQRT_SOFTPLUS: lambda logits: F.softplus(logits).sqrt(),
}
"""They turn a token's logits into routing weights."""


class Routing(NamedTuple):
    """How a router's logits become each token's top-k experts and their routing weights.

    With `groups` over 1 it is DeepSeek's grouped top-k: the experts form equal groups, and only
    those of the best `top_groups` groups may be chosen.
    """

    top_k: int
    scoring: str = "softmax"  # a key of `SCORING_FUNCTIONS`
    normalize: bool = True  # whether the top-k weights are divided by their sum
    scale: float = 1.0  # multiplies the top-k weights
    groups: int = 1
    top_groups: int = 1
    group_leaders: int = 1  # a group is ranked by the sum of its best one or two experts


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[num_tokens, num_experts] in float32, whatever the dtype of `x` and of `weight`."""
    return x.float() @ weight.float().t()


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, owners: Tensor
) -> tuple[Tensor, Tensor]:
    """The int32 top-k expert ids and their float32 routing weights, each [num_tokens, top_k].

    `bias` [num_experts] is the correction bias: it changes which experts are chosen, but not their
    weights. Ties go to the lower id. `owners` [num_tokens] is each token's request slot; padding
    has -1 there, and gets expert -1.
    """
    probs = SCORING_FUNCTIONS[routing.scoring](logits.float())
    biased_probs = probs if bias is None else probs + bias
    if routing.groups > 1:
        grouped = biased_probs.unflatten(1, (routing.groups, -1))
        group_probs = grouped.topk(routing.group_leaders).values.sum(-1)
        top_groups = _stable_topk(group_probs, routing.top_groups)
        excluded = torch.ones_like(group_probs, dtype=torch.bool).scatter(1, top_groups, False)
        biased_probs = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
    topk_ids = _stable_topk(biased_probs, routing.top_k)
    topk_weights = _routing_weights(probs, topk_ids, routing)
    return topk_ids.int().masked_fill(owners[:, None] < 0, -1), topk_weights


def route_by_hash(
    logits: Tensor, table: Tensor, token_ids: Tensor, routing: Routing, owners: Tensor
) -> tuple[Tensor, Tensor]:
    """`route` for hash routing: `table` [vocab_size, top_k] has the experts of each token id.

    Later operations take an expert once for a token. So if a row repeats one, its first mention
    gets the weights of all, and the others become -1.
    """
    is_padding = owners < 0
    topk_ids = table[token_ids.masked_fill(is_padding, 0)].long()
    probs = SCORING_FUNCTIONS[routing.scoring](logits.float())
    is_same = topk_ids[:, :, None] == topk_ids[:, None, :]
    topk_weights = _routing_weights(probs, topk_ids, routing) * is_same.sum(2)
    is_repeat = is_same.tril(-1).any(2)
    return topk_ids.int().masked_fill(is_repeat | is_padding[:, None], -1), topk_weights


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    addends: tuple[Tensor | None, Tensor | None],
) -> Tensor:
    """Fused MoE: the weighted sum of each token's experts' results, plus `addends`.

    `chosen` and `shares` are the top-k ids and weights from `route`. Expert -1 adds nothing. An
    addend has the shape of `x`, and is typically the residual or a shared expert's result.
    """
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, topk_index = (chosen == expert).nonzero().unbind(1)
        y = x[tokens]
        for layer in (up, down):
            y = project(y, None, layer.of_expert(expert))
        output.index_add_(0, tokens, y * shares[tokens, topk_index, None])
    for addend in addends:
        if addend is not None:
            output = output + addend
    return output.to(x.dtype)


def _routing_weights(probs: Tensor, topk_ids: Tensor, routing: Routing) -> Tensor:
    topk_weights = probs.gather(1, topk_ids)
    if routing.normalize:
        topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)
    return topk_weights * routing.scale


def _stable_topk(values: Tensor, k: int) -> Tensor:
    """The indices of each row's `k` largest values. Ties go to the lower index."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :k]
