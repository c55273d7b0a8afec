"""One rank's slice of one layer, and the ways in which a checkpoint's tensors are cut to it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.models.loading.mapped import prefetch

# The axes of a weight [outputs, inputs].
OUTPUT_AXIS = 0
INPUT_AXIS = 1


@dataclass(frozen=True)
class LayerShard:
    """This rank's slice of one checkpoint layer, along its output channels or its inputs."""

    axis: int
    """`OUTPUT_AXIS` for a column-parallel layer, or `INPUT_AXIS` for a row-parallel one."""
    full_size: int
    """Of that axis, before sharding."""
    ranges: tuple[tuple[int, int], ...]
    """The (start, end) pairs that this rank keeps. Indices past `full_size` are zero padding."""
    transposed: bool = False
    """Whether the checkpoint stores the weight as [inputs, outputs]."""

    def slice_along(self, tensor: Tensor, axis: int) -> Tensor:
        """Keep `ranges` of `axis`. Of a memory-mapped tensor, only the kept part is read.

        An axis that is shorter than `full_size`, as with bit-packed values or group scales, is
        sliced in proportion.
        """
        size = tensor.shape[axis]
        parts = []
        for full_start, full_end in self.ranges:
            if full_start * size % self.full_size or full_end * size % self.full_size:
                raise ValueError("its groups or packed words would be cut in two")
            start = full_start * size // self.full_size
            end = full_end * size // self.full_size
            part = tensor.movedim(axis, -1)[..., start:end]
            padding = end - start - part.shape[-1]
            if padding or len(self.ranges) > 1:  # it is copied here
                prefetch(part)
            if padding:
                part = F.pad(part, (0, padding))
            parts.append(part.movedim(-1, axis))
        return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def shard_weight(shard: LayerShard, weight: Tensor) -> Tensor:
    """For a weight with one element for each value."""
    return _slice_full_axis(shard, weight, 1 - shard.axis if shard.transposed else shard.axis)


def shard_bias(shard: LayerShard, bias: Tensor) -> Tensor:
    if shard.axis == OUTPUT_AXIS:
        return _slice_full_axis(shard, bias, 0)
    # The ranks' results are summed, so only the first rank adds the bias.
    is_first_rank = shard.ranges[0][0] == 0
    return bias if is_first_rank else torch.zeros_like(bias)


def shard_output_major(shard: LayerShard, tensor: Tensor) -> Tensor:
    """For bit-packed values, scales or zero points that are stored as [outputs, inputs]."""
    return shard.slice_along(tensor, shard.axis) if varies_along(tensor, shard.axis) else tensor


def shard_input_major(shard: LayerShard, tensor: Tensor) -> Tensor:
    """For bit-packed values, scales or zero points that are stored as [inputs, outputs]."""
    axis = 1 - shard.axis
    return shard.slice_along(tensor, axis) if varies_along(tensor, axis) else tensor


def varies_along(tensor: Tensor, axis: int) -> bool:
    """False if one value covers the whole axis, as a per-tensor scale does."""
    return tensor.ndim > axis and tensor.shape[axis] != 1


def _slice_full_axis(shard: LayerShard, tensor: Tensor, axis: int) -> Tensor:
    if tensor.ndim <= axis or tensor.shape[axis] != shard.full_size:
        raise ValueError(f"it has shape {list(tensor.shape)}, and should be {shard.full_size} long")
    return shard.slice_along(tensor, axis)
