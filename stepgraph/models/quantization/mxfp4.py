"""MXFP4 weights, as gpt-oss and DeepSeek-V4 have them for their experts."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from stepgraph.kernels.linear.mxfp4 import GROUP_SIZE, MAX_SCALE_BYTE, pack_codes
from stepgraph.kernels.linear.weight import MXFP4, Mxfp4Weight, Weight
from stepgraph.models.quantization.block_scales import (
    PACKED_FP4_DTYPES,
    shard_block_scales,
    shard_values,
)
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod

_DUMMY_SCALE_BYTES = (119, 120)
"""2^-8 and 2^-7, which give random codes the deviation of other dummy weights, about 0.02."""


@dataclass(frozen=True)
class Mxfp4LinearMethod(QuantizedLinearMethod):
    """For two E2M1 codes in each byte of `weight`, low nibble first, and E8M0 values in `scale`."""

    marker_tensors = frozenset({"scale"})
    checkpoint_tensors: ClassVar = {
        "weight": shard_values,  # [outputs, inputs / 2]
        "scale": shard_block_scales,  # [outputs, inputs / 32]
    }
    is_for_experts = True

    weight_format: str = MXFP4
    group_size: int | None = GROUP_SIZE

    def accepts(self, tensors: LayerTensors) -> bool:
        return "weight" in tensors and tensors["weight"].dtype in PACKED_FP4_DTYPES

    def read(self, tensors: LayerTensors) -> Weight:
        data = tensors["weight"]
        scales = tensors["scale"]
        if data.dtype not in PACKED_FP4_DTYPES:
            raise ValueError(f"it holds {data.dtype}, not bytes of two FP4 values")
        if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise ValueError(f"its scales are {scales.dtype}, not E8M0")
        num_rows, num_bytes = data.shape
        if scales.shape != (num_rows, 2 * num_bytes / GROUP_SIZE):
            raise ValueError(
                f"its scales have shape {list(scales.shape)}, and {num_rows} rows of "
                f"{2 * num_bytes} values need one for every {GROUP_SIZE}"
            )
        scales = scales.view(torch.uint8)
        if scales.max() > MAX_SCALE_BYTE:
            raise ValueError(f"it has a scale that is NaN or above 2^{MAX_SCALE_BYTE - 127}")
        pairs = data.view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
        return Mxfp4Weight(pack_codes(codes), scales)

    def random_weight(
        self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator
    ) -> Weight:
        data = torch.empty((*shape[:-1], shape[-1] // 8), dtype=torch.int32, device=device)
        data.random_(-(2**31), 2**31, generator=generator)
        scales = torch.empty(self.scales_shape(shape), dtype=torch.uint8, device=device)
        smallest, largest = _DUMMY_SCALE_BYTES
        return Mxfp4Weight(data, scales.random_(smallest, largest + 1, generator=generator))

    def can_shard_inputs(self, num_inputs: int, num_ranks: int) -> bool:
        """Hopper's GEMM reads two groups at a time."""
        return num_inputs % (num_ranks * 2 * GROUP_SIZE) == 0


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    """`modules_to_not_convert` is not read: a layer's tensors show whether it is quantized."""
    return [Mxfp4LinearMethod()]
