"""Quantizing a W8A8 layer's input in the activation or the attention that computes it.

It works on what `fuse_residuals` makes. A norm needs nothing here: once `fuse_norms` or
`fuse_residuals` has joined it to a W8A8 layer, its kernel quantizes.
"""

import operator

from torch import fx

from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    calls,
    erase,
    example,
    named_arguments,
    names_of,
    nothing_mutates,
    only_user,
)
from stepgraph.kernels.attention.calls import AttentionCall
from stepgraph.kernels.attention.ops import ATTENTION
from stepgraph.kernels.linear.ops import (
    ADD_AND_PROJECT,
    PROJECT,
    AddAndProjectCall,
    Epilogue,
    ProjectCall,
)
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.op_arguments import pack


def _is_w8a8(node: fx.Node) -> bool:
    if not calls(node, ADD_AND_PROJECT):
        return False
    return bool(named_arguments(node, AddAndProjectCall).into.input_scheme)


def _fuse(layer: fx.Node, platform: str) -> Rewrite:
    call = named_arguments(layer, AddAndProjectCall)
    x = call.x
    quant = _input_quant(call)
    if quant.static_scale is None and not quant.group_size:
        raise NotFused(
            "a scale for each token needs the whole row, and the kernel before it spreads a row "
            "over several programs"
        )
    if only_user(x) is not layer or x is call.residual:
        raise NotFused(f"its input is read by {names_of(x.users)}, not by it alone")
    if not nothing_mutates(x, layer):
        raise NotFused(MUTATED)
    quantized = quant.empty(example(x), *example(x).shape)

    if calls(x, "flatten") and calls(x.args[0], ATTENTION):
        attention = x.all_input_nodes[0]
        _check_attention(attention, quant)
        _set_output_quant(attention, AttentionCall, quant)
        attention.meta["example_value"] = quantized
        x.replace_all_uses_with(attention)
        return Rewrite([attention, layer], erase(x))

    if calls(x, PROJECT):
        producer = x
        _set_output_quant(producer, ProjectCall, quant)
    elif _is_onward_result(x):
        producer = x.all_input_nodes[0]
        _set_output_quant(producer, AddAndProjectCall, quant)
        producer.meta["example_value"] = (example(producer)[0], quantized)
    else:
        source = names_of([x])
        raise NotFused(f"its input comes from {source}, not from attention or a fused projection")
    x.meta["example_value"] = quantized
    return Rewrite([producer], [])


def _input_quant(call: AddAndProjectCall) -> ActivationQuant:
    """With the static scale's node in place of its tensor."""
    into = call.into
    with_shapes = into._replace(data=example(into.data), scales=example(into.scales))
    quant = with_shapes.to_projection(Epilogue()).input_quant
    assert quant is not None
    return quant


def _check_attention(attention: fx.Node, quant: ActivationQuant) -> None:
    if only_user(attention) is None:
        raise NotFused("the attention's result has another reader")
    head_dim = example(attention).shape[2]
    if quant.group_size and head_dim % quant.group_size:
        raise NotFused(f"its groups of {quant.group_size} do not lie within heads of {head_dim}")


def _is_onward_result(node: fx.Node) -> bool:
    if not calls(node, operator.getitem) or not calls(node.args[0], ADD_AND_PROJECT):
        return False
    onward = named_arguments(node.all_input_nodes[0], AddAndProjectCall).onward
    return bool(node.args[1] == 1) and onward.data is not None


def _set_output_quant(node: fx.Node, declaration: type, quant: ActivationQuant) -> None:
    node.args = pack(named_arguments(node, declaration)._replace(output_quant=quant))


FUSE_QUANTIZATION = Pass(
    "the quantization of a W8A8 layer's input into the activation or attention before it",
    _is_w8a8,
    _fuse,
)
