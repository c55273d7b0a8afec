"""Operations of MoE layers. `x` is [num_tokens, hidden_size]."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.moe.reference import Routing


class RouterLogits(Protocol):
    """The router's logits, [num_tokens, num_experts] in float32."""

    def __call__(self, x: Tensor, weight: Tensor, /) -> Tensor: ...


class Route(Protocol):
    """Top-k routing: each token's expert ids and routing weights. `owners` is its slot."""

    def __call__(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, owners: Tensor, /
    ) -> tuple[Tensor, Tensor]: ...


class RouteByHash(Protocol):
    """Hash routing: `table` has the experts of each token id, and `logits` give their weights."""

    def __call__(
        self, logits: Tensor, table: Tensor, token_ids: Tensor, routing: Routing, owners: Tensor, /
    ) -> tuple[Tensor, Tensor]: ...


class MapExperts(Protocol):
    """For load balancing: the physical expert of each top-k id. It adds their counts to `load`."""

    def __call__(self, topk_ids: Tensor, physical_ids: Tensor, load: Tensor, /) -> Tensor: ...


class MixExperts(Protocol):
    """Fused MoE over the top-k ids `chosen` and routing weights `shares`, plus `addends`."""

    def __call__(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        up: Projection,
        down: Projection,
        addends: tuple[Tensor | None, Tensor | None],
        /,
    ) -> Tensor: ...
