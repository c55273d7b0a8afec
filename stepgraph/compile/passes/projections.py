"""Fusing linear layers with the norm before them and the epilogue after them."""

import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    LINEAR_OPERATIONS,
    MAX_NORM_SIZE,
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
    names_of,
    norm_call,
    nothing_mutates,
    only_user,
    replace,
    users_operation,
)
from stepgraph.kernels.linear.ops import (
    PROJECT,
    ZERO_CENTERED_RMS_NORM,
    Epilogue,
    ProjectCall,
    WeightArguments,
)
from stepgraph.kernels.linear.projection_reference import ZERO_CENTERED_RMS, Norm
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.platforms import is_batch_invariant

_MATMULS = (F.linear, torch.addmm, torch.mm, torch.matmul, torch.einsum, operator.matmul)
_NORMS = (F.rms_norm, torch.rms_norm, ZERO_CENTERED_RMS_NORM, F.layer_norm, torch.layer_norm)


class _EpilogueMatch(NamedTuple):
    """The nodes after a linear layer that its epilogue can replace, and what they compute."""

    nodes: list[fx.Node]  # last first
    activation: str = ""
    gated: bool = False
    factor: float = 1.0
    limit: float | None = None


def _fuse_projection(node: fx.Node, platform: str) -> Rewrite:
    try:
        call = _as_projection(node, platform)
    except NotFused as reason:
        if is_batch_invariant(platform) and _multiplies_a_weight(node):
            raise ValueError(
                f"batch_invariant cannot cover this model's {node.name}: every product with a "
                "weight must be a linear layer over [tokens, inputs]"
            ) from reason
        raise
    return _fuse_epilogue(node, call)


def _as_projection(node: fx.Node, platform: str) -> ProjectCall:
    """The arguments for `project`, if `node` is a linear layer that the kernels can run."""
    if calls(node, PROJECT):
        return named_arguments(node, ProjectCall)
    if not calls(node, F.linear):
        raise NotFused(f"the product is written with {names_of([node])}, not as a linear layer")
    x, weight, bias = arguments(node, input=None, weight=None, bias=None)
    if example(x).ndim != 2 or example(weight).ndim != 2:
        raise NotFused("its input is not [tokens, inputs], or its weight is no matrix")
    if not are_weights([weight, bias], x):
        raise NotFused("its weights are computed, not contiguous, or not of its input's dtype")
    if bias is not None and example(bias).shape != example(weight).shape[:1]:
        raise NotFused("its bias is broadcast")
    return ProjectCall(x, WeightArguments(UNQUANTIZED, weight), Epilogue(bias), platform)


def _multiplies_a_weight(node: fx.Node) -> bool:
    if not calls(node, *_MATMULS, "addmm", "mm", "matmul"):
        return False
    transposes = [x for x in node.all_input_nodes if calls(x, "t", "transpose", getattr)]
    operands = [*node.all_input_nodes, *(x.all_input_nodes[0] for x in transposes)]
    return any(is_weight(x) and example(x).ndim > 1 for x in operands)


def _fuse_epilogue(linear: fx.Node, call: ProjectCall) -> Rewrite:
    match = _match_epilogue(linear, call.platform)
    epilogue = Epilogue(
        call.epilogue.bias, match.activation, match.gated, match.factor, match.limit
    )
    call = call._replace(epilogue=epilogue)
    with linear.graph.inserting_before(linear):
        fused = linear.graph.call_function(torch.ops.stepgraph.project, pack(call))
    replaced = [*match.nodes, linear]
    replace(replaced[0], fused)
    return Rewrite([fused], erase(*replaced))


def _match_epilogue(linear: fx.Node, platform: str) -> _EpilogueMatch:
    user = only_user(linear)
    if user is None:
        return _EpilogueMatch([])
    if activation := _match_activation(user, platform):
        return activation
    if scaling := constant_factor(linear):
        product, factor = scaling
        return _EpilogueMatch([product], factor=factor)
    return _match_gate(user, platform) or _EpilogueMatch([])


