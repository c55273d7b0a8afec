"""A layer's weight as the device holds it: plain, or packed with a scale for each group of inputs.

Products unpack it as they read, and keep their activations in the model's type.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BUNDLE = 32
"""So many 4-bit values lie in 16 bytes. Nibble p of the j-th 16 bits is value 8 p + j, so that one
mask gives a *plane* of eight values whose inputs lie side by side."""
SYMMETRIC_ZERO = 8


class Weight(NamedTuple):
    """A layer of experts has one more dimension in front of each tensor."""

    data: Tensor  # [lines, inputs] of floats or float8, or [lines, inputs / 8] of int32
    scales: Tensor | None = None  # [lines, groups]
    zeros: Tensor | None = None  # [lines, groups] uint8, to subtract from 4-bit values
    order: Tensor | None = None  # [inputs] int32: the input that each column stands for

    @property
    def lines(self) -> int:
        return self.data.shape[-2]

    @property
    def inputs(self) -> int:
        return self.data.shape[-1] * (8 if self.data.dtype == torch.int32 else 1)

    @property
    def bits(self) -> int:
        return 4 if self.data.dtype == torch.int32 else 8 * self.data.itemsize

    @property
    def group_size(self) -> int:
        """A power of two. The last group may be cut short."""
        groups = 1 if self.scales is None else self.scales.shape[-1]
        return 1 << (-(-self.inputs // groups) - 1).bit_length()

    def of_expert(self, index: int) -> "Weight":
        data, *rest = self
        return Weight(data[index], *(None if x is None else x[index] for x in rest))


def unpack(weight: Weight, dtype: torch.dtype) -> Tensor:
    """[lines, inputs], as the checkpoint had them before it was quantized."""
    if weight.scales is None:
        return weight.data

    def by_input(x: Tensor) -> Tensor:
        return x.repeat_interleave(weight.group_size, -1)[:, : weight.inputs]

    if weight.bits == 4:
        zeros = SYMMETRIC_ZERO if weight.zeros is None else by_input(weight.zeros)
        values = unpack_nibbles(weight.data).float() - zeros
    else:
        values = weight.data.float()
    values = (values * by_input(weight.scales)).to(dtype)
    return values if weight.order is None else values[:, weight.order.argsort()]


def pack_nibbles(values: Tensor) -> Tensor:
    planes = values.short().unflatten(-1, (-1, 4, 8)) << _shifts(values)
    return planes.sum(-2, dtype=torch.int16).flatten(-2).contiguous().view(torch.int32)


def unpack_nibbles(words: Tensor) -> Tensor:
    return (words.view(torch.int16).unflatten(-1, (-1, 1, 8)) >> _shifts(words) & 15).flatten(-3)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int16, device=like.device)[:, None]
