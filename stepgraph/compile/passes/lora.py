"""Reordering a LoRA term's addition, so that `fuse_residuals` can still fuse the projection."""

from torch import fx

from stepgraph.compile.passes.matching import (
    calls,
    erase,
    like_terms,
    named_arguments,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.linear.lora_ops import ADAPT, AdaptCall
from stepgraph.kernels.op_arguments import pack


def fuse_adapters(graph: fx.Graph, platform: str) -> int:
    """residual + (projection + term) becomes (residual + term) + projection."""
    return sum(_fuse(node) for node in list(graph.nodes) if calls(node, ADAPT))


def _fuse(adapted: fx.Node) -> bool:
    addition = only_user(adapted)
    terms = like_terms(addition)
    if not (addition and terms and nothing_mutates(adapted, addition)):
        return False
    residual = terms[1] if terms[0] is adapted else terms[0]
    call = named_arguments(adapted, AdaptCall)
    with adapted.graph.inserting_before(addition):
        moved = adapted.graph.node_copy(adapted)
    moved.args = pack(call._replace(y=residual))
    addition.args = (moved, call.y)
    erase(adapted)
    return True
