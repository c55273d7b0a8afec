"""The calls in a traced graph that Dynamo did not look into.

Compiled code calls a custom operation by name, so the operation's body may change. The code does
depend on the shapes from the operation's fake (meta) function, so a warm start calls the fake
again and compares them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from stepgraph import torch_private
from stepgraph.compile.fingerprints import Fingerprinter, Uncacheable, functions_in, is_library_file
from stepgraph.compile.program import find_op
from stepgraph.torch_private import state
from stepgraph.torch_private.observer import Depth

_VERSIONED_NAMESPACES = ("aten", "prims", "stepgraph")
"""Their operations need no check: torch's version and our own source are in the cache key."""


@dataclass(frozen=True)
class TensorLayout:
    """A tensor, without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class OpCall:
    """A call of a custom operation, and what the compiler learned from it."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    fingerprint: str


def record_calls(graph: fx.GraphModule) -> list[OpCall]:
    """Raises `Uncacheable` if the compiler will copy code that the trace has not read."""
    calls: dict[str, OpCall] = {}
    for module in graph.modules():
        if not isinstance(module, fx.GraphModule):
            raise Uncacheable(f"the trace does not look into {type(module).__qualname__}")
        for node in module.graph.nodes:
            name = torch_private.op_name(node.target)
            if name is None:
                _require_library_code(node)
            elif name.partition("::")[0] not in _VERSIONED_NAMESPACES:
                call = _record_call(name, node)
                calls[repr(call)] = call
    return list(calls.values())


def first_change(calls: list[OpCall]) -> str | None:
    """The name of the first operation that is no longer as it was recorded, if any."""
    for call in calls:
        try:
            fingerprint = _fingerprint(call.name, call.arguments, call.keywords)
        except AttributeError:  # it is not registered
            return call.name
        if fingerprint != call.fingerprint:
            return call.name
    return None


def _require_library_code(node: fx.Node) -> None:
    if state.is_higher_order(node.target) and "triton_kernel" in str(node.target):
        raise Uncacheable("the model launches a Triton kernel outside a custom operation")
    called: Any = node.target
    if node.op == "call_method":
        called = getattr(Tensor, called, None)
    for function in functions_in(called):
        if not is_library_file(function.__code__.co_filename):
            raise Uncacheable(f"the trace does not look into {function.__qualname__}")


def _record_call(name: str, node: fx.Node) -> OpCall:
    if not all(map(state.is_opaque_to_compiler, state.op_overloads(name))):
        raise Uncacheable(f"the compiler copies the body of {name}, which the trace does not read")
    arguments, keywords = _map(_without_values, (node.args, node.kwargs))
    return OpCall(name, arguments, keywords, _fingerprint(name, arguments, keywords))


def _fingerprint(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    fingerprinter = Fingerprinter((), {})
    definitions = []
    for overload in state.op_overloads(name):
        fake = fingerprinter.describe(state.op_fake(overload), Depth.SHALLOW)
        definitions.append((state.op_schema(overload), overload.tags, fake))
    with state.fake_tensors():
        arguments, keywords = _map(_with_tensors, (arguments, keywords))
        try:
            results = _map(_without_values, find_op(name)(*arguments, **keywords))
        except Exception as error:  # a fake whose sizes depend on values raises
            results = type(error).__name__
    return repr((definitions, results))


def _map(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_map(function, value) for value in tree]
    if isinstance(tree, tuple):
        return tuple(_map(function, value) for value in tree)
    return function(tree)


def _without_values(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _map(_without_values, value.meta.get("example_value"))
    if isinstance(value, Tensor):
        shape = _map(_without_values, value.shape)
        strides = _map(_without_values, value.stride())
        return TensorLayout(shape, strides, value.dtype, value.device)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return state.hint_of(value)
    return value


def _with_tensors(value: Any) -> Any:
    if not isinstance(value, TensorLayout):
        return value
    if None in value.shape or None in value.strides:
        raise Uncacheable("a custom operation takes a tensor whose size depends on values")
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=value.device)
