"""Moving what follows a mixture of experts into the kernel that sums its results."""

from torch import fx

from stepgraph.compile.passes.matching import (
    calls,
    constant_factor,
    erase,
    like_terms,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.linear.ops import MIX_EXPERTS


def fuse_expert_sums(graph: fx.Graph, platform: str) -> int:
    """A constant factor, and then up to two addends: shared experts and the residual stream."""
    return sum(_fuse(node) for node in list(graph.nodes) if calls(node, MIX_EXPERTS))


def _fuse(mixture: fx.Node) -> bool:
    factor, addends, fused = 1.0, list[fx.Node](), False
    if scaling := constant_factor(mixture):
        _absorb(mixture, scaling[0])
        factor, fused = scaling[1], True
    while len(addends) < 2 and (user := only_user(mixture)) and (terms := like_terms(user)):
        if not nothing_mutates(mixture, user):
            break
        addends.append(terms[terms[0] is mixture])
        user.prepend(mixture)
        _absorb(mixture, user)
    mixture.args = (*mixture.args[:-3], factor, *[*addends, None, None][:2])
    return fused or bool(addends)


def _absorb(mixture: fx.Node, user: fx.Node) -> None:
    user.replace_all_uses_with(mixture)
    erase(user)
