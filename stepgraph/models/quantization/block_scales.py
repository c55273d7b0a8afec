"""Scales that several rows share, as in 128 x 128 blocks. The kernels need them for each row."""

import torch
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.models.sharding.layer_shard import (
    OUTPUT_AXIS,
    LayerShard,
    shard_output_major,
    shard_weight,
    varies_along,
)

PACKED_FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def per_channel(values: Tensor, num_rows: int) -> Tensor:
    """Expand scales or zero points from [row blocks, groups] to [num_rows, groups]."""
    num_blocks = len(values) if values.ndim else 1
    values = values.reshape(num_blocks, -1)
    # A block's height is a power of two, so the last block may be shorter.
    block_height = next_power_of_2(cdiv(num_rows, num_blocks))
    if cdiv(num_rows, block_height) != num_blocks:
        raise ValueError(f"{num_blocks} rows of scales do not fit {num_rows} outputs")
    return values[torch.arange(num_rows, device=values.device) // block_height]


def shard_block_scales(shard: LayerShard, scales: Tensor) -> Tensor:
    """The rows of one block may go to several ranks, so each row first gets its own scale."""
    if scales.dtype == torch.float8_e8m0fnu:  # torch has few operations for it
        return shard_block_scales(shard, scales.view(torch.uint8)).view(scales.dtype)
    if shard.axis == OUTPUT_AXIS and varies_along(scales, OUTPUT_AXIS):
        return shard.slice_along(per_channel(scales, shard.full_size), OUTPUT_AXIS)
    return shard_output_major(shard, scales)


def shard_values(shard: LayerShard, weight: Tensor) -> Tensor:
    """For a layer's `weight`, in a checkpoint where some have two FP4 values in each byte."""
    if weight.dtype in PACKED_FP4_DTYPES:
        return shard_output_major(shard, weight.view(torch.uint8)).view(weight.dtype)
    return shard_weight(shard, weight)
