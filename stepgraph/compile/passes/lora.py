"""Reordering a LoRA term's addition, so that `fuse_residuals` can still fuse the projection."""

from torch import fx

from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    calls,
    erase,
    like_terms,
    named_arguments,
    names_of,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.linear.lora_ops import ADAPT, AdaptCall
from stepgraph.kernels.op_arguments import pack


def _fuse(adapted: fx.Node, platform: str) -> Rewrite:
    """residual + (projection + term) becomes (residual + term) + projection."""
    addition = only_user(adapted)
    terms = like_terms(addition)
    if not (addition and terms):
        raise NotFused(f"its result is read by {names_of(adapted.users)}, not by one addition")
    if not nothing_mutates(adapted, addition):
        raise NotFused(MUTATED)
    residual = terms[1] if terms[0] is adapted else terms[0]
    call = named_arguments(adapted, AdaptCall)
    with adapted.graph.inserting_before(addition):
        moved = adapted.graph.node_copy(adapted)
    moved.args = pack(call._replace(y=residual))
    addition.args = (moved, call.y)
    return Rewrite([moved, addition], erase(adapted))


FUSE_ADAPTERS = Pass(
    "a LoRA term into the residual stream, so that fuse_residuals still applies",
    lambda node: calls(node, ADAPT),
    _fuse,
)
