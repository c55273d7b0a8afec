"""compressed-tensors' checkpoints. Each config group has a format and activations of its own."""

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from stepgraph.config import checks
from stepgraph.kernels.linear.quantize_reference import PER_GROUP, PER_TOKEN, STATIC
from stepgraph.kernels.linear.weight import INT8, Weight
from stepgraph.models.quantization.block_scales import per_channel, shard_block_scales
from stepgraph.models.quantization.config_checks import (
    checked_block_size,
    checked_group_size,
    lowercase,
    require,
)
from stepgraph.models.quantization.fp8 import Fp8LinearMethod
from stepgraph.models.quantization.int8 import Int8LinearMethod
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.quantization.packed import (
    PACKED_FORMATS,
    PackedLinearMethod,
    shard_group_ids,
)
from stepgraph.models.sharding.layer_shard import shard_output_major

_NAME = "compressed-tensors"
_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "float-quantized", "int-quantized", "naive-quantized", None)


@dataclass(frozen=True)
class CompressedTensorsPackedLinearMethod(PackedLinearMethod):
    """The "pack-quantized" layout: values are bit-packed along the inputs."""

    marker_tensors = frozenset({"weight_packed", "weight_scale"})
    checkpoint_tensors: ClassVar = {
        "weight_packed": shard_output_major,  # [outputs, inputs * bits / 32] int32
        "weight_scale": shard_block_scales,  # [outputs, groups]
        # [outputs * bits / 32, groups] int32, or not packed
        "weight_zero_point": shard_output_major,
        "weight_g_idx": shard_group_ids,  # [inputs]
    }

    def accepts(self, tensors: LayerTensors) -> bool:
        return "weight_packed" in tensors

    def read(self, tensors: LayerTensors) -> Weight:
        promised = {"weight_zero_point": self.has_zeros, "weight_g_idx": self.act_order}
        lacking = [name for name in promised if promised[name] and name not in tensors]
        if lacking:
            raise ValueError(f"it lacks {lacking[0]!r}, which 'symmetric' or 'actorder' calls for")
        values = self.unpack(tensors["weight_packed"])
        num_rows = len(values)
        symmetric_zero = 2 ** (self.bits - 1)
        zeros = tensors.get("weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = self.unpack(zeros.t()).t()[:num_rows]
        elif zeros is not None:  # signed
            zeros = per_channel(zeros, num_rows).short() + symmetric_zero
        if zeros is not None and not self.has_zeros and (zeros == symmetric_zero).all():
            zeros = None
        scales = per_channel(tensors["weight_scale"], num_rows)
        return self.to_weight(values, scales, zeros, tensors.get("weight_g_idx"))


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    """A method for each config group. One that targets every linear layer comes first."""
    require(_NAME, fields, transform_config=(None, {}))
    require(_NAME, fields, quantization_status=("compressed", "frozen", None))
    require(f"{_NAME} sparsity", fields.get("sparsity_config") or {}, format=("dense", None))
    stated = checks.mapping("config_groups", fields.get("config_groups") or {})
    groups = [group for group in stated.values() if not _is_fp8_attention(group)]
    if groups:
        require(_NAME, fields, format=(*_FORMATS, "mixed-precision"))
    methods = [_method_for_group(group, lowercase(fields, "format")) for group in groups]
    return sorted(methods, key=lambda method: "Linear" not in method.targets)


def _is_fp8_attention(group: Any) -> bool:
    """Such a group has the KV cache's scales, which `kv_scales.py` loads, and those of queries."""
    if not isinstance(group, dict) or group.get("weights") or not group.get("input_activations"):
        return False
    inputs = checks.mapping("a config group's input_activations", group["input_activations"])
    is_fp8 = (lowercase(inputs, "type"), inputs.get("num_bits", 8)) == ("float", 8)
    targets = _checked_targets(group.get("targets") or "Linear")
    return is_fp8 and all(x.rstrip("$").endswith(("Attention", "attn")) for x in targets)


def _method_for_group(group: Any, default_layout: str | None) -> QuantizedLinearMethod:
    if not isinstance(group, dict):
        checks.refuse(f"each of {_NAME}' config_groups", "a dict with 'weights'", group)
    if not group.get("weights"):
        raise ValueError(
            f"{_NAME} with a config group that quantizes no weights (its targets are "
            f"{group.get('targets')!r}) is not supported"
        )
    require(_NAME, group, format=_FORMATS)
    weights = checks.mapping("a config group's weights", group["weights"])
    method = _method_for_weights(weights, lowercase(group, "format") or default_layout)
    method = replace(method, targets=_checked_targets(group.get("targets") or []))
    try:
        return replace(method, input_scheme=_input_scheme(group, weights, method))
    except ValueError as error:
        return replace(method, input_refusal=str(error))


def _method_for_weights(weights: ConfigFields, layout: str | None) -> QuantizedLinearMethod:
    require(f"{_NAME} weights", weights, strategy=("tensor", "channel", "group", "block"))
    kind = lowercase(weights, "type")
    bits = weights.get("num_bits", 0)
    if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        raise ValueError(f"{_NAME} with {kind}{bits} is not supported; known: int4, int8, float8")
    block_height = 1
    group_size = checked_group_size(_NAME, weights.get("group_size"))
    if group_size is None:
        block_height, group_size = checked_block_size(_NAME, weights.get("block_structure"))
    if kind == "float":
        return Fp8LinearMethod(group_size=group_size, block_height=block_height)

    has_zeros = not weights.get("symmetric", True)
    act_order = lowercase(weights, "actorder") in ("group", "dynamic", True)
    if bits == 4 or layout == _PACKED:
        return CompressedTensorsPackedLinearMethod(
            weight_format=PACKED_FORMATS[bits],
            group_size=group_size,
            block_height=block_height,
            has_zeros=has_zeros,
            act_order=act_order,
        )
    if act_order:
        raise ValueError(f"{_NAME} with actorder is supported only in the format {_PACKED!r}")
    return Int8LinearMethod(group_size=group_size, block_height=block_height, has_zeros=has_zeros)


def _input_scheme(group: ConfigFields, weights: ConfigFields, method: QuantizedLinearMethod) -> str:
    """Raises a `ValueError` for activations that cannot be quantized as the group says."""
    if group.get("output_activations"):
        raise ValueError(f"{_NAME} with output_activations is not supported")
    if not group.get("input_activations"):
        return ""
    inputs = checks.mapping("a config group's input_activations", group["input_activations"])
    weight_type = f"{lowercase(weights, 'type')}{weights['num_bits']}"
    input_type = f"{lowercase(inputs, 'type') or 'int'}{inputs.get('num_bits', 8)}"
    if method.bits != 8 or input_type != weight_type:
        raise ValueError(
            f"{_NAME} with {input_type} input_activations for {weight_type} weights is not "
            "supported"
        )
    name = f"{_NAME} input_activations"
    require(name, inputs, symmetric=(True, None), dynamic=(True, False, None))
    if method.weight_format == INT8:
        static_orders = ("weight", "static", False, None)
        require(f"{name} for weights", weights, symmetric=(True, None), actorder=static_orders)
    if not inputs.get("dynamic"):
        require(f"static {name}", inputs, strategy=("tensor", None))
        return STATIC
    require(f"dynamic {name}", inputs, strategy=("token", "tensor", "group", None))
    if lowercase(inputs, "strategy") != "group":
        return PER_TOKEN  # also for "tensor", whose scale would depend on the step's other requests
    if method.group_size is None or inputs.get("group_size") != method.group_size:
        raise ValueError(
            f"{name} in groups of {inputs.get('group_size')!r}, which are not the weights' "
            "groups, are not supported"
        )
    return PER_GROUP


def _checked_targets(targets: Any) -> tuple[str, ...]:
    if isinstance(targets, str):
        targets = [targets]
    names = [checks.text("a config group's target", x) for x in checks.listed("targets", targets)]
    for name in names:
        if name.startswith("re:"):
            try:
                re.compile(name.removeprefix("re:"))
            except re.error as error:
                raise ValueError(f"the target {name!r} is no regular expression: {error}") from None
    return tuple(sorted(names))
