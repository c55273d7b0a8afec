"""INT8 weights that are stored as signed bytes, with a scale for each tensor, channel or group."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from stepgraph.kernels.linear.weight import INT8, Int8Weight, Weight
from stepgraph.models.quantization.block_scales import per_channel, shard_block_scales
from stepgraph.models.quantization.method import LayerTensors, QuantizedLinearMethod
from stepgraph.models.sharding.layer_shard import shard_output_major, shard_weight


@dataclass(frozen=True)
class Int8LinearMethod(QuantizedLinearMethod):
    """compressed-tensors' "int-quantized" layout."""

    marker_tensors = frozenset({"weight_scale"})
    checkpoint_tensors: ClassVar = {
        "weight": shard_weight,  # [outputs, inputs] int8
        "weight_scale": shard_block_scales,  # [row blocks, groups], or a scalar
        "weight_zero_point": shard_output_major,  # the same shape, int8
    }

    weight_format: str = INT8
    has_zeros: bool = False

    def accepts(self, tensors: LayerTensors) -> bool:
        return "weight" in tensors and tensors["weight"].dtype == torch.int8

    def read(self, tensors: LayerTensors) -> Weight:
        data = tensors["weight"]
        if data.dtype != torch.int8:
            raise ValueError(f"it holds {data.dtype}, not {torch.int8}")
        scales = per_channel(tensors["weight_scale"].float(), len(data))
        if self.has_zeros:
            zeros = per_channel(tensors["weight_zero_point"], len(data))
            return Int8Weight(data, scales, zeros.to(torch.int8))
        if "weight_zero_point" in tensors and tensors["weight_zero_point"].any():
            raise ValueError("it has zero points, and the config calls it symmetric")
        return Int8Weight(data, scales)

    def random_weight(
        self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator
    ) -> Weight:
        scales_shape = self.scales_shape(shape)
        return random_int8_weight(shape, scales_shape, self.has_zeros, device, generator)


def random_int8_weight(
    shape: tuple[int, ...],
    scales_shape: tuple[int, ...],
    has_zeros: bool,
    device: torch.device,
    generator: torch.Generator,
) -> Weight:
    data = torch.empty(shape, dtype=torch.int8, device=device)
    data.random_(-127, 128, generator=generator)
    # The values' standard deviation is 74, and that of unquantized dummy weights is 0.02.
    scales = data.new_full(scales_shape, 0.02 / 74, dtype=torch.float32)
    return Int8Weight(data, scales, data.new_zeros(scales_shape) if has_zeros else None)
