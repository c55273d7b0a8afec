"""INT4 weights (W4A16), with a scale and perhaps a zero point for each group of inputs.

Checkpoints store them in the layouts of `awq.py`, `gptq.py` and `compressed_tensors.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import (
    INT4,
    INT4_PACK_SIZE,
    SYMMETRIC_ZERO,
    Int4Weight,
    Weight,
    pack_nibbles,
)
from stepgraph.models.quantization.method import QuantizedLinearMethod
from stepgraph.models.sharding.layer_shard import INPUT_AXIS, LayerShard


@dataclass(frozen=True)
class Int4LinearMethod(QuantizedLinearMethod):
    """What the INT4 layouts share. Each one's `read` unpacks its tensors for `int4_weight`."""

    weight_format = INT4

    has_zeros: bool = False
    act_order: bool = False
    """Activation order (`desc_act`): a group's inputs need not be adjacent."""

    def random_weight(
        self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator
    ) -> Weight:
        scales = torch.empty(self.scales_shape(shape), dtype=torch.float16, device=device)
        scales.normal_(0, 0.004, generator=generator)
        data = torch.empty((*shape[:-1], shape[-1] // 8), dtype=torch.int32, device=device)
        data.random_(-(2**31), 2**31, generator=generator)
        if not self.has_zeros:
            return Int4Weight(data, scales)
        return Int4Weight(data, scales, torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8))

    def can_shard_inputs(self, num_inputs: int, num_ranks: int) -> bool:
        """Activation order scatters each group over all ranks."""
        return not self.act_order and super().can_shard_inputs(num_inputs, num_ranks)


def int4_weight(
    values: Tensor,  # [outputs, inputs] from 0 to 15
    scales: Tensor,  # [outputs, groups]
    zeros: Tensor | None,  # [outputs, groups]
    group_ids: Tensor | None = None,  # [inputs] the group of each input
) -> Weight:
    """Pack the values for the kernels, with each group's columns next to each other."""
    if values.shape[1] % INT4_PACK_SIZE:
        raise ValueError(
            f"4-bit layers need a multiple of {INT4_PACK_SIZE} inputs, not {values.shape[1]}"
        )
    order = None
    if group_ids is not None and (group_ids.diff() < 0).any():
        group_ids, order = group_ids.sort(stable=True)
        values = values[:, order]
        order = order.int()
    if zeros is not None:
        zeros = zeros.byte()
    weight = Int4Weight(pack_nibbles(values), scales, zeros, order)
    if group_ids is not None and scales.shape[1] > 1:
        expected = torch.arange(weight.in_features, device=group_ids.device) // weight.group_size
        if not torch.equal(group_ids.long(), expected):
            raise ValueError("its groups of inputs are not all one size")
    return weight


def unpack_int4(words: Tensor) -> Tensor:
    """Expand int32 words along the second dimension to 8 values each, lowest nibble first."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).to(torch.uint8).flatten(1)


def shard_group_ids(shard: LayerShard, group_ids: Tensor) -> Tensor:
    if shard.axis != INPUT_AXIS:
        return group_ids
    local_ids = shard.slice_along(group_ids, 0)
    return local_ids - local_ids.min()  # each rank numbers its groups from 0
