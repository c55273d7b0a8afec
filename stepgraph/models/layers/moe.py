"""The MoE (mixture of experts) layers that all MoE models share."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.linear.projection_reference import SWIGLU_OAI
from stepgraph.kernels.moe import expert_map_ops  # noqa: F401  (defines the operation)
from stepgraph.kernels.moe.expert_parallel import ExpertShard
from stepgraph.kernels.moe.ops import ComputeCall, RouteCall
from stepgraph.kernels.moe.reference import SCORING_FUNCTIONS, Routing
from stepgraph.kernels.op_arguments import pack
from stepgraph.models.layers.basic import activation_name
from stepgraph.models.layers.linear import (
    Linear,
    LinearBase,
    WeightPart,
    meta_float32,
    row_ranges,
    sibling_path,
)

MAX_EXPERTS = 1024
MAX_TOP_K = 32
_STACKED_PARTS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


class Router(Linear):
    """Gives each expert a logit. It stays unquantized: a small error here picks other experts.

    With `corrected`, it has DeepSeek-V3's `e_score_correction_bias`. With `float32`, the logits
    are not rounded to the model's dtype. `bias` is an ordinary one, which is added to the logits.
    """

    e_score_correction_bias: Tensor | None
    supports_lora = False

    def __init__(
        self,
        size: int,
        experts: int,
        corrected: bool = False,
        float32: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__(size, experts, bias=bias, packable=False)
        self.float32 = float32
        correction = meta_float32(experts) if corrected else None
        self.register_buffer("e_score_correction_bias", correction)

    def logits(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.float32:
            return self(x)
        logits = torch.ops.stepgraph.router_logits(x, self.weight, batch.platform)
        return logits if self.bias is None else logits + self.bias


class HashRouter(Router):
    """For hash routing: `tid2eid` has the experts of each token id. The logits only weight them."""

    tid2eid: Tensor  # [vocab_size, top_k]

    def __init__(
        self, size: int, experts: int, vocab_size: int, top_k: int, float32: bool = False
    ) -> None:
        super().__init__(size, experts, float32=float32)
        table = torch.empty((vocab_size, top_k), dtype=torch.int32, device="meta")
        self.register_buffer("tid2eid", table)

    def randomize_table(self, generator: torch.Generator) -> None:
        """For dummy weights: distinct experts for each token id, all about equally often."""
        vocab_size, top_k = self.tid2eid.shape
        device = self.tid2eid.device
        scores = torch.rand((vocab_size, self.outputs), generator=generator, device=device)
        self.tid2eid.copy_(scores.topk(top_k).indices)

    def check_table(self, name: str, table: Tensor) -> None:
        """The kernels would read an expert that does not exist."""
        if table.is_floating_point() or ((table < 0) | (table >= self.outputs)).any():
            raise ValueError(f"{name} must hold integers from 0 to {self.outputs - 1}")


class _StackedLinear(LinearBase):
    """One projection of this rank's experts, stacked as [num_experts, outputs, inputs]."""

    def __init__(self, experts: int, inputs: int, parts: Mapping[str, int], bias: bool) -> None:
        super().__init__(experts, sum(parts.values()), inputs, bias=bias)
        self.parts = dict(parts)
        self.expert_ids = list(range(experts))  # the checkpoint's expert in each slot

    def weight_parts(self, path: str) -> Iterator[WeightPart]:
        for slot, expert in enumerate(self.expert_ids):
            for name, rows in row_ranges(self.parts):
                yield WeightPart(sibling_path(path, f"{expert}.{name}"), rows, (slot,))


