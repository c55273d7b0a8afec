"""The linear operations that appear by name in a traced model, and their arguments.

A quantized layer calls `project` itself. The passes in compile/passes/projections.py turn other
linear layers into it, fill in its norm and epilogue, and join two calls into `add_and_project`.
"""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.linear.projection_reference import NO_NORM, Norm, Projection
from stepgraph.kernels.linear.weight import UNQUANTIZED, WEIGHT_CLASSES, Weight
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform

PROJECT = "stepgraph::project"
ADD_AND_PROJECT = "stepgraph::add_and_project"


class WeightArguments(NamedTuple):
    """A `Weight` as an operation takes it: its format's name, and its tensors."""

    format: str
    data: Tensor | None  # None only in `NO_WEIGHT`
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    def to_weight(self) -> Weight:
        # `tuple.__new__` takes half the time of a NamedTuple's constructor.
        return tuple.__new__(WEIGHT_CLASSES[self.format], self[1:])


class Epilogue(NamedTuple):
    """What follows the GEMM. These are the fields of `Projection` after its weight."""

    bias: Tensor | None = None
    activation: str = ""
    gated: bool = False
    factor: float = 1.0


NO_WEIGHT = WeightArguments(UNQUANTIZED, data=None)


class ProjectCall(NamedTuple):
    """`epilogue(norm(x) @ weight.T)`."""

    x: Tensor  # [num_tokens, in_features]
    weight: WeightArguments
    epilogue: Epilogue
    platform: str
    norm: Norm = NO_NORM


class AddAndProjectCall(NamedTuple):
    """`residual + into(x)`, and `onward(norm(...))` of that sum. The operation returns both."""

    x: Tensor  # [num_tokens, in_features]
    into: WeightArguments
    into_epilogue: Epilogue
    residual: Tensor  # [num_tokens, hidden_size]
    norm: Norm
    onward: WeightArguments  # with `NO_WEIGHT`, the second result is the norm's
    onward_epilogue: Epilogue
    platform: str


def _project(call: ProjectCall) -> Tensor:
    norm = call.norm if call.norm.kind else None
    projection = _projection(call.weight, call.epilogue)
    return find_platform(call.platform).project(call.x.contiguous(), norm, projection)


def _project_fake(call: ProjectCall) -> Tensor:
    return _empty_result(call.x, call.weight, call.epilogue)


def _add_and_project(call: AddAndProjectCall) -> tuple[Tensor, Tensor]:
    into = _projection(call.into, call.into_epilogue)
    onward = None
    if call.onward.data is not None:
        onward = _projection(call.onward, call.onward_epilogue)
    return find_platform(call.platform).add_and_project(
        call.x.contiguous(), into, call.residual.contiguous(), call.norm, onward
    )


def _add_and_project_fake(call: AddAndProjectCall) -> tuple[Tensor, Tensor]:
    residual = call.residual
    output = _empty_result(residual, call.onward, call.onward_epilogue)
    return residual.new_empty(residual.shape), output


def _projection(weight: WeightArguments, epilogue: Epilogue) -> Projection:
    return tuple.__new__(Projection, (weight.to_weight(), *epilogue))


def _empty_result(x: Tensor, weight: WeightArguments, epilogue: Epilogue) -> Tensor:
    if weight.data is None:
        return x.new_empty(x.shape)
    return x.new_empty((x.shape[0], _projection(weight, epilogue).out_features))


define_named_op(PROJECT, ProjectCall, _project, _project_fake)
define_named_op(ADD_AND_PROJECT, AddAndProjectCall, _add_and_project, _add_and_project_fake)
