"""INT4 and FP8 weights in compressed-tensors' layouts. One checkpoint may have both."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from stepgraph.config import checks
from stepgraph.kernels.linear.weight import SYMMETRIC_ZERO, Weight
from stepgraph.models.quantization.block_scales import per_channel, shard_block_scales
from stepgraph.models.quantization.config_checks import (
    checked_block_width,
    checked_group_size,
    require,
)
from stepgraph.models.quantization.fp8 import Fp8LinearMethod
from stepgraph.models.quantization.int4 import (
    Int4LinearMethod,
    int4_weight,
    shard_group_ids,
    unpack_int4,
)
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.sharding.layer_shard import shard_output_major

_NAME = "compressed-tensors"
_FORMATS = ("pack-quantized", "float-quantized", "naive-quantized", None)


@dataclass(frozen=True)
class CompressedTensorsFp8LinearMethod(Fp8LinearMethod):
    """Its FP8 layers are stored as those of other FP8 checkpoints are."""

    def accepts(self, tensors: LayerTensors) -> bool:
        return "weight_packed" not in tensors


@dataclass(frozen=True)
class CompressedTensorsInt4LinearMethod(Int4LinearMethod):
    """The "pack-quantized" layout: values are bit-packed along the inputs."""

    marker_tensors = frozenset({"weight_packed", "weight_scale"})
    checkpoint_tensors: ClassVar = {
        "weight_packed": shard_output_major,  # [outputs, inputs / 8] int32
        "weight_scale": shard_block_scales,  # [outputs, groups]
        "weight_zero_point": shard_output_major,  # [outputs / 8, groups] int32, or not packed
        "weight_g_idx": shard_group_ids,  # [inputs]
    }

    required_tensors: frozenset[str] = frozenset()
    """Those that the layout leaves optional, and that the config promises for every layer."""

    @classmethod
    def from_config(cls, fields: ConfigFields) -> tuple[QuantizedLinearMethod, ...]:
        """A method for each of the two formats. A layer's own tensors show which it has."""
        require(_NAME, fields, format=(*_FORMATS, "mixed-precision"), transform_config=(None, {}))
        require(_NAME, fields, quantization_status=("compressed", "frozen", None))
        require(f"{_NAME} sparsity", fields.get("sparsity_config") or {}, format=("dense", None))
        groups = fields.get("config_groups") or {}
        methods = [_method_for_group(group) for group in groups.values()]
        if not methods:
            raise ValueError(f"{_NAME} without quantized weights (config_groups) is not supported")

        int4_methods = [method for method in methods if isinstance(method, cls)]
        if not int4_methods:
            return methods[0], cls()
        required: frozenset[str] = frozenset()
        if len(int4_methods) == len(methods):
            required = frozenset.intersection(*(x.required_tensors for x in int4_methods))
        int4_method = replace(int4_methods[0], required_tensors=required)
        return int4_method, CompressedTensorsFp8LinearMethod()

    def accepts(self, tensors: LayerTensors) -> bool:
        return "weight_packed" in tensors

    def read(self, tensors: LayerTensors) -> Weight:
        lacking = self.required_tensors - tensors.keys()
        if lacking:
            raise ValueError(
                f"it lacks {min(lacking)!r}, which 'symmetric' or 'actorder' calls for"
            )
        values = unpack_int4(tensors["weight_packed"])
        num_rows = len(values)
        zeros = tensors.get("weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_int4(zeros.t()).t()[:num_rows]
        elif zeros is not None:  # signed, from -8 to 7
            zeros = per_channel(zeros, num_rows) + SYMMETRIC_ZERO
        scales = per_channel(tensors["weight_scale"], num_rows)
        return int4_weight(values, scales, zeros, tensors.get("weight_g_idx"))


def _method_for_group(group: Any) -> QuantizedLinearMethod:
    """For one entry of `config_groups`, which describes some of the layers."""
    if not isinstance(group, dict):
        checks.refuse(f"each of {_NAME}' config_groups", "a dict with 'weights'", group)
    weights = group.get("weights") or {}
    require(_NAME, group, format=_FORMATS)
    require(_NAME, weights, strategy=("tensor", "channel", "group", "block"))
    kind = weights.get("type")
    bits = weights.get("num_bits", 0)
    if (kind, bits) not in (("int", 4), ("float", 8)):
        raise ValueError(f"{_NAME} with {kind}{bits} is not supported; known: int4, float8")
    group_size = checked_group_size(_NAME, weights.get("group_size"))
    if group_size is None:
        group_size = checked_block_width(_NAME, weights.get("block_structure"))
    if kind == "float":
        return CompressedTensorsFp8LinearMethod(group_size=group_size)

    has_zeros = not weights.get("symmetric", True)
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    required = set()
    if has_zeros:
        required.add("weight_zero_point")
    if act_order:
        required.add("weight_g_idx")
    return CompressedTensorsInt4LinearMethod(
        group_size=group_size,
        has_zeros=has_zeros,
        act_order=act_order,
        required_tensors=frozenset(required),
    )