class Experts(nn.Module):
    """Gated MLPs, which a checkpoint names `0.gate_proj`, `0.up_proj`, `0.down_proj` and so on.

    Without `gated` there is no `gate_proj`: an expert is `down_proj(activation(up_proj(x)))`.
    With `bias`, every projection has one. `limit` clamps the gate and up projections' results.
    """

    # Only with load balancing. `expert_map_reference.py` describes them.
    physical_ids: Tensor | None
    expert_load: Tensor | None

    def __init__(
        self,
        experts: int,
        size: int,
        inner: int,
        routing: Routing,
        activation: str = "silu",
        gated: bool = True,
        bias: bool = False,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        _check_routing(experts, routing)
        self.routing: tuple[Any, ...] = tuple(routing)
        if not gated and (limit is not None or activation == SWIGLU_OAI):
            raise ValueError(f"only gated experts can have a limit or the activation {SWIGLU_OAI}")
        self.activation = activation if activation == SWIGLU_OAI else activation_name(activation)
        self.gated = gated
        self.limit = None if limit is None else checked_limit(limit)
        self.top_k = routing.top_k
        self.num_experts = experts  # of the whole layer, also when it is sharded
        self.num_physical_experts = experts  # with the copies that load balancing makes
        self.register_buffer("physical_ids", None, persistent=False)
        self.register_buffer("expert_load", None, persistent=False)
        self.all_reduce_ranks: list[int] = []
        self.shard: tuple[Any, ...] = tuple(ExpertShard())
        parts = {"gate_proj": inner, "up_proj": inner} if gated else {"up_proj": inner}
        self.gate_up_proj = _StackedLinear(experts, size, parts, bias)
        self.down_proj = _StackedLinear(experts, inner, {"down_proj": size}, bias)

    def forward(
        self, x: Tensor, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> Tensor:
        """Only a `HashRouter` needs `tokens`, the step's token ids."""
        topk_ids, topk_weights = self.route(x, router, batch, tokens)
        return self.compute(x, topk_ids, topk_weights, batch)

    def route(
        self, x: Tensor, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each token's expert ids and routing weights, [num_tokens, top_k]. Padding has id -1."""
        table = router.tid2eid if isinstance(router, HashRouter) else None
        if table is not None and tokens is None:
            raise ValueError("a HashRouter needs the step's tokens")
        route = RouteCall(
            logits=router.logits(x, batch),
            correction_bias=router.e_score_correction_bias,
            token_slots=batch.owners,
            routing=Routing(*self.routing),
            platform=batch.platform,
            run_after=[],
            expert_table=table,
            token_ids=None if table is None else tokens,
        )
        return torch.ops.stepgraph.moe_route(*pack(route))

    def compute(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, batch: Batch) -> Tensor:
        """The weighted sum of the results of the experts that `route` chose."""
        if self.physical_ids is not None:
            topk_ids = torch.ops.stepgraph.map_experts(
                topk_ids, self.physical_ids, self.expert_load, batch.platform
            )
        gate_up = self.gate_up_proj
        down = self.down_proj
        compute = ComputeCall(
            x=x,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            gate_up=gate_up.linear_method.weight_arguments(gate_up),
            down=down.linear_method.weight_arguments(down),
            activation=self.activation,
            shard=ExpertShard(*self.shard),
            platform=batch.platform,
            gated=self.gated,
            limit=self.limit,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
        )
        y = torch.ops.stepgraph.moe_compute(*pack(compute))
        if self.all_reduce_ranks:
            return torch.ops.stepgraph.all_reduce(y, self.all_reduce_ranks)
        return y

    def keep_shard(self, first: int, count: int) -> None:
        """Hold only `count` physical experts from `first` on."""
        self.shard = tuple(ExpertShard(first_expert=first))
        for projection in (self.gate_up_proj, self.down_proj):
            projection.resize(count, *projection.shape[1:])


def unstack_experts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split a tensor that stacks a layer's experts' weights, or their FP8 scales. Others pass."""
    stacked, scale, inverse = name.rpartition(".experts.")[2].partition("_scale")
    parts = _STACKED_PARTS.get(stacked)
    if tensor.ndim != 3 or ".experts." not in name or parts is None:
        yield name, tensor
        return
    for expert, matrix in enumerate(tensor):
        for part, rows in zip(parts, matrix.tensor_split(len(parts)), strict=True):
            yield sibling_path(name, f"{expert}.{part}.weight{scale}{inverse}"), rows


def checked_limit(limit: float) -> float:
    return float(checks.number("swiglu_limit", limit, 0, above=True))


def _check_routing(experts: int, routing: Routing) -> None:
    if experts > MAX_EXPERTS:
        raise ValueError(f"{experts} experts a layer are above the limit of {MAX_EXPERTS}")
    if routing.scoring not in SCORING_FUNCTIONS:
        known = ", ".join(SCORING_FUNCTIONS)
        raise ValueError(f"routing by {routing.scoring!r} is not supported; known: {known}")
    num_groups = checks.integer("the number of expert groups", routing.groups, 1)
    group_size, remainder = divmod(experts, num_groups)
    if remainder or group_size < routing.group_leaders or not 1 <= routing.top_groups <= num_groups:
        raise ValueError(
            f"{experts} experts cannot form {routing.groups} groups to keep {routing.top_groups} of"
        )
    max_top_k = min(group_size * routing.top_groups, MAX_TOP_K)
    if not 1 <= routing.top_k <= max_top_k:
        raise ValueError(f"a token can go to 1 to {max_top_k} experts, not {routing.top_k}")
