"""Fusing linear layers with what stands around them. The last two passes build on the first."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from stepgraph.compile.passes.matching import (
    are_weights,
    arguments,
    calls,
    erase,
    example,
    norm_call,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels import fused_ops  # noqa: F401  (defines the operations)

_PROJECT = "stepgraph::project"
_NO_NORM = ("", None, None, 0.0)


def fuse_projections(graph: fx.Graph, platform: str) -> int:
    """A linear layer, with the activation or the gate after it."""
    count = 0
    for node in [node for node in graph.nodes if calls(node, F.linear)]:
        x, weight, bias = arguments(node, input=None, weight=None, bias=None)
        if example(x).ndim != 2 or not are_weights([weight, bias], x) or example(weight).ndim != 2:
            continue
        if bias is not None and example(bias).shape != example(weight).shape[:1]:
            continue
        activation, gated, after = _ending(node)
        last = after[0] if after else node
        with graph.inserting_before(node):
            ending = (weight, bias, activation, gated, platform)
            _replace(
                last, graph.call_function(torch.ops.stepgraph.project, (x, *_NO_NORM, *ending))
            )
        erase(*after, node)
        count += 1
    return count


def fuse_norms(graph: fx.Graph, platform: str) -> int:
    """A norm, into the one projection that reads it."""
    count = 0
    for node in [node for node in graph.nodes if calls(node, _PROJECT)]:
        source = node.all_input_nodes[0]
        norm = norm_call(source)
        if norm and only_user(source) and nothing_mutates(source, node):
            node.args = (*norm, *node.args[5:])
            erase(source)
            count += 1
    return count


def fuse_residuals(graph: fx.Graph, platform: str) -> int:
    """A projection, its addition to the residual stream, and the norm and projection after that."""
    additions = [node for node in graph.nodes if calls(node, operator.add, torch.add, "add")]
    return sum(_fuse_residual(node, platform) for node in additions)


def _fuse_residual(addition: fx.Node, platform: str) -> bool:
    terms = addition.all_input_nodes
    if (
        tuple(terms) != addition.args
        or len(terms) != 2
        or addition.kwargs
        or len({_form(term) for term in terms}) != 1
    ):
        return False
    into = max(filter(_is_bare_projection, terms), default=None)
    readers = (
        (user, form) for user in sorted(addition.users) if (form := _reading(user, platform))
    )
    reader, reading = next(readers, (None, ()))
    if into is None or reader is None or not nothing_mutates(into, reader):
        return False

    graph, residual = addition.graph, terms[terms[0] is into]
    with graph.inserting_before(addition):
        inputs = (into.args[0], *into.args[5:7], residual, *reading)
        fused = graph.call_function(torch.ops.stepgraph.add_and_project, inputs)
        fused.meta["example_value"] = (example(addition), example(reader))
        for index, old in enumerate((addition, reader)):
            _replace(old, graph.call_function(operator.getitem, (fused, index)))
    erase(reader, addition, into)
    return True


def _form(node: fx.Node) -> str | None:
    x = example(node)
    return repr((x.shape, x.stride(), x.dtype)) if isinstance(x, torch.Tensor) else None


def _is_bare_projection(node: fx.Node) -> bool:
    return calls(node, _PROJECT) and not (node.args[1] or node.args[7]) and bool(only_user(node))


def _reading(node: fx.Node, platform: str) -> tuple[Any, ...]:
    """The arguments from the norm on, if `node` is a norm or a projection that starts with one."""
    if calls(node, _PROJECT) and node.args[1]:
        return node.args[1:]
    norm = norm_call(node)
    return (*norm[1:], None, None, "", False, platform) if norm else ()


def _ending(linear: fx.Node) -> tuple[str, bool, list[fx.Node]]:
    """The activation, whether it gates, and the nodes that do so, last first."""
    user = only_user(linear)
    if user and (name := _activation(user)):
        return name, False, [user]
    if user and _halves(user) and len(user.users) == 2:
        halves = {item.args[1]: item for item in user.users if calls(item, operator.getitem)}
        gate, product = (only_user(halves[i]) if i in halves else None for i in (0, 1))
        multiplies = (
            product and calls(product, operator.mul, torch.mul, "mul") and not product.kwargs
        )
        if gate and product and multiplies and only_user(gate) is product and _activation(gate):
            return _activation(gate), True, [product, gate, *halves.values(), user]
    return "", False, []


def _halves(node: fx.Node) -> bool:
    """Whether it cuts its input's columns into two equal parts."""
    if not calls(node, "split", "chunk", torch.split, torch.chunk):
        return False
    _, _, dimension = arguments(node, tensor=None, sizes=None, dim=0)
    parts = example(node)
    return dimension in (1, -1) and len(parts) == 2 and parts[0].shape[1] == parts[1].shape[1]


def _activation(node: fx.Node) -> str:
    if calls(node, F.gelu):
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    if calls(node, F.relu, torch.relu, "relu"):
        return "relu"
    return "silu" if calls(node, F.silu) else ""


def _replace(old: fx.Node, new: fx.Node) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
