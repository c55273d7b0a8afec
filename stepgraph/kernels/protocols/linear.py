"""Operations of linear layers and LoRA. `x` is [num_tokens, in_features]."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.linear.projection_reference import Norm, Projection


class Project(Protocol):
    """An optional norm, then a GEMM with a plain or quantized weight, then its epilogue."""

    def __call__(self, x: Tensor, norm: Norm | None, projection: Projection, /) -> Tensor: ...


class AddAndProject(Protocol):
    """An output projection `into` the residual stream, the residual add, a norm and a projection.

    Returns the new residual, and the result of `onward` or, without it, of the norm.
    """

    def __call__(
        self,
        x: Tensor,
        into: Projection,
        residual: Tensor,
        norm: Norm,
        onward: Projection | None,
        /,
    ) -> tuple[Tensor, Tensor]: ...


class Adapt(Protocol):
    """LoRA: write the base layer's result `y` plus each token's low-rank update into `output`."""

    def __call__(self, x: Tensor, y: Tensor, adapters: Adapters, output: Tensor, /) -> None: ...
