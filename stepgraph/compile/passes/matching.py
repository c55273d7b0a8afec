"""Matching patterns of nodes in a traced graph, for the fusion passes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from stepgraph import torch_private
from stepgraph.kernels.linear.ops import ZERO_CENTERED_RMS_NORM
from stepgraph.kernels.linear.projection_reference import ZERO_CENTERED_RMS
from stepgraph.kernels.op_arguments import unpack
from stepgraph.kernels.platforms import find_platform, is_built_in_operation

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_AUGMENTED = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = {operator.setitem, *(getattr(operator, f"i{name}") for name in _AUGMENTED.split())}
MAX_NORM_SIZE = 32768
LINEAR_OPERATIONS = ("project", "add_and_project")
ROPE_OPERATIONS = ("store_and_attend", "store_and_attend_quantized", "store_and_attend_gated")
"""The fields of `Platform` that take `RopeParams`."""


class NormCall(NamedTuple):
    """The arguments of an RMSNorm or a LayerNorm in the graph."""

    x: fx.Node
    kind: str
    weight: fx.Node | None
    bias: fx.Node | None
    eps: float


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def calls(node: Any, *targets: Any) -> bool:
    """Whether `node` calls one of `targets`: functions, or names of methods or operations."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return False
    return node.target in targets or torch_private.op_name(node.target) in targets


def arguments(node: fx.Node, **defaults: Any) -> list[Any]:
    """All of a call's arguments, whose names and defaults are given in order."""
    given = dict(zip(defaults, node.args, strict=False)) | node.kwargs
    return [given.get(name, default) for name, default in defaults.items()]


def named_arguments(node: fx.Node, declaration: type[tuple[Any, ...]]) -> Any:
    """The arguments of one of our operations as a `declaration`, with nodes in place of tensors."""
    return unpack(declaration, node.args)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def are_weights(nodes: Sequence[Any], like: fx.Node) -> bool:
    """Whether all are absent or are weights of `like`'s dtype.

    With PDL a kernel reads its weights before the previous kernel ends, so none may be computed.
    """
    dtype = example(like).dtype
    return dtype in _FLOATS and all(
        node is None or (is_weight(node) and example(node).dtype == dtype) for node in nodes
    )


def is_weight(node: fx.Node) -> bool:
    x = example(node)
    fixed = isinstance(x, Tensor) and all(isinstance(size, int) for size in x.shape)
    return node.op == "placeholder" and fixed and x.is_contiguous()


def norm_call(node: Any) -> NormCall | None:
    """The arguments of `node`, if it is a norm over the last dimension that a kernel can fuse."""
    if calls(node, F.rms_norm, torch.rms_norm):
        x, shape, weight, eps = arguments(
            node, input=None, normalized_shape=(), weight=None, eps=None
        )
        call = NormCall(x, "rms", weight, None, eps)
    elif calls(node, ZERO_CENTERED_RMS_NORM):
        x, weight, eps = arguments(node, x=None, weight=None, eps=None)
        shape = example(weight).shape
        call = NormCall(x, ZERO_CENTERED_RMS, weight, None, eps)
    elif calls(node, F.layer_norm, torch.layer_norm):
        x, shape, weight, bias, eps = arguments(
            node, input=None, normalized_shape=(), weight=None, bias=None, eps=1e-5
        )
        call = NormCall(x, "layer", weight, bias, eps)
    else:
        return None
    one_size = isinstance(shape, Sequence) and len(shape) == 1 and isinstance(shape[0], int)
    plain = one_size and shape[0] <= MAX_NORM_SIZE and isinstance(eps, float)
    return call if plain and are_weights([call.weight, call.bias], x) else None


def users_operation(platform: str, names: Iterable[str]) -> str:
    """The first of these operations of the platform that a user wrote, or "" if there is none."""
    for name in names:
        operation = getattr(find_platform(platform), name)
        if operation is not None and not is_built_in_operation(operation):
            return name
    return ""


def like_terms(node: Any) -> list[fx.Node]:
    """The two terms, if `node` adds different tensors of one shape, layout and type."""
    if not calls(node, operator.add, torch.add, "add") or node.kwargs:
        return []
    terms = node.all_input_nodes
    examples = [x for x in map(example, terms) if isinstance(x, Tensor)]
    layouts = {repr((x.shape, x.stride(), x.dtype)) for x in examples}
    alike = len(examples) == 2 and len(layouts) == 1
    return terms if alike and tuple(terms) == node.args else []


def constant_factor(node: fx.Node) -> tuple[fx.Node, float] | None:
    """If the node's only user multiplies it by a constant: that user and the constant."""
    user = only_user(node)
    if user and calls(user, operator.mul, torch.mul, "mul") and not user.kwargs:
        numbers = [x for x in user.args if isinstance(x, int | float)]
        return (user, float(numbers[0])) if numbers else None
    return None


def nothing_mutates(first: fx.Node, last: fx.Node) -> bool:
    """Fusing moves a read from `first` to `last`, and nothing between may change what it sees."""
    node = first
    while node is not last:
        if may_mutate(node):
            return False
        node = node.next
    return True


def may_mutate(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return False
    name = str(getattr(node.target, "__name__", node.target))
    if name.endswith("_") or node.target in _IN_PLACE:
        return True
    if node.kwargs.get("inplace") or "out" in node.kwargs:
        return True
    is_functional = getattr(node.target, "__module__", "") == F.__name__
    if is_functional and node.args and node.args[-1] is True:  # `inplace`, given by position
        return True
    return torch_private.op_may_mutate(node.target)


def erase(*nodes: fx.Node) -> list[fx.Node]:
    """Remove nodes from their graph, and return them. List each node after its users."""
    for node in nodes:
        node.graph.erase_node(node)
    return list(nodes)


def replace(old: fx.Node, new: fx.Node) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)


def operation_name(node: fx.Node) -> str:
    """What a node calls, as in "rms_norm" or "stepgraph::attention"."""
    name = torch_private.op_name(node.target)
    return name or str(getattr(node.target, "__name__", node.target))


def names_of(nodes: Iterable[fx.Node]) -> str:
    """The operations of these nodes, for a message."""
    kinds = {"placeholder": "an input", "output": "the model's caller"}
    names = (kinds.get(node.op) or f"`{operation_name(node)}`" for node in nodes)
    return " and ".join(dict.fromkeys(names)) or "nothing"
