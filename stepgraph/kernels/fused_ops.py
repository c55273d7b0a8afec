"""The operations that compiler passes put in place of a model's linear layers."""

from torch import Tensor

from stepgraph.kernels.ops import define_op
from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.twins.projection import Norm, Projection


def _project(
    x: Tensor, norm: str, gain: Tensor | None, shift: Tensor | None, eps: float,
    weight: Tensor, bias: Tensor | None, activation: str, gated: bool, platform: str,
) -> Tensor:  # fmt: skip
    before = Norm(norm, gain, shift, eps) if norm else None
    projection = Projection(weight, bias, activation, gated)
    return find_platform(platform).project(x.contiguous(), before, projection)


def _add_and_project(
    x: Tensor, into_weight: Tensor, into_bias: Tensor | None, residual: Tensor,
    norm: str, gain: Tensor | None, shift: Tensor | None, eps: float,
    weight: Tensor | None, bias: Tensor | None, activation: str, gated: bool, platform: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    into, between = Projection(into_weight, into_bias), Norm(norm, gain, shift, eps)
    onward = None if weight is None else Projection(weight, bias, activation, gated)
    run = find_platform(platform).add_and_project
    return run(x.contiguous(), into, residual.contiguous(), between, onward)


def _like_projected(x: Tensor, *arguments: object) -> Tensor:
    """Both operations end in the same five arguments."""
    weight, _, _, gated, _ = arguments[-5:]
    if not isinstance(weight, Tensor):
        return x.new_empty(x.shape)
    return x.new_empty((x.shape[0], weight.shape[0] // 2 if gated else weight.shape[0]))


def _like_added_and_projected(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, *arguments: object
) -> tuple[Tensor, Tensor]:
    return residual.new_empty(residual.shape), _like_projected(residual, *arguments)


define_op("stepgraph::project", _project, _like_projected)
define_op("stepgraph::add_and_project", _add_and_project, _like_added_and_projected)
