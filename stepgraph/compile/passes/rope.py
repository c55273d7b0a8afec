"""Moving RoPE, and the norms of queries and keys before it, into attention."""

import torch
from torch import fx

from stepgraph.compile.passes import matching
from stepgraph.kernels.attention.ops import ATTENTION


def fuse_rotation(graph: fx.Graph, platform: str) -> int:
    return sum(_fuse(node) for node in list(graph.nodes) if matching.calls(node, ATTENTION))


def _fuse(attention: fx.Node) -> bool:
    query, key, value, _, _, _, _, cache, positions, *rest = attention.args
    if not (
        _are_untouched(positions)
        and _is_rotation(query, positions)
        and _is_rotation(key, positions)
    ):
        return False
    rotations: list[fx.Node] = [query, key]  # type: ignore[list-item]
    table = rotations[0].args[1]
    if query is key or rotations[1].args[1] is not table:
        return False

    sources = [rotation.all_input_nodes[0] for rotation in rotations]
    first, second = (_own_rms_norm(source) for source in sources)
    if first and second and first.eps == second.eps:
        fused = [*rotations, *sources]
        heads = (first.x, second.x)
        norms = (first.weight, second.weight, first.eps)
    else:
        fused = rotations
        heads = (sources[0], sources[1])
        norms = (None, None, 0.0)
    if not matching.nothing_mutates(min(fused), attention):
        return False
    attention.args = (*heads, value, table, *norms, cache, positions, *rest)
    matching.erase(*fused)
    return True


def _are_untouched(positions: object) -> bool:
    """Whether these are the step's own positions: the decode kernel derives them from lengths."""
    if not isinstance(positions, fx.Node) or positions.op != "placeholder":
        return False
    others = (user for user in positions.users if not matching.calls(user, ATTENTION))
    return not any(map(matching.may_mutate, others))


def _is_rotation(node: object, positions: object) -> bool:
    if not isinstance(node, fx.Node) or not matching.calls(node, "stepgraph::rotate"):
        return False
    heads, table, at = matching.arguments(node, heads=None, table=None, positions=None)
    if at is not positions or not matching.only_user(node) or not matching.is_weight(table):
        return False
    angles = matching.example(table)
    return angles.dtype == torch.float32 and angles.shape[1] == matching.example(heads).shape[2]


def _own_rms_norm(node: fx.Node) -> matching.NormCall | None:
    call = matching.norm_call(node) if matching.only_user(node) else None
    return call if call and call.kind == "rms" and call.weight else None
