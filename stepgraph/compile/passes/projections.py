"""Fusing linear layers with what stands around them. The last two passes build on the first."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from stepgraph.compile.passes.matching import (
    NormCall,
    are_weights,
    arguments,
    calls,
    constant_factor,
    erase,
    example,
    is_weight,
    like_terms,
    named_arguments,
    norm_call,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.linear.ops import (
    NO_WEIGHT,
    PROJECT,
    AddAndProjectCall,
    Epilogue,
    ProjectCall,
    WeightArguments,
)
from stepgraph.kernels.linear.projection_reference import Norm
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.platforms import is_batch_invariant

_MATMULS = (F.linear, torch.addmm, torch.mm, torch.matmul, torch.einsum, operator.matmul)


class _EpilogueMatch(NamedTuple):
    """The nodes after a linear layer that its epilogue can replace, and what they compute."""

    nodes: list[fx.Node]  # last first
    activation: str = ""
    gated: bool = False
    factor: float = 1.0


def fuse_projections(graph: fx.Graph, platform: str) -> int:
    """A linear layer, plain or quantized, with the activation, gate or constant factor after it."""
    count = 0
    for node in list(graph.nodes):
        call = _as_projection(node, platform)
        if call is not None:
            _fuse_epilogue(node, call)
            count += 1
        elif is_batch_invariant(platform) and _multiplies_a_weight(node):
            raise ValueError(
                f"batch_invariant cannot cover this model's {node.name}: every product with a "
                "weight must be a linear layer over [tokens, inputs]"
            )
    return count


def fuse_norms(graph: fx.Graph, platform: str) -> int:
    """A norm, into the one projection that reads it."""
    count = 0
    for node in [node for node in graph.nodes if calls(node, PROJECT)]:
        call = named_arguments(node, ProjectCall)
        source = call.x
        norm = norm_call(source)
        if norm and only_user(source) and nothing_mutates(source, node):
            node.args = pack(call._replace(x=norm.x, norm=_norm_arguments(norm)))
            erase(source)
            count += 1
    return count


def fuse_residuals(graph: fx.Graph, platform: str) -> int:
    """A projection, its addition to the residual stream, and the norm and projection after that."""
    additions = [node for node in graph.nodes if like_terms(node)]
    return sum(_fuse_residual(node, platform) for node in additions)


def _as_projection(node: fx.Node, platform: str) -> ProjectCall | None:
    """The arguments for `project`, if `node` is a linear layer that the kernels can run."""
    if calls(node, PROJECT):
        return named_arguments(node, ProjectCall)
    if not calls(node, F.linear):
        return None
    x, weight, bias = arguments(node, input=None, weight=None, bias=None)
    if example(x).ndim != 2 or not are_weights([weight, bias], x) or example(weight).ndim != 2:
        return None
    if bias is not None and example(bias).shape != example(weight).shape[:1]:
        return None
    return ProjectCall(x, WeightArguments(UNQUANTIZED, weight), Epilogue(bias), platform)


def _multiplies_a_weight(node: fx.Node) -> bool:
    if not calls(node, *_MATMULS, "addmm", "mm", "matmul"):
        return False
    transposes = [x for x in node.all_input_nodes if calls(x, "t", "transpose", getattr)]
    operands = [*node.all_input_nodes, *(x.all_input_nodes[0] for x in transposes)]
    return any(is_weight(x) and example(x).ndim > 1 for x in operands)


def _fuse_epilogue(linear: fx.Node, call: ProjectCall) -> None:
    match = _match_epilogue(linear)
    epilogue = Epilogue(call.epilogue.bias, match.activation, match.gated, match.factor)
    call = call._replace(epilogue=epilogue)
    with linear.graph.inserting_before(linear):
        fused = linear.graph.call_function(torch.ops.stepgraph.project, pack(call))
    replaced = [*match.nodes, linear]
    _replace(replaced[0], fused)
    erase(*replaced)


def _match_epilogue(linear: fx.Node) -> _EpilogueMatch:
    user = only_user(linear)
    if user is None:
        return _EpilogueMatch([])
    if activation := _activation_name(user):
        return _EpilogueMatch([user], activation)
    if scaling := constant_factor(linear):
        product, factor = scaling
        return _EpilogueMatch([product], factor=factor)
    return _match_gate(user) or _EpilogueMatch([])


def _match_gate(split: fx.Node) -> _EpilogueMatch | None:
    """`gate, up = y.chunk(2, dim=1)`, and then `activation(gate) * up`."""
    if not _splits_columns_in_half(split) or len(split.users) != 2:
        return None
    halves = {item.args[1]: item for item in split.users if calls(item, operator.getitem)}
    if halves.keys() != {0, 1}:
        return None
    activated = only_user(halves[0])
    product = only_user(halves[1])
    if activated is None or product is None or only_user(activated) is not product:
        return None
    activation = _activation_name(activated)
    if not activation or not calls(product, operator.mul, torch.mul, "mul") or product.kwargs:
        return None
    return _EpilogueMatch([product, activated, *halves.values(), split], activation, gated=True)


def _splits_columns_in_half(node: fx.Node) -> bool:
    if not calls(node, "split", "chunk", torch.split, torch.chunk):
        return False
    _, _, dimension = arguments(node, tensor=None, sizes=None, dim=0)
    parts = example(node)
    return dimension in (1, -1) and len(parts) == 2 and parts[0].shape[1] == parts[1].shape[1]


def _activation_name(node: fx.Node) -> str:
    """The kernels' name for the activation that `node` calls, or "" if it is none."""
    if calls(node, F.gelu):
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    if calls(node, F.relu, torch.relu, "relu"):
        return "relu"
    return "silu" if calls(node, F.silu) else ""


