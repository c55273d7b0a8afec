"""The linear operations that appear by name in a traced model, and their arguments.

A quantized layer calls `project` itself. The passes in compile/passes/projections.py turn other
linear layers into it, fill in its norm and epilogue, and join two calls into `add_and_project`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph import torch_private
from stepgraph.kernels.linear import projection_reference
from stepgraph.kernels.linear.projection_reference import (
    NO_NORM,
    Norm,
    Projection,
    zero_centered_rms_norm,
)
from stepgraph.kernels.linear.quantize_reference import NO_QUANT, ActivationQuant
from stepgraph.kernels.linear.weight import MXFP4, UNQUANTIZED, WEIGHT_CLASSES
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform, is_built_in_operation

PROJECT = "stepgraph::project"
ADD_AND_PROJECT = "stepgraph::add_and_project"
ZERO_CENTERED_RMS_NORM = "stepgraph::zero_centered_rms_norm"


class WeightArguments(NamedTuple):
    """A `Weight` as an operation takes it: its format's name, its tensors, and W8A8's settings."""

    format: str
    data: Tensor | None  # None only in `NO_WEIGHT`
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None
    input_scheme: str = ""  # as in `Projection`
    input_scale: Tensor | None = None

    def to_projection(
        self, epilogue: "Epilogue", output_quant: ActivationQuant = NO_QUANT
    ) -> Projection:
        # `tuple.__new__` takes half the time of a NamedTuple's constructor.
        weight = tuple.__new__(WEIGHT_CLASSES[self.format], self[1:5])
        fields = (weight, *epilogue[:4], *self[5:], output_quant.or_none(), epilogue.limit)
        return tuple.__new__(Projection, fields)


class Epilogue(NamedTuple):
    """What follows the GEMM. `Projection` describes the fields."""

    bias: Tensor | None = None
    activation: str = ""
    gated: bool = False
    factor: float = 1.0
    limit: float | None = None


NO_WEIGHT = WeightArguments(UNQUANTIZED, data=None)


class ProjectCall(NamedTuple):
    """`epilogue(norm(x) @ weight.T)`."""

    x: Tensor  # [num_tokens, in_features]
    weight: WeightArguments
    epilogue: Epilogue
    platform: str
    norm: Norm = NO_NORM
    output_quant: ActivationQuant = NO_QUANT  # `fuse_quantization` fills it in


class AddAndProjectCall(NamedTuple):
    """`residual + into(x)`, and `onward(norm(...))` of that sum. The operation returns both."""

    x: Tensor  # [num_tokens, in_features]; after `fuse_quantization`, quantized for `into`
    into: WeightArguments
    into_epilogue: Epilogue
    residual: Tensor  # [num_tokens, hidden_size]
    norm: Norm
    onward: WeightArguments  # with `NO_WEIGHT`, the second result is the norm's
    onward_epilogue: Epilogue
    platform: str
    output_quant: ActivationQuant = NO_QUANT  # of `onward`'s result


def _project(call: ProjectCall) -> Tensor:
    norm = call.norm if call.norm.kind else None
    projection = call.weight.to_projection(call.epilogue, call.output_quant)
    project = find_platform(call.platform).project
    if call.weight.format == MXFP4 and not is_built_in_operation(project):
        project = projection_reference.project  # a user's operation could take it for INT4
    return project(call.x.contiguous(), norm, projection)


def _project_fake(call: ProjectCall) -> Tensor:
    return _empty_result(call.x, call.weight.to_projection(call.epilogue, call.output_quant))


def _add_and_project(call: AddAndProjectCall) -> tuple[Tensor, Tensor]:
    into = call.into.to_projection(call.into_epilogue)
    operation = find_platform(call.platform).add_and_project
    if MXFP4 in (call.into.format, call.onward.format) and not is_built_in_operation(operation):
        operation = projection_reference.add_and_project
    return operation(
        call.x.contiguous(), into, call.residual.contiguous(), call.norm, _onward(call)
    )


def _add_and_project_fake(call: AddAndProjectCall) -> tuple[Tensor, Tensor]:
    residual = call.residual
    return residual.new_empty(residual.shape), _empty_result(residual, _onward(call))


def _onward(call: AddAndProjectCall) -> Projection | None:
    if call.onward.data is None:
        return None
    return call.onward.to_projection(call.onward_epilogue, call.output_quant)


def _empty_result(x: Tensor, projection: Projection | None) -> Tensor:
    if projection is None:
        return x.new_empty(x.shape)
    if projection.output_quant is not None:
        return projection.output_quant.empty(x, x.shape[0], projection.out_features)
    return x.new_empty((x.shape[0], projection.out_features))


define_named_op(PROJECT, ProjectCall, _project, _project_fake)
define_named_op(ADD_AND_PROJECT, AddAndProjectCall, _add_and_project, _add_and_project_fake)


def _zero_centered_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # The arithmetic would slow the trace. Wrong shapes go through it, for its error.
    if torch_private.needs_only_shapes(x) and x.shape[-1:] == weight.shape:
        return x.new_empty(x.shape)
    return zero_centered_rms_norm(x, weight, eps)


# One node in a trace, which passes can match, yet plain arithmetic to Inductor.
torch.library.define(
    ZERO_CENTERED_RMS_NORM, torch.library.infer_schema(zero_centered_rms_norm, mutates_args=())
)
torch.library.impl(ZERO_CENTERED_RMS_NORM, "CompositeImplicitAutograd", _zero_centered_rms_norm)
