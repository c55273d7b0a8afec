"""Moving RoPE, and the norms of queries and keys before it, into attention."""

from typing import Any, NamedTuple

import torch
from torch import fx

from stepgraph.compile.passes import matching
from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.kernels.attention.calls import AttentionCall
from stepgraph.kernels.attention.ops import ATTENTION
from stepgraph.kernels.attention.paged_reference import NO_ROPE, RopeParams
from stepgraph.kernels.linear.projection_reference import RMS_KINDS
from stepgraph.kernels.op_arguments import pack


class _Rope(NamedTuple):
    """A call of `stepgraph::rotate`. `heads` and `table` are the nodes of its arguments."""

    node: fx.Node
    heads: Any
    table: Any
    by_token: bool


def _fuse(attention: fx.Node, platform: str) -> Rewrite:
    call = matching.named_arguments(attention, AttentionCall)
    positions = call.layer.positions
    if not _are_untouched(positions):
        raise NotFused("the model changes `batch.positions`")
    query = _match_rope(call.query, positions)
    key = None if call.key is None else _match_rope(call.key, positions)
    has_other_table = key and (key.table, key.by_token) != (query.table, query.by_token)
    if key and (query.node is key.node or has_other_table):
        raise NotFused("the query and the key are one tensor, or are rotated by different tables")
    users_operation = matching.users_operation(platform, matching.ROPE_OPERATIONS)
    is_partial = matching.example(query.table).shape[1] < matching.example(query.heads).shape[2]
    if is_partial and users_operation:
        raise NotFused(f"the platform's own `{users_operation}` does not take partial RoPE")
    if query.by_token and users_operation:
        raise NotFused(f"the platform's own `{users_operation}` does not take M-RoPE")

    ropes = {"query": query, "key": key} if key else {"query": query}
    fused = [rope.node for rope in ropes.values()]
    norm_kinds = ("rms",) if users_operation else RMS_KINDS
    norms: dict[str, Any] = {name: _own_norm(x.heads, norm_kinds) for name, x in ropes.items()}
    if all(norms.values()) and len({(norm.kind, norm.eps) for norm in norms.values()}) == 1:
        fused += [rope.heads for rope in ropes.values()]
        inputs = {name: norm.x for name, norm in norms.items()}
        params = RopeParams(
            table=query.table,
            query_gain=norms["query"].weight,
            key_gain=norms["key"].weight if key else None,
            eps=norms["query"].eps,
            norm_kind=norms["query"].kind,
            by_token=query.by_token,
        )
    else:
        inputs = {name: rope.heads for name, rope in ropes.items()}
        params = NO_ROPE._replace(table=query.table, by_token=query.by_token)
    if not matching.nothing_mutates(min(fused), attention):
        raise NotFused(MUTATED)
    attention.args = pack(call._replace(rope=params, **inputs))
    return Rewrite([attention], matching.erase(*fused))


def _are_untouched(positions: object) -> bool:
    """Whether these are the step's own positions: the decode kernel derives them from lengths."""
    if not isinstance(positions, fx.Node) or positions.op != "placeholder":
        return False
    others = (user for user in positions.users if not matching.calls(user, ATTENTION))
    return not any(map(matching.may_mutate, others))


def _match_rope(node: Any, positions: object) -> _Rope:
    """`node` must rotate heads at `positions` or by token, by a float32 table, for one reader."""
    if not matching.calls(node, "stepgraph::rotate"):
        source = matching.names_of([node])
        raise NotFused(f"its query or key comes from {source}, not straight from a `Rotary` layer")
    heads, table, at = matching.arguments(node, heads=None, table=None, positions=None)
    if at is not None and at is not positions:
        raise NotFused("the rotation is at other positions than `batch.positions`")
    if not matching.only_user(node):
        raise NotFused("the rotated query or key has another reader")
    cos_sin = matching.example(table)
    if not (matching.is_weight(table) and cos_sin.dtype == torch.float32):
        raise NotFused("RoPE's table is computed, or not float32")
    if cos_sin.shape[1] % 2 or cos_sin.shape[1] > matching.example(heads).shape[2]:
        raise NotFused("RoPE's table is not for pairs of a head's elements")
    return _Rope(node, heads, table, by_token=at is None)


def _own_norm(node: fx.Node, kinds: tuple[str, ...]) -> matching.NormCall | None:
    call = matching.norm_call(node) if matching.only_user(node) else None
    return call if call and call.kind in kinds and call.weight else None


FUSE_ROTATION = Pass(
    "RoPE into attention, with the query's and key's RMS norms if those act on each head apart",
    lambda node: matching.calls(node, ATTENTION),
    _fuse,
)
