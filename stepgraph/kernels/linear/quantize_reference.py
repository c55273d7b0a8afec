"""The reference for quantizing activations to 8 bits, for W8A8 layers.

Quantized activations are one FP8 or INT8 tensor. A token's row holds its values, then the bytes of
its float32 scales, then padding. So an operation that quantizes its result still returns one
tensor, and a kernel that gathers tokens finds their scales with them. No scale depends on another
token, so neither padding nor other requests can change a token's values.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.weight import FP8, INT8

# How a W8A8 layer scales its input. A layer without a scheme, "", is weight-only.
PER_TOKEN = "token"
PER_GROUP = "group"
"""A scale for each token and each of the weight's groups of columns."""
PER_BLOCK = "block"
"""`PER_GROUP`, for a weight whose scales are equal within each aligned 128 x 128 block."""
STATIC = "static"
"""The checkpoint's one scale. Values beyond its range are clamped."""

SCALE_BLOCK = 128
DTYPES = {FP8: torch.float8_e4m3fn, INT8: torch.int8}
MAX_VALUES = {FP8: 448.0, INT8: 127.0}
MIN_SCALE = 1e-12
"""The scale of a row of zeros, which must not be divided by zero."""
_ROW_ALIGNMENT = 128
"""Of the bytes after the values, so that rows start on cache lines if the values fill them."""


class ActivationQuant(NamedTuple):
    """How activations are quantized."""

    format: str  # "fp8" or "int8"; "" only in `NO_QUANT`
    group_size: int = 0  # columns that share a scale, or 0 for all of a token's
    static_scale: Tensor | None = None  # [1] float32; None takes scales from the largest values

    def num_groups(self, num_features: int) -> int:
        return cdiv(num_features, self.group_size or num_features)

    def row_size(self, num_features: int) -> int:
        """The bytes of one token."""
        scale_bytes = 4 * self.num_groups(num_features)
        return num_features + cdiv(scale_bytes, _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    def empty(self, like: Tensor, *shape: int) -> Tensor:
        """The rows for activations of this shape, which ends in their features."""
        return like.new_empty((*shape[:-1], self.row_size(shape[-1])), dtype=DTYPES[self.format])

    def or_none(self) -> "ActivationQuant | None":
        """As kernels take it."""
        return self if self.format else None


NO_QUANT = ActivationQuant("")
"""Stands for None in an operation's arguments, whose schema has a place for each field."""


def is_quantized(x: Tensor) -> bool:
    return x.itemsize == 1


def quantize(x: Tensor, quant: ActivationQuant) -> Tensor:
    """From floats [num_tokens, num_features] to rows of values and scales."""
    num_tokens, num_features = x.shape
    num_groups = quant.num_groups(num_features)
    padding = num_groups * (quant.group_size or num_features) - num_features
    groups = F.pad(x.float(), (0, padding)).unflatten(1, (num_groups, -1))
    max_value = MAX_VALUES[quant.format]
    if quant.static_scale is None:
        scales = (groups.abs().amax(2) * (1 / max_value)).clamp(min=MIN_SCALE)
    else:
        scales = quant.static_scale.expand(num_tokens, num_groups)
    values = (groups * scales.reciprocal()[..., None]).clamp(-max_value, max_value)
    if quant.format == INT8:
        values = values.round()

    rows = quant.empty(x, num_tokens, num_features)
    rows.view(torch.uint8).zero_()
    stored_values, stored_scales = values_and_scales(rows, quant, num_features)
    stored_values.copy_(values.flatten(1)[:, :num_features])
    stored_scales.copy_(scales)
    return rows


def values_and_scales(
    rows: Tensor, quant: ActivationQuant, num_features: int
) -> tuple[Tensor, Tensor]:
    """Views [num_tokens, num_features] and [num_tokens, num_groups] of quantized activations."""
    scales = rows[:, num_features:].view(torch.float32)
    return rows[:, :num_features], scales[:, : quant.num_groups(num_features)]


def dequantize_activations(rows: Tensor, quant: ActivationQuant, num_features: int) -> Tensor:
    """The float32 values that quantized activations stand for."""
    values, scales = values_and_scales(rows, quant, num_features)
    column_scales = scales.repeat_interleave(quant.group_size or num_features, 1)
    return values.float() * column_scales[:, :num_features]
