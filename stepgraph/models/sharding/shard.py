"""Which part of a checkpoint's tensors one rank holds."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.models.quantization.formats import per_channel

LINES, INPUTS = 0, 1

_BY_LINE_AND_INPUT = ("weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point")
_BY_INPUT_AND_LINE = ("qweight", "qzeros", "scales")


@dataclass(frozen=True)
class LayerShard:
    """Of one of the checkpoint's layers, along its lines or its inputs."""

    axis: int
    whole: int
    spans: tuple[tuple[int, int], ...]
    """What lies past `whole` is padded with zeros."""
    transposed: bool = False

    def along(self, tensor: Tensor, axis: int) -> Tensor:
        """Packed values and the scales of groups are cut in proportion. Only the result is read."""
        size, parts = tensor.shape[axis], []
        for begin, end in self.spans:
            if begin * size % self.whole or end * size % self.whole:
                raise ValueError("its groups or packed words would be cut in two")
            begin, end = begin * size // self.whole, end * size // self.whole
            part = tensor.movedim(axis, -1)[..., begin:end]
            missing = end - begin - part.shape[-1]
            parts.append((F.pad(part, (0, missing)) if missing else part).movedim(-1, axis))
        return torch.cat(parts, axis) if len(parts) > 1 else parts[0]

    def take(self, ending: str, tensor: Tensor) -> Tensor:
        if ending == "bias" and self.axis == INPUTS:  # the ranks' results are summed
            return tensor if self.spans[0][0] == 0 else torch.zeros_like(tensor)
        if ending in ("weight", "bias"):
            axis = self.axis ^ (self.transposed and ending == "weight")
            if tensor.shape[axis : axis + 1] != (self.whole,):
                raise ValueError(
                    f"it has shape {list(tensor.shape)}, and should be {self.whole} long"
                )
            return self.along(tensor, axis)
        if ending.endswith("g_idx") and self.axis == INPUTS:
            return (groups := self.along(tensor, 0)) - groups.min()
        axis = self.axis ^ (ending in _BY_INPUT_AND_LINE)
        known = ending in _BY_INPUT_AND_LINE or ending in _BY_LINE_AND_INPUT
        if not known or tensor.shape[axis : axis + 1] in ((), (1,)):
            return tensor
        if ending.startswith("weight_scale") and self.axis == LINES:
            tensor = per_channel(tensor, self.whole)  # a block's lines may go to several ranks
        return self.along(tensor, axis)


@dataclass
class Shard:
    cuts: dict[str, LayerShard] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    """Layers and experts that other ranks hold."""

    def holds(self, name: str) -> bool:
        while name and name not in self.absent:
            name = name.rpartition(".")[0]
        return not name

    def take(self, name: str, tensor: Tensor) -> Tensor:
        layer, _, ending = name.rpartition(".")
        try:
            return self.cuts[layer].take(ending, tensor) if layer in self.cuts else tensor
        except ValueError as error:
            raise ValueError(f"cannot share {name} among the ranks: {error}") from None
