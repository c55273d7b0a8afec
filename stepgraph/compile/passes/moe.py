"""Moving what follows an MoE layer into the kernel that sums the experts' results."""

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
    factor = 1.0
    scaling = constant_factor(mixture)
    if scaling:
        product, factor = scaling
        _absorb(mixture, product)

    addends: list[fx.Node] = []
    while len(addends) < 2:
        user = only_user(mixture)
        terms = like_terms(user)
        if not (user and terms and nothing_mutates(mixture, user)):
            break
        addends.append(terms[1] if terms[0] is mixture else terms[0])
        user.prepend(mixture)
        _absorb(mixture, user)
    unused = [None] * (2 - len(addends))
    mixture.args = (*mixture.args[:-3], factor, *addends, *unused)
    return bool(scaling or addends)


def _absorb(mixture: fx.Node, user: fx.Node) -> None:
    user.replace_all_uses_with(mixture)
    erase(user)
