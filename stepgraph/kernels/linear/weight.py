"""A linear layer's weight on the device: floats, or 8-bit or 4-bit values with group scales.

INT4 values are stored in packs of 32, which take 16 bytes. Seen as eight int16 words, nibble p of
word j holds value 8 * p + j. So one shift and one mask, applied to all eight words, give the values
of eight adjacent input features, and each int32 holds what one thread feeds to a tensor core.
`mxfp4.py` describes MXFP4's packs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear import mxfp4

# The weight formats, by the names that operations and kernels know them by.
UNQUANTIZED = "unquantized"
FP8 = "fp8"
INT8 = "int8"
INT4 = "int4"
MXFP4 = "mxfp4"
QUANTIZED_BITS = {FP8: 8, INT8: 8, INT4: 4, MXFP4: 4}

INT4_PACK_SIZE = 32
"""4-bit values in one 16-byte pack."""
SYMMETRIC_ZERO = 8
"""The zero point of INT4 weights that store none."""


class Weight(NamedTuple):
    """The tensors of one weight matrix, which has a row for each output channel.

    A stored value stands for `(value - zero) * scale`, with the zero point and scale of its group
    of columns. An MoE layer's tensors have a leading [num_experts] dimension.

    A quantized weight is an instance of the subclass that states its `format`. The format is not a
    field, so that a platform can unpack any weight into the same four tensors.
    """

    # [num_rows, in_features] floats, FP8 or INT8; at 4 bits, [num_rows, in_features / 8] int32
    data: Tensor
    # [num_rows, num_groups]; None if the weight is not quantized
    scales: Tensor | None = None
    # [num_rows, num_groups] zero points, if asymmetric: uint8 for INT4, and int8 for INT8
    zeros: Tensor | None = None
    # [in_features] int32: the input feature of each stored column (GPTQ's act-order)
    order: Tensor | None = None

    @property
    def format(self) -> str:
        if self.scales is not None:
            raise TypeError("a weight with scales must be of the subclass for its format")
        return UNQUANTIZED

    @property
    def num_rows(self) -> int:
        return self.data.shape[-2]

    @property
    def in_features(self) -> int:
        return self.data.shape[-1] * (8 if self.format in (INT4, MXFP4) else 1)

    @property
    def bits(self) -> int:
        return QUANTIZED_BITS.get(self.format) or 8 * self.data.itemsize

    @property
    def group_size(self) -> int:
        """Columns that share a scale. It is a power of two, so the last group may be shorter."""
        num_groups = 1 if self.scales is None else self.scales.shape[-1]
        return next_power_of_2(cdiv(self.in_features, num_groups))

    def of_expert(self, index: int) -> "Weight":
        data, *optional = self
        return type(self)(data[index], *(None if x is None else x[index] for x in optional))


class Fp8Weight(Weight):
    """E4M3 values, with float32 scales."""

    __slots__ = ()
    format = FP8


class Int8Weight(Weight):
    """Signed values. With zero points or an order, it serves only weight-only layers."""

    __slots__ = ()
    format = INT8


class Int4Weight(Weight):
    """Values from 0 to 15, as `pack_nibbles` packs them."""

    __slots__ = ()
    format = INT4


class Mxfp4Weight(Weight):
    """E2M1 values, as `mxfp4.pack_codes` packs them, with a uint8 E8M0 scale for every 32."""

    __slots__ = ()
    format = MXFP4


WEIGHT_CLASSES: dict[str, type[Weight]] = {
    UNQUANTIZED: Weight,
    FP8: Fp8Weight,
    INT8: Int8Weight,
    INT4: Int4Weight,
    MXFP4: Mxfp4Weight,
}


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The reference dequantization: [num_rows, in_features], with act-order undone."""
    if weight.scales is None:
        return weight.data

    def per_column(per_group: Tensor) -> Tensor:
        return per_group.repeat_interleave(weight.group_size, -1)[:, : weight.in_features]

    scales = weight.scales
    if weight.format == MXFP4:
        values = mxfp4.unpack_values(weight.data)
        scales = mxfp4.e8m0_to_float(scales)
    elif weight.format == INT4:
        zeros = SYMMETRIC_ZERO if weight.zeros is None else per_column(weight.zeros)
        values = unpack_nibbles(weight.data).float() - zeros
    elif weight.format == INT8:
        values = weight.data.float() - (0 if weight.zeros is None else per_column(weight.zeros))
    elif weight.format == FP8:
        values = weight.data.float()
    else:
        raise NotImplementedError(f"no reference for the format {weight.format}")
    values = (values * per_column(scales)).to(dtype)
    if weight.order is None:
        return values
    return values[:, weight.order.argsort()]


def pack_nibbles(values: Tensor) -> Tensor:
    """[..., in_features] values from 0 to 15, packed as [..., in_features / 8] int32."""
    nibbles = values.short().unflatten(-1, (-1, 4, 8))  # [..., pack, nibble, word]
    words = (nibbles << _nibble_shifts(values)).sum(-2, dtype=torch.int16)
    return words.flatten(-2).contiguous().view(torch.int32)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """The inverse of `pack_nibbles`."""
    words = packed.view(torch.int16).unflatten(-1, (-1, 1, 8))  # [..., pack, 1, word]
    return ((words >> _nibble_shifts(packed)) & 15).flatten(-3)


def _nibble_shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int16, device=like.device)[:, None]
