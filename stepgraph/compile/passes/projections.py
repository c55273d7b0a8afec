"""Fusing linear layers with what stands around them. The last two passes build on the first."""

import operator

import torch
import torch.nn.functional as F
from torch import fx

from stepgraph.compile.passes.matching import (
    are_weights,
    arguments,
    calls,
    constant_factor,
    erase,
    example,
    is_weight,
    like_terms,
    norm_call,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.linear.ops import PROJECT, ProjectCall
from stepgraph.kernels.platforms import INVARIANT


def fuse_projections(graph: fx.Graph, platform: str) -> int:
    """A linear layer, plain or quantized, with the activation, gate or constant factor after it."""
    count = 0
    for node in list(graph.nodes):
        if call := _linear_call(node, platform):
            activation, gated, after = _ending(node)
            factor = 1.0
            if not after and (scaling := constant_factor(node)):
                product, factor = scaling
                after = [product]
            call = call._replace(activation=activation, gated=gated, factor=factor)
            with graph.inserting_before(node):
                fused = graph.call_function(torch.ops.stepgraph.project, tuple(call))
            _replace(after[0] if after else node, fused)
            erase(*after, node)
            count += 1
        elif platform.endswith(INVARIANT) and _multiplies_a_weight(node):
            raise ValueError(
                f"batch_invariant cannot cover this model's {node.name}: every product with a "
                "weight must be a linear layer over [tokens, inputs]"
            )
    return count


def _multiplies_a_weight(node: fx.Node) -> bool:
    products = F.linear, torch.addmm, torch.mm, torch.matmul, torch.einsum, operator.matmul
    if not calls(node, *products, "addmm", "mm", "matmul"):
        return False
    turned = [x for x in node.all_input_nodes if calls(x, "t", "transpose", getattr)]
    operands = [*node.all_input_nodes, *(x.all_input_nodes[0] for x in turned)]
    return any(is_weight(x) and example(x).ndim > 1 for x in operands)


def _linear_call(node: fx.Node, platform: str) -> ProjectCall | None:
    if calls(node, PROJECT):
        return _call(node)
    if not calls(node, F.linear):
        return None
    x, weight, bias = arguments(node, input=None, weight=None, bias=None)
    if example(x).ndim != 2 or not are_weights([weight, bias], x) or example(weight).ndim != 2:
        return None
    if bias is not None and example(bias).shape != example(weight).shape[:1]:
        return None
    return ProjectCall(x, data=weight, bias=bias, platform=platform)


def _call(node: fx.Node) -> ProjectCall:
    return ProjectCall(*node.args)  # type: ignore[arg-type]


def fuse_norms(graph: fx.Graph, platform: str) -> int:
    """A norm, into the one projection that reads it."""
    count = 0
    for node in [node for node in graph.nodes if calls(node, PROJECT)]:
        source = _call(node).x
        norm = norm_call(source)
        if norm and only_user(source) and nothing_mutates(source, node):
            node.args = (*norm, *node.args[len(norm) :])
            erase(source)
            count += 1
    return count


def fuse_residuals(graph: fx.Graph, platform: str) -> int:
    """A projection, its addition to the residual stream, and the norm and projection after that."""
    additions = [node for node in graph.nodes if like_terms(node)]
    return sum(_fuse_residual(node, platform) for node in additions)


def _fuse_residual(addition: fx.Node, platform: str) -> bool:
    terms = like_terms(addition)
    into = max(filter(_is_bare_projection, terms), default=None)
    reader = min((user for user in addition.users if _reading(user, platform)), default=None)
    reading = _reading(reader, platform) if reader else None
    if not (into and reader and reading) or not nothing_mutates(into, reader):
        return False

    graph = addition.graph
    residual = terms[1] if terms[0] is into else terms[0]
    with graph.inserting_before(addition):
        call = _call(into)
        weight = call.data, call.scales, call.zeros, call.order
        inputs = (call.x, *weight, call.bias, call.factor, *reading._replace(x=residual))
        fused = graph.call_function(torch.ops.stepgraph.add_and_project, inputs)
        fused.meta["example_value"] = (example(addition), example(reader))
        for index, old in enumerate((addition, reader)):
            _replace(old, graph.call_function(operator.getitem, (fused, index)))
    erase(reader, addition, into)
    return True


def _is_bare_projection(node: fx.Node) -> bool:
    bare = calls(node, PROJECT) and not (_call(node).norm or _call(node).activation)
    return bare and bool(only_user(node))


def _reading(node: fx.Node, platform: str) -> ProjectCall | None:
    """If `node` is a norm, or a projection that starts with one."""
    if calls(node, PROJECT) and _call(node).norm:
        return _call(node)
    norm = norm_call(node)
    return ProjectCall(*norm, platform=platform) if norm else None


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
