"""The reference for linear layers, with the norms, activations and residual adds around them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.linear.quantize_reference import (
    PER_BLOCK,
    PER_GROUP,
    ActivationQuant,
    dequantize_activations,
    is_quantized,
    quantize,
)
from stepgraph.kernels.linear.weight import Weight, dequantize

ZERO_CENTERED_RMS = "zero_centered_rms"
"""The kind of an RMSNorm that multiplies by 1 + weight, as Gemma's and Qwen3.5's do."""
RMS_KINDS = ("rms", ZERO_CENTERED_RMS)


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": _squared_relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
SWIGLU_OAI = "swiglu_oai"
"""gpt-oss's activation, for gated layers only: `gate * sigmoid(1.702 * gate) * (up + 1)`."""


def apply_gate(gate: Tensor, up: Tensor, activation: str, limit: float | None = None) -> Tensor:
    """`activation(gate) * up`. A `limit` first clamps `gate` from above, and `up` on both sides."""
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(min=-limit, max=limit)
    if activation == SWIGLU_OAI:
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return ACTIVATIONS[activation](gate) * up


class Norm(NamedTuple):
    """The parameters of an RMSNorm or a LayerNorm."""

    kind: str  # "rms" or "layer"; for our own operations, also `ZERO_CENTERED_RMS`
    gain: Tensor | None  # [hidden_size] the norm weight
    shift: Tensor | None  # [hidden_size] the norm bias, which only a LayerNorm has
    eps: float


NO_NORM = Norm("", None, None, 0.0)


class Projection(NamedTuple):
    """A linear layer and its epilogue: `activation(x @ weight.T + bias) * factor`.

    A gated layer (SwiGLU and its like) has its gate rows first and its up rows after them, and
    gives `activation(gate) * up * factor`. A W8A8 layer first quantizes `x` to its weight's format.
    """

    weight: Weight
    bias: Tensor | None = None  # [num_rows], or [num_experts, num_rows]
    activation: str = ""  # a key of `ACTIVATIONS`, `SWIGLU_OAI`, or "" for none
    gated: bool = False
    factor: float = 1.0
    input_scheme: str = ""  # for W8A8, one of those in `quantize_reference.py`
    input_scale: Tensor | None = None  # [1] float32, for the static scheme
    output_quant: ActivationQuant | None = None  # quantizes the result for the next layer
    limit: float | None = None  # clamps a gated layer's `gate` and `up`, as in `apply_gate`

    @property
    def input_quant(self) -> ActivationQuant | None:
        if not self.input_scheme:
            return None
        weight = self.weight
        has_groups = self.input_scheme in (PER_GROUP, PER_BLOCK)
        if has_groups and weight.group_size < weight.in_features:
            return ActivationQuant(weight.format, weight.group_size)
        return ActivationQuant(weight.format, static_scale=self.input_scale)

    @property
    def out_features(self) -> int:
        return self.weight.num_rows // 2 if self.gated else self.weight.num_rows

    def of_expert(self, index: int) -> "Projection":
        bias = None if self.bias is None else self.bias[index]
        return self._replace(weight=self.weight.of_expert(index), bias=bias)


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    """Apply `norm`, if any, and then `projection` to a contiguous `x` [num_tokens, in_features]."""
    if norm is not None:
        x = _normalize(x, norm)
    return _apply_epilogue(_linear(x, projection, x.dtype), projection)


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    """One block's output projection and residual add, then the next one's norm and projection.

    `into` projects into the residual stream (o_proj, down_proj), and `onward` out of it (qkv_proj,
    gate_up_proj). Returns the new residual and `onward`'s result or, without `onward`, the norm's.
    If `into` is W8A8, `x` may be quantized already.
    """
    residual = residual + _apply_epilogue(_linear(x, into, residual.dtype), into)
    if onward is None:
        return residual, _normalize(residual, norm)
    return residual, project(residual, norm, onward)


def zero_centered_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """An RMSNorm over the last dimension times 1 + weight, in float32. It rounds once."""
    return F.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype).contiguous()


def _linear(x: Tensor, projection: Projection, dtype: torch.dtype) -> Tensor:
    weight = projection.weight
    quant = projection.input_quant
    if quant is None:
        return F.linear(x, dequantize(weight, dtype), projection.bias)
    rows = x if is_quantized(x) else quantize(x, quant)
    # Tensor cores multiply the 8-bit values exactly, so neither operand is rounded to `dtype`.
    x = dequantize_activations(rows, quant, weight.in_features)
    bias = None if projection.bias is None else projection.bias.float()
    return F.linear(x, dequantize(weight, torch.float32), bias).to(dtype)


def _apply_epilogue(y: Tensor, projection: Projection) -> Tensor:
    if projection.gated:
        gate, up = y.chunk(2, dim=-1)
        y = apply_gate(gate, up, projection.activation, projection.limit)
    elif projection.activation:
        y = ACTIVATIONS[projection.activation](y)
    if projection.factor != 1:
        y = y * projection.factor
    return y if projection.output_quant is None else quantize(y, projection.output_quant)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.kind == ZERO_CENTERED_RMS and norm.gain is not None:
        return zero_centered_rms_norm(x, norm.gain, norm.eps)
    if norm.kind in RMS_KINDS:
        return F.rms_norm(x, x.shape[1:], norm.gain, norm.eps)
    return F.layer_norm(x, x.shape[1:], norm.gain, norm.shift, norm.eps)
