"""FP8 weights, with a scale for each tensor, output channel or block."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from stepgraph.kernels.linear.mxfp4 import e8m0_to_float
from stepgraph.kernels.linear.quantize_reference import PER_GROUP, PER_TOKEN, STATIC
from stepgraph.kernels.linear.weight import FP8, Fp8Weight, Weight
from stepgraph.models.quantization.block_scales import per_channel, shard_block_scales, shard_values
from stepgraph.models.quantization.config_checks import checked_block_size, lowercase, require
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.quantization.mxfp4 import Mxfp4LinearMethod
from stepgraph.models.sharding.layer_shard import shard_output_major

_FLOAT8 = torch.float8_e4m3fn
_SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale")


@dataclass(frozen=True)
class Fp8LinearMethod(QuantizedLinearMethod):
    """For checkpoints that store E4M3 values under `weight`, and their scales beside them."""

    marker_tensors = frozenset(_SCALE_NAMES)
    checkpoint_tensors: ClassVar = {
        "weight": shard_values,  # [outputs, inputs]
        "weight_scale": shard_block_scales,  # [row blocks, groups], or a scalar
        "weight_scale_inv": shard_block_scales,  # the same; despite its name, it multiplies too
        "scale": shard_block_scales,  # DeepSeek-V4's name
        "weight_zero_point": shard_output_major,  # must be all zeros
    }

    weight_format: str = FP8

    def accepts(self, tensors: LayerTensors) -> bool:
        return "weight" in tensors and tensors["weight"].dtype == _FLOAT8

    def read(self, tensors: LayerTensors) -> Weight:
        data = tensors["weight"]
        zeros = tensors.get("weight_zero_point")
        scales = tensors[next((name for name in _SCALE_NAMES if name in tensors), "weight_scale")]
        if data.dtype != _FLOAT8:
            raise ValueError(f"it holds {data.dtype}, not {_FLOAT8}")
        if not scales.is_floating_point():
            raise ValueError(f"its scales are {scales.dtype}, not floating point (scale_fmt)")
        if zeros is not None and zeros.float().any():
            raise ValueError("float8 with zero points is not supported")
        if scales.dtype == torch.float8_e8m0fnu:
            scales = e8m0_to_float(scales)
        return Fp8Weight(data, per_channel(scales.float(), len(data)))

    def random_weight(
        self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator
    ) -> Weight:
        values = torch.empty(shape, dtype=torch.float16, device=device)
        data = values.normal_(generator=generator).to(_FLOAT8)
        scales = values.new_full(self.scales_shape(shape), 0.02, dtype=torch.float32)
        return Fp8Weight(data, scales)


@dataclass(frozen=True)
class OnlineFp8LinearMethod(Fp8LinearMethod):
    """For `quantization="fp8"` with an unquantized checkpoint: each row gets a scale on loading."""

    quantizes_on_load = True

    input_scheme: str = PER_TOKEN

    def read(self, tensors: LayerTensors) -> Weight:
        if tensors["weight"].itemsize < 2:
            raise ValueError("it is quantized already, and config.json does not say how")
        values = tensors["weight"].float()
        fp8_max = torch.finfo(_FLOAT8).max
        scales = values.abs().amax(1, keepdim=True).clamp(min=1e-12) / fp8_max
        return Fp8Weight((values / scales).clamp(-fp8_max, fp8_max).to(_FLOAT8), scales)


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    require("fp8", fields, fmt=("e4m3", None), expert_dtype=("fp4", "fp8", None))
    if lowercase(fields, "expert_dtype") == "fp4":
        return [_main_method(fields), Mxfp4LinearMethod()]
    return [_main_method(fields)]


def _main_method(fields: ConfigFields) -> Fp8LinearMethod:
    block_height, group_size = checked_block_size("fp8", fields.get("weight_block_size"))
    method = Fp8LinearMethod(group_size=group_size, block_height=block_height)
    try:
        require("fp8", fields, activation_scheme=("dynamic", "static", None))
    except ValueError as error:
        return replace(method, input_refusal=str(error))
    if lowercase(fields, "activation_scheme") == "static":
        return replace(method, input_scheme=STATIC)
    return replace(method, input_scheme=PER_GROUP if group_size else PER_TOKEN)
