"""Moving what follows an MoE layer into the kernel that sums the experts' results."""

import operator

from torch import fx

from stepgraph.compile.passes.fusion import NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    calls,
    constant_factor,
    erase,
    like_terms,
    named_arguments,
    names_of,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.moe.ops import MOE_COMPUTE, MOE_ROUTE, ComputeCall, RouteCall
from stepgraph.kernels.op_arguments import pack

_ADDEND_FIELDS = ("first_addend", "second_addend")


def _fuse(compute: fx.Node, platform: str) -> Rewrite:
    """A constant factor, and then up to two addends: shared experts and the residual stream."""
    removed = []
    call = named_arguments(compute, ComputeCall)
    scaling = constant_factor(compute)
    if scaling:
        product, factor = scaling
        call = call._replace(factor=factor)
        removed += _absorb(compute, product)

    # `compute` moves down to each addition that it absorbs, and its routing moves with it.
    chain = [*_own_routing(compute), compute]
    addends: list[fx.Node] = []
    for field in _ADDEND_FIELDS:
        addition = only_user(compute)
        terms = like_terms(addition)
        if not (addition and terms and nothing_mutates(chain[0], addition)):
            break
        addend = terms[1] if terms[0] is compute else terms[0]
        addends.append(addend)
        call = call._replace(**{field: addend})
        for node in chain:
            addition.prepend(node)
        removed += _absorb(compute, addition)

    if not removed:
        raise NotFused(
            f"the experts' sum is read by {names_of(compute.users)}, not by one addition of a "
            "like tensor or one product with a constant"
        )
    compute.args = pack(call)
    if calls(chain[0], MOE_ROUTE):
        route = chain[0]
        route.args = pack(named_arguments(route, RouteCall)._replace(run_after=addends))
    return Rewrite([compute], removed)


def _own_routing(compute: fx.Node) -> list[fx.Node]:
    """The `moe_route` call and its two results, if nothing but `compute` uses them."""
    topk_ids = named_arguments(compute, ComputeCall).topk_ids
    if not calls(topk_ids, operator.getitem) or not calls(topk_ids.args[0], MOE_ROUTE):
        return []
    route = topk_ids.args[0]
    if any(only_user(result) is not compute for result in route.users):
        return []
    return [route, *route.users]


def _absorb(compute: fx.Node, user: fx.Node) -> list[fx.Node]:
    user.replace_all_uses_with(compute)
    return erase(user)


FUSE_EXPERT_SUMS = Pass(
    "a constant factor, shared experts and the residual into the sum of a token's experts",
    lambda node: calls(node, MOE_COMPUTE),
    _fuse,
)
