"""Linear layers together with the norms, activations and residual additions around them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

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


class Projection(NamedTuple):
    weight: Tensor  # [lines, inputs], contiguous
    bias: Tensor | None
    activation: str = ""
    gated: bool = False  # the first half of the lines, activated, multiplies the second

    @property
    def outputs(self) -> int:
        return len(self.weight) // 2 if self.gated else len(self.weight)


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    """`x` is [tokens, inputs] and contiguous."""
    y = F.linear(_normalize(x, norm) if norm else x, projection.weight, projection.bias)
    if projection.gated:
        gate, up = y.chunk(2, dim=-1)
        return ACTIVATIONS[projection.activation](gate) * up
    return ACTIVATIONS[projection.activation](y) if projection.activation else y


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
