"""The reference for linear layers, with the norms, activations and residual adds around them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.linear.weight import Weight, dequantize

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    """The parameters of an RMSNorm or a LayerNorm."""

    kind: str  # "rms" or "layer"
    gain: Tensor | None  # [hidden_size] the norm weight
    shift: Tensor | None  # [hidden_size] the norm bias, which only a LayerNorm has
    eps: float


NO_NORM = Norm("", None, None, 0.0)


class Projection(NamedTuple):
    """A linear layer and its epilogue: `activation(x @ weight.T + bias) * factor`.

    A gated layer (SwiGLU and its like) has its gate rows first and its up rows after them, and
    gives `activation(gate) * up * factor`.
    """

    weight: Weight
    bias: Tensor | None = None  # [num_rows]
    activation: str = ""  # a key of `ACTIVATIONS`, or "" for none
    gated: bool = False
    factor: float = 1.0

    @property
    def out_features(self) -> int:
        return self.weight.num_rows // 2 if self.gated else self.weight.num_rows


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    """Apply `norm`, if any, and then `projection` to a contiguous `x` [num_tokens, in_features]."""
    if norm is not None:
        x = _normalize(x, norm)
    y = F.linear(x, dequantize(projection.weight, x.dtype), projection.bias)
    if projection.gated:
        gate, up = y.chunk(2, dim=-1)
        y = ACTIVATIONS[projection.activation](gate) * up
    elif projection.activation:
        y = ACTIVATIONS[projection.activation](y)
    return y if projection.factor == 1 else y * projection.factor


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    """One block's output projection and residual add, then the next one's norm and projection.

    `into` projects into the residual stream (o_proj, down_proj), and `onward` out of it (qkv_proj,
    gate_up_proj). Returns the new residual and `onward`'s result or, without `onward`, the norm's.
    """
    residual = residual + project(x, None, into)
    if onward is None:
        return residual, _normalize(residual, norm)
    return residual, project(residual, norm, onward)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.kind == "rms":
        return F.rms_norm(x, x.shape[1:], norm.gain, norm.eps)
    return F.layer_norm(x, x.shape[1:], norm.gain, norm.shift, norm.eps)
