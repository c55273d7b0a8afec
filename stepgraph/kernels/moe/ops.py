"""The MoE operations that appear by name in a traced model, and their arguments.

A layer gets the router's logits, `moe_route` picks each token's top-k experts from them, and
`moe_compute` runs those experts and sums their results. With expert parallelism, `moe_compute`
has the steps of `expert_parallel.py` around it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.linear.ops import Epilogue, WeightArguments
from stepgraph.kernels.linear.projection_reference import SWIGLU_OAI, Projection
from stepgraph.kernels.linear.weight import MXFP4
from stepgraph.kernels.moe import reference
from stepgraph.kernels.moe.expert_parallel import ExpertShard, exchanges
from stepgraph.kernels.moe.reference import SQRT_SOFTPLUS, Routing
from stepgraph.kernels.moe.routed_tokens import RoutedTokens, local_ids
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform, is_built_in_operation
from stepgraph.kernels.staged import Staged, halves_of, interleave

ROUTER_LOGITS = "stepgraph::router_logits"
MOE_ROUTE = "stepgraph::moe_route"
MOE_COMPUTE = "stepgraph::moe_compute"


class RouteCall(NamedTuple):
    """Gives the int32 top-k expert ids and float32 routing weights, each [num_tokens, top_k]."""

    logits: Tensor  # [num_tokens, num_experts]
    correction_bias: Tensor | None  # [num_experts]
    token_slots: Tensor  # [num_tokens] -1 marks padding
    routing: Routing
    platform: str
    # These are not read. `fuse_expert_sums` lists the addends of `moe_compute` here, so that the
    # compiler cannot put their kernels between the routing's and the experts', which PDL overlaps.
    run_after: list[Tensor]
    # For hash routing
    expert_table: Tensor | None = None  # [vocab_size, top_k]
    token_ids: Tensor | None = None  # [num_tokens]


class ComputeCall(NamedTuple):
    """Gives `factor` times the weighted sum of each token's experts' results, plus the addends."""

    x: Tensor  # [num_tokens, hidden_size]
    topk_ids: Tensor  # [num_tokens, top_k] among all of the layer's experts
    topk_weights: Tensor  # [num_tokens, top_k]
    gate_up: WeightArguments  # [local experts, (1 + gated) * intermediate_size, hidden_size]
    down: WeightArguments  # [local experts, hidden_size, intermediate_size]
    activation: str
    shard: ExpertShard
    platform: str
    gated: bool = True
    limit: float | None = None  # as in `Projection`
    gate_up_bias: Tensor | None = None  # [local experts, the weight's rows]
    down_bias: Tensor | None = None  # likewise. It is added before the routing weight applies
    # `fuse_expert_sums` fills in the rest. An addend is [num_tokens, hidden_size].
    factor: float = 1.0
    first_addend: Tensor | None = None
    second_addend: Tensor | None = None


def _router_logits(x: Tensor, weight: Tensor, platform: str) -> Tensor:
    return find_platform(platform).router_logits(x.contiguous(), weight)


def _router_logits_fake(x: Tensor, weight: Tensor, platform: str) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def _route(call: RouteCall) -> tuple[Tensor, Tensor]:
    platform = find_platform(call.platform)
    logits = call.logits.contiguous()
    if call.expert_table is None:
        route = platform.route
        if call.routing.scoring == SQRT_SOFTPLUS and not is_built_in_operation(route):
            route = reference.route  # a user's operation may take it for a sigmoid
        topk_ids, topk_weights = route(logits, call.correction_bias, call.routing, call.token_slots)
    else:
        assert call.token_ids is not None
        topk_ids, topk_weights = platform.route_by_hash(
            logits, call.expert_table, call.token_ids.contiguous(), call.routing, call.token_slots
        )
    return topk_ids.contiguous(), topk_weights.contiguous()  # compiled code checks the strides


def _route_fake(call: RouteCall) -> tuple[Tensor, Tensor]:
    logits = call.logits
    shape = (logits.shape[0], call.routing.top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _compute(call: ComputeCall) -> Tensor:
    tokens = _routed_tokens(call)
    first_expert, exchange_id = call.shard
    if exchange_id is None:
        if first_expert is not None:
            ids = local_ids(call.topk_ids, first_expert, _num_local_experts(call))
            tokens = tokens._replace(topk_ids=ids)
        addends = (_contiguous(call.first_addend), _contiguous(call.second_addend))
        return _mix_experts(call, tokens, addends)

    exchange = exchanges[exchange_id]
    if exchange.splits_layers:
        halves = [_select_tokens(call, tokens) for tokens in halves_of(len(call.x))]
        return torch.cat(interleave([compute_half(x, half) for half, x in enumerate(halves)]))
    dispatched = exchange.dispatch(tokens, _num_local_experts(call), half=0)
    results = _mix_experts(call, dispatched.received)
    return _plus_addends(exchange.combine(results, dispatched), call)


def compute_half(call: ComputeCall, half: int) -> Staged:
    """`moe_compute` for half of a split step. The other half computes during its exchanges."""
    assert call.shard.exchange_id is not None
    exchange = exchanges[call.shard.exchange_id]
    tokens = _routed_tokens(call)
    num_local_experts = _num_local_experts(call)
    wait_for_tokens = exchange.start(lambda: exchange.dispatch(tokens, num_local_experts, half))
    yield
    dispatched = wait_for_tokens()
    results = _mix_experts(call, dispatched.received)
    wait_for_sums = exchange.start(lambda: exchange.combine(results, dispatched))
    yield
    return _plus_addends(wait_for_sums(), call)


def _num_local_experts(call: ComputeCall) -> int:
    assert call.down.data is not None
    return len(call.down.data)


def _routed_tokens(call: ComputeCall) -> RoutedTokens:
    return RoutedTokens(call.x.contiguous(), call.topk_ids, call.topk_weights)


def _select_tokens(call: ComputeCall, tokens: slice) -> ComputeCall:
    names = ("x", "topk_ids", "topk_weights", "first_addend", "second_addend")
    tensors = {name: getattr(call, name) for name in names}
    return call._replace(**{name: x[tokens] for name, x in tensors.items() if x is not None})


def _mix_experts(
    call: ComputeCall,
    tokens: RoutedTokens,
    addends: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    gate_up_epilogue = Epilogue(call.gate_up_bias, call.activation, call.gated, limit=call.limit)
    gate_up = call.gate_up.to_projection(gate_up_epilogue)
    down = call.down.to_projection(Epilogue(call.down_bias, factor=call.factor))
    mix_experts = find_platform(call.platform).mix_experts
    if not _is_for_any_platform(gate_up, down) and not is_built_in_operation(mix_experts):
        mix_experts = reference.mix_experts
    return mix_experts(*tokens, gate_up, down, addends)


def _plus_addends(output: Tensor, call: ComputeCall) -> Tensor:
    """The addends are for this replica's tokens only, so they come after the exchange."""
    for addend in (call.first_addend, call.second_addend):
        if addend is not None:
            output = output + addend
    return output


def _is_for_any_platform(gate_up: Projection, down: Projection) -> bool:
    """A user's operation may assume plain gated MLPs, and ignore whatever else is asked of it."""
    return (
        gate_up.gated
        and gate_up.activation not in ("relu2", SWIGLU_OAI)
        and gate_up.limit is None
        and gate_up.bias is None
        and down.bias is None
        and MXFP4 not in (gate_up.weight.format, down.weight.format)
    )


def _compute_fake(call: ComputeCall) -> Tensor:
    return call.x.new_empty(call.x.shape)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


define_op(ROUTER_LOGITS, _router_logits, _router_logits_fake)
define_named_op(MOE_ROUTE, RouteCall, _route, _route_fake)
define_named_op(MOE_COMPUTE, ComputeCall, _compute, _compute_fake)