def _match_gate(split: fx.Node, platform: str) -> _EpilogueMatch | None:
    """`gate, up = y.chunk(2, dim=1)`, perhaps clamps, and then `activation(gate) * up`."""
    if not _splits_columns_in_half(split) or len(split.users) != 2:
        return None
    halves = {item.args[1]: item for item in split.users if calls(item, operator.getitem)}
    if halves.keys() != {0, 1}:
        return None
    gate = halves[0]
    up = halves[1]
    clamps = []
    limit = _common_limit(only_user(gate), only_user(up))
    if limit is not None and not users_operation(platform, LINEAR_OPERATIONS):
        clamps = [*gate.users, *up.users]
        gate, up = clamps
    activated = only_user(gate)
    product = only_user(up)
    if activated is None or product is None:
        return None
    match = _match_activation(activated, platform)
    if match is None or only_user(match.nodes[0]) is not product:
        return None
    if not calls(product, operator.mul, torch.mul, "mul") or product.kwargs:
        return None
    nodes = [product, *match.nodes, *clamps, *halves.values(), split]
    return _EpilogueMatch(nodes, match.activation, gated=True, limit=limit)


def _common_limit(gate: fx.Node | None, up: fx.Node | None) -> float | None:
    """The limit, if these are `gate.clamp(max=limit)` and `up.clamp(-limit, limit)`."""
    if not (gate and up and all(calls(x, "clamp", torch.clamp) for x in (gate, up))):
        return None
    _, gate_min, limit = arguments(gate, input=None, min=None, max=None)
    _, up_min, up_max = arguments(up, input=None, min=None, max=None)
    if gate_min is None and isinstance(limit, int | float) and (up_min, up_max) == (-limit, limit):
        return float(limit)
    return None


def _splits_columns_in_half(node: fx.Node) -> bool:
    if not calls(node, "split", "chunk", torch.split, torch.chunk):
        return False
    _, _, dimension = arguments(node, tensor=None, sizes=None, dim=0)
    parts = example(node)
    return dimension in (1, -1) and len(parts) == 2 and parts[0].shape[1] == parts[1].shape[1]


def _match_activation(node: fx.Node, platform: str) -> _EpilogueMatch | None:
    """The activation that starts at `node`. A user's operation gets only the ReLU of relu2."""
    activation = _activation_name(node)
    user = only_user(node)
    is_relu2 = activation == "relu" and user is not None and _squares(user)
    if user and is_relu2 and not users_operation(platform, LINEAR_OPERATIONS):
        return _EpilogueMatch([user, node], "relu2")
    return _EpilogueMatch([node], activation) if activation else None


def _squares(node: fx.Node) -> bool:
    if node.kwargs:
        return False
    if calls(node, operator.pow, torch.pow, "pow"):
        return isinstance(node.args[1], int | float) and node.args[1] == 2
    return calls(node, torch.square, "square")


def _activation_name(node: fx.Node) -> str:
    """The kernels' name for the activation that `node` calls, or "" if it is none."""
    if calls(node, F.gelu):
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    if calls(node, F.relu, torch.relu, "relu"):
        return "relu"
    return "silu" if calls(node, F.silu) else ""


def _fuse_norm(node: fx.Node, platform: str) -> Rewrite:
    norm = norm_call(node)
    if norm is None:
        raise NotFused(
            f"only a norm over one dimension of up to {MAX_NORM_SIZE} elements is fused, with a "
            "float for eps and weights that are stored in its input's dtype"
        )
    user = only_user(node)
    if not (user and calls(user, PROJECT) and named_arguments(user, ProjectCall).x is node):
        raise NotFused(f"its result is read by {names_of(node.users)}, not by one fused projection")
    if not nothing_mutates(node, user):
        raise NotFused(MUTATED)
    if norm.kind == ZERO_CENTERED_RMS and any(map(norm_call, like_terms(norm.x))):
        raise NotFused(
            "Inductor makes one kernel of it, the addition before it and that one's norm"
        )
    call = named_arguments(user, ProjectCall)
    user.args = pack(call._replace(x=norm.x, norm=norm_arguments(norm, platform)))
    return Rewrite([user], erase(node))


def norm_arguments(norm: NormCall, platform: str) -> Norm:
    """Raises `NotFused` if the platform could take the norm for another kind."""
    if norm.kind == ZERO_CENTERED_RMS and (name := users_operation(platform, LINEAR_OPERATIONS)):
        raise NotFused(f"the platform's own `{name}` does not take a zero-centered norm")
    return Norm(norm.kind, norm.weight, norm.bias, norm.eps)  # type: ignore[arg-type]


FUSE_PROJECTIONS = Pass(
    "a linear layer with its bias, and a constant factor or an activation, gated or not",
    lambda node: calls(node, PROJECT, F.linear) or _multiplies_a_weight(node),
    _fuse_projection,
)
FUSE_NORMS = Pass(
    "an RMS or layer norm into the one projection that reads it",
    lambda node: calls(node, *_NORMS),
    _fuse_norm,
)
