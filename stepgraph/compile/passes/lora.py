"""Moving an adapter's term out of the way of `fuse_residuals`."""

from torch import fx

from stepgraph.compile.passes.matching import calls, erase, like_terms, nothing_mutates, only_user
from stepgraph.kernels.linear.ops import ADAPT


def fuse_adapters(graph: fx.Graph, platform: str) -> int:
    """residual + (projection + term) becomes (residual + term) + projection."""
    return sum(_fuse(node) for node in list(graph.nodes) if calls(node, ADAPT))


def _fuse(adapted: fx.Node) -> bool:
    addition = only_user(adapted)
    if not (addition and (terms := like_terms(addition)) and nothing_mutates(adapted, addition)):
        return False
    x, projection, *rest = adapted.args
    with adapted.graph.inserting_before(addition):
        moved = adapted.graph.node_copy(adapted)
    moved.args = (x, terms[terms[0] is adapted], *rest)
    addition.args = (moved, projection)
    erase(adapted)
    return True
