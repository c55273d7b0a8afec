"""The scales of a W8A8 layer's input: the checkpoint's static one, or those by block."""

import math
from collections.abc import Mapping, Sequence

import torch

from stepgraph.kernels.linear.quantize_reference import SCALE_BLOCK
from stepgraph.kernels.linear.weight import Weight
from stepgraph.models.layers.linear import WeightPart
from stepgraph.models.quantization.method import LayerTensors
from stepgraph.models.quantization.schemes import WEIGHT_ONLY_ADVICE
from stepgraph.models.sharding.layer_shard import OUTPUT_AXIS, LayerShard

INPUT_TENSORS = frozenset({"input_scale", "activation_scale", "input_zero_point"})
"""Those of a static scheme. `activation_scale` is transformers' name for `input_scale`."""


def read_static_scales(
    given: Sequence[tuple[WeightPart, LayerTensors]], current: Mapping[str, float]
) -> dict[str, float]:
    """The scale of each of a layer's parts, once the `given` parts have replaced theirs.

    An uncalibrated expert has 0, and runs with the other experts' scale.
    """
    scales = dict(current)
    for part, tensors in given:
        is_left_out = _scale_name(tensors) not in tensors and current.get(part.name)
        if part.expert and not _is_calibrated(tensors) and not is_left_out:
            scales[part.name] = 0.0
            continue
        try:
            scales[part.name] = _read_static_scale(tensors)
        except ValueError as error:
            raise ValueError(
                f"cannot run {part.name} as W8A8: {error}; {WEIGHT_ONLY_ADVICE}"
            ) from None
    if not any(scales.values()):
        raise ValueError(
            f"cannot run {given[0][0].name} as W8A8: no expert of its layer has an input_scale; "
            f"{WEIGHT_ONLY_ADVICE}"
        )
    return scales


def _is_calibrated(tensors: LayerTensors) -> bool:
    """An expert that calibration sent no token to has no static scale, or one of 0 or NaN."""
    scale = tensors.get(_scale_name(tensors))
    return scale is not None and bool(scale.float().nan_to_num().any())


def _read_static_scale(tensors: LayerTensors) -> float:
    name = _scale_name(tensors)
    if name not in tensors:
        raise ValueError("it lacks 'input_scale', which static activations call for")
    if tensors[name].numel() != 1:
        raise ValueError(f"its {name} has shape {list(tensors[name].shape)}, and is not one number")
    scale = float(tensors[name].float())
    if not 0 < scale < math.inf:
        raise ValueError(f"its {name} is {scale}, and must be positive and finite")
    if "input_zero_point" in tensors and tensors["input_zero_point"].float().any():
        raise ValueError("its input_zero_point is not 0, and only symmetric inputs are supported")
    return scale


def _scale_name(tensors: LayerTensors) -> str:
    return "activation_scale" if "activation_scale" in tensors else "input_scale"


def starts_on_blocks(part: WeightPart, shard: LayerShard | None) -> bool:
    """Whether the part's scale blocks are aligned blocks of the merged, sharded layer too."""
    local_start = part.rows.start
    ranges = shard.ranges if shard and shard.axis == OUTPUT_AXIS else ((0, part.num_rows),)
    for start, end in ranges:
        if start % SCALE_BLOCK or local_start % SCALE_BLOCK:
            return False
        local_start += end - start
    return True


def check_block_scales(name: str, weight: Weight) -> None:
    """The kernels for blocks read the scales of only one row of each block."""
    scales = weight.scales
    assert scales is not None
    first_rows = scales[..., ::SCALE_BLOCK, :].repeat_interleave(SCALE_BLOCK, -2)
    if not torch.equal(scales, first_rows[..., : scales.shape[-2], :]):
        raise ValueError(
            f"the scales of {name} differ within a block of {SCALE_BLOCK} rows, "
            "and the config gives a block one scale"
        )
