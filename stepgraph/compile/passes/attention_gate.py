"""Moving gated attention's `output * gate.sigmoid()` into the attention call."""

import operator
from typing import NamedTuple

import torch
from torch import fx

from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    calls,
    erase,
    example,
    named_arguments,
    nothing_mutates,
    only_user,
    users_operation,
)
from stepgraph.kernels.attention.calls import AttentionCall
from stepgraph.kernels.attention.ops import ATTENTION
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.platforms import find_platform, is_built_in_operation

_RESHAPES = ("flatten", "unflatten", "view", "reshape", torch.flatten, torch.unflatten)


class _GatedOutput(NamedTuple):
    attention: fx.Node
    reshapes: list[fx.Node]  # from the attention to the product, last first
    sigmoid: fx.Node


def _match(product: fx.Node) -> _GatedOutput | None:
    """If `product` multiplies a sigmoid by an attention's output, however that was reshaped."""
    if not calls(product, operator.mul, torch.mul, "mul") or len(product.all_input_nodes) != 2:
        return None
    output, sigmoid = sorted(product.all_input_nodes, key=_is_sigmoid)
    reshapes = []
    while calls(output, *_RESHAPES):
        reshapes.append(output)
        output = output.all_input_nodes[0]
    if not (_is_sigmoid(sigmoid) and calls(output, ATTENTION)):
        return None
    return _GatedOutput(output, reshapes, sigmoid)


def _is_sigmoid(node: fx.Node) -> bool:
    return calls(node, "sigmoid", torch.sigmoid, torch.nn.functional.sigmoid)


def _fuse(product: fx.Node, platform: str) -> Rewrite:
    match = _match(product)
    assert match is not None
    attention, reshapes, sigmoid = match
    gate = sigmoid.all_input_nodes[0]
    call = named_arguments(attention, AttentionCall)
    _check_platform(platform)
    if call.gate is not None:
        raise NotFused("the attention has a gate already")
    if not all(map(only_user, (attention, *reshapes, sigmoid))):
        raise NotFused("the attention's output or the sigmoid has another reader")
    layouts = {repr((x.shape, x.dtype)) for x in map(example, (attention, gate, product))}
    if len(layouts) > 1:
        raise NotFused("the gate is not [tokens, heads, head_dim] in the dtype of the query")
    if attention < gate:
        raise NotFused("the gate is computed after the attention")
    if product.kwargs or sigmoid.kwargs or not _gate_stays_the_same(attention, sigmoid, product):
        raise NotFused(MUTATED)

    attention.args = pack(call._replace(gate=gate))
    product.replace_all_uses_with(attention)
    return Rewrite([attention], erase(product, sigmoid, *reshapes))


def _gate_stays_the_same(attention: fx.Node, sigmoid: fx.Node, product: fx.Node) -> bool:
    """The attention itself writes only the KV cache."""
    first = min(sigmoid, attention)
    return nothing_mutates(first, attention) and nothing_mutates(attention.next, product)


def _check_platform(platform: str) -> None:
    """A copy of our platform with a user's attention in it must still run that attention."""
    if not is_built_in_operation(find_platform(platform).store_and_attend_gated):
        return
    names = ("write_cache", "attend", "store_and_attend", "store_and_attend_quantized")
    if name := users_operation(platform, names):
        raise NotFused(f"the platform's own `{name}` does not take a gate")


FUSE_ATTENTION_GATE = Pass(
    "the product of attention's output and a gate's sigmoid into that attention",
    _match,
    _fuse,
)
