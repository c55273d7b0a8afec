"""Linear layers together with the norms, activations and residual additions around them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.linear.weight import Weight, unpack

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    kind: str  # "rms" or "layer"
    gain: Tensor | None
    shift: Tensor | None
    eps: float


NO_NORM = Norm("", None, None, 0.0)


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    activation: str = ""
    gated: bool = False  # the first half of the lines, activated, multiplies the second
    factor: float = 1.0  # multiplies the result

    @property
    def outputs(self) -> int:
        return self.weight.lines // 2 if self.gated else self.weight.lines


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    """`x` is [tokens, inputs] and contiguous."""
    x = _normalize(x, norm) if norm else x
    y = F.linear(x, unpack(projection.weight, x.dtype), projection.bias)
    if projection.gated:
        gate, up = y.chunk(2, dim=-1)
        y = ACTIVATIONS[projection.activation](gate) * up
    elif projection.activation:
        y = ACTIVATIONS[projection.activation](y)
    return y if projection.factor == 1 else y * projection.factor


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    """End one block and begin the next: the residual stream, and its norm, projected `onward`."""
    stream = residual + project(x, None, into)
    return stream, project(stream, norm, onward) if onward else _normalize(stream, norm)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.kind == "rms":
        return F.rms_norm(x, x.shape[1:], norm.gain, norm.eps)
    return F.layer_norm(x, x.shape[1:], norm.gain, norm.shift, norm.eps)
