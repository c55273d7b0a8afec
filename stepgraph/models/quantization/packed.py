"""INT4 and INT8 weights that a checkpoint packs into int32 words.

Each group of inputs has a scale and perhaps a zero point. The layouts are those of `awq.py`,
`gptq.py` and `compressed_tensors.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import (
    INT4,
    INT4_PACK_SIZE,
    INT8,
    SYMMETRIC_ZERO,
    Int4Weight,
    Int8Weight,
    Weight,
    pack_nibbles,
)
from stepgraph.models.quantization.int8 import random_int8_weight
from stepgraph.models.quantization.method import QuantizedLinearMethod
from stepgraph.models.sharding.layer_shard import INPUT_AXIS, LayerShard

PACKED_FORMATS = {4: INT4, 8: INT8}
"""By the number of bits."""


@dataclass(frozen=True)
class PackedLinearMethod(QuantizedLinearMethod):
    """What the packed layouts share. Each one's `read` unpacks its tensors for `to_weight`."""

    weight_format: str = INT4
    has_zeros: bool = False
    act_order: bool = False
    """Activation order (`desc_act`): a group's inputs need not be adjacent."""

    def unpack(self, words: Tensor) -> Tensor:
        """Expand int32 words along the second dimension to unsigned values, lowest bits first."""
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=words.device)
        mask = 2**self.bits - 1
        return ((words[..., None] >> shifts) & mask).to(torch.uint8).flatten(1)

    def to_weight(
        self,
        values: Tensor,  # [outputs, inputs] unsigned
        scales: Tensor,  # [outputs, groups]
        zeros: Tensor | None,  # [outputs, groups] unsigned; None is the middle of the range
        group_ids: Tensor | None = None,  # [inputs] the group of each input
    ) -> Weight:
        """The layout of the kernels, with each group's columns next to each other."""
        order = None
        if group_ids is not None and (group_ids.diff() < 0).any():
            group_ids, order = group_ids.sort(stable=True)
            values = values[:, order]
            order = order.int()
        weight: Weight
        if self.weight_format == INT8:
            zeros = None if zeros is None else _to_signed(zeros)
            weight = Int8Weight(_to_signed(values), scales.float(), zeros, order)
        elif values.shape[1] % INT4_PACK_SIZE:
            raise ValueError(
                f"4-bit layers need a multiple of {INT4_PACK_SIZE} inputs, not {values.shape[1]}"
            )
        else:
            zeros = None if zeros is None else zeros.byte()
            weight = Int4Weight(pack_nibbles(values), scales, zeros, order)
        if group_ids is not None and scales.shape[1] > 1:
            inputs = torch.arange(weight.in_features, device=group_ids.device)
            if not torch.equal(group_ids.long(), inputs // weight.group_size):
                raise ValueError("its groups of inputs are not all one size")
        return weight

    def random_weight(
        self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator
    ) -> Weight:
        scales_shape = self.scales_shape(shape)
        if self.weight_format == INT8:
            return random_int8_weight(shape, scales_shape, self.has_zeros, device, generator)
        scales = torch.empty(scales_shape, dtype=torch.float16, device=device)
        scales.normal_(0, 0.004, generator=generator)
        data = torch.empty((*shape[:-1], shape[-1] // 8), dtype=torch.int32, device=device)
        data.random_(-(2**31), 2**31, generator=generator)
        if not self.has_zeros:
            return Int4Weight(data, scales)
        return Int4Weight(data, scales, torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8))

    def can_shard_inputs(self, num_inputs: int, num_ranks: int) -> bool:
        """Activation order scatters each group over all ranks."""
        return not self.act_order and super().can_shard_inputs(num_inputs, num_ranks)


def shard_group_ids(shard: LayerShard, group_ids: Tensor) -> Tensor:
    if shard.axis != INPUT_AXIS:
        return group_ids
    local_ids = shard.slice_along(group_ids, 0)
    return local_ids - local_ids.min()  # each rank numbers its groups from 0


def _to_signed(values: Tensor) -> Tensor:
    return (values.short() - 128).to(torch.int8)
