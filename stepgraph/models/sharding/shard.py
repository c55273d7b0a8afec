"""Which part of a checkpoint's tensors one rank holds."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.models.quantization.formats import per_channel

# The axes of a weight [outputs, inputs].
OUTPUT_AXIS = 0
INPUT_AXIS = 1

# The tensors of quantized layers, by the order of their axes.
_OUTPUT_MAJOR = ("weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point")
_INPUT_MAJOR = ("qweight", "qzeros", "scales")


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

    def take(self, suffix: str, tensor: Tensor) -> Tensor:
        """This rank's part of the layer's tensor named `suffix`, such as "weight" or "scales"."""
        if suffix == "bias" and self.axis == INPUT_AXIS:
            # The ranks' results are summed, so only the first rank adds the bias.
            is_first_rank = self.ranges[0][0] == 0
            return tensor if is_first_rank else torch.zeros_like(tensor)
        if suffix in ("weight", "bias"):
            axis = self._stored_axis(input_major=self.transposed and suffix == "weight")
            if tensor.ndim <= axis or tensor.shape[axis] != self.full_size:
                raise ValueError(
                    f"it has shape {list(tensor.shape)}, and should be {self.full_size} long"
                )
            return self.slice_along(tensor, axis)
        if suffix.endswith("g_idx") and self.axis == INPUT_AXIS:
            group_ids = self.slice_along(tensor, 0)
            return group_ids - group_ids.min()  # each rank numbers its groups from 0
        if suffix not in _INPUT_MAJOR and suffix not in _OUTPUT_MAJOR:
            return tensor
        axis = self._stored_axis(input_major=suffix in _INPUT_MAJOR)
        if tensor.ndim <= axis or tensor.shape[axis] == 1:  # one value covers the whole axis
            return tensor
        if suffix.startswith("weight_scale") and self.axis == OUTPUT_AXIS:
            # The rows of one scale block may go to several ranks, so give each row its own scale.
            tensor = per_channel(tensor, self.full_size)
        return self.slice_along(tensor, axis)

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
            if padding:
                part = F.pad(part, (0, padding))
            parts.append(part.movedim(-1, axis))
        return torch.cat(parts, axis) if len(parts) > 1 else parts[0]

    def _stored_axis(self, input_major: bool) -> int:
        return 1 - self.axis if input_major else self.axis


@dataclass
class Shard:
    """Owns the record of how a model was sharded, by which checkpoint tensors are sliced."""

    layer_shards: dict[str, LayerShard] = field(default_factory=dict)
    """By layer name. A layer that is not listed is replicated."""
    absent: set[str] = field(default_factory=set)
    """Layers and experts that only other ranks hold."""

    def holds(self, name: str) -> bool:
        """Whether neither `name` nor any module above it is absent."""
        while name:
            if name in self.absent:
                return False
            name = name.rpartition(".")[0]
        return True

    def take(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's part of a whole tensor."""
        layer, _, suffix = name.rpartition(".")
        if layer not in self.layer_shards:
            return tensor
        try:
            return self.layer_shards[layer].take(suffix, tensor)
        except ValueError as error:
            raise ValueError(f"cannot share {name} among the ranks: {error}") from None