def _fuse_residual(addition: fx.Node, platform: str) -> bool:
    # Nodes compare by their position: take the last such projection and the first such norm.
    terms = like_terms(addition)
    into = max(filter(_can_add_residual, terms), default=None)
    onward = min(filter(_starts_with_norm, addition.users), default=None)
    if into is None or onward is None or not nothing_mutates(into, onward):
        return False

    residual: Any = terms[1] if terms[0] is into else terms[0]
    into_call = named_arguments(into, ProjectCall)
    onward_call = _as_normed_projection(onward, platform)
    call = AddAndProjectCall(
        x=into_call.x,
        into=into_call.weight,
        into_epilogue=into_call.epilogue,
        residual=residual,
        norm=onward_call.norm,
        onward=onward_call.weight,
        onward_epilogue=onward_call.epilogue,
        platform=onward_call.platform,
    )
    graph = addition.graph
    with graph.inserting_before(addition):
        fused = graph.call_function(torch.ops.stepgraph.add_and_project, pack(call))
        fused.meta["example_value"] = (example(addition), example(onward))
        for index, old in enumerate((addition, onward)):
            _replace(old, graph.call_function(operator.getitem, (fused, index)))
    erase(onward, addition, into)
    return True


def _can_add_residual(node: fx.Node) -> bool:
    """Whether it is a projection with one user, and without a norm or an activation."""
    if not calls(node, PROJECT) or only_user(node) is None:
        return False
    call = named_arguments(node, ProjectCall)
    return not call.norm.kind and not call.epilogue.activation


def _starts_with_norm(node: fx.Node) -> bool:
    """Whether it is a norm, or a projection that has one fused in."""
    if calls(node, PROJECT):
        return bool(named_arguments(node, ProjectCall).norm.kind)
    return norm_call(node) is not None


def _as_normed_projection(node: fx.Node, platform: str) -> ProjectCall:
    """For a node that starts with a norm. A norm alone counts as a projection without a weight."""
    norm: Any = norm_call(node)
    if norm is None:
        return named_arguments(node, ProjectCall)
    return ProjectCall(norm.x, NO_WEIGHT, Epilogue(), platform, _norm_arguments(norm))


def _norm_arguments(norm: NormCall) -> Norm:
    return Norm(norm.kind, norm.weight, norm.bias, norm.eps)  # type: ignore[arg-type]


def _replace(old: fx.Node, new: fx.Node) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
