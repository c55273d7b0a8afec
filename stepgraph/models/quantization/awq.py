"""INT4 weights in AutoAWQ's GEMM layout."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from stepgraph.kernels.linear.weight import Weight
from stepgraph.models.quantization.config_checks import (
    checked_group_size,
    require,
    require_four_bits_in_overrides,
)
from stepgraph.models.quantization.int4 import Int4LinearMethod, int4_weight, unpack_int4
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.sharding.layer_shard import shard_input_major

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
"""AWQ interleaves the eight outputs that share a word."""


@dataclass(frozen=True)
class AwqLinearMethod(Int4LinearMethod):
    """Values and zero points are both bit-packed along the outputs."""

    marker_tensors = frozenset({"qweight"})
    checkpoint_tensors: ClassVar = {
        "qweight": shard_input_major,  # [inputs, outputs / 8] int32
        "qzeros": shard_input_major,  # [groups, outputs / 8] int32
        "scales": shard_input_major,  # [groups, outputs]
    }

    @classmethod
    def from_config(cls, fields: ConfigFields) -> tuple[QuantizedLinearMethod, ...]:
        layouts = ("gemm", None)
        require("awq", fields, bits=(4, None), zero_point=(True, None))
        require("awq", fields, version=layouts, format=layouts, checkpoint_format=layouts)
        if fields.get("backend") == "llm-awq":
            raise ValueError(
                "awq with backend='llm-awq', which packs differently, is not supported"
            )
        require_four_bits_in_overrides("awq", fields)
        group_size = checked_group_size("awq", fields.get("group_size"))
        return (cls(group_size=group_size, has_zeros=True),)

    def read(self, tensors: LayerTensors) -> Weight:
        values = _unpack_outputs(tensors["qweight"])
        scales = tensors["scales"].t()
        zeros = _unpack_outputs(tensors["qzeros"])
        return int4_weight(values, scales, zeros)


def _unpack_outputs(words: Tensor) -> Tensor:
    """From [n, outputs / 8] words to [outputs, n] values."""
    by_word = unpack_int4(words).unflatten(1, (-1, 8))
    return by_word[..., _NIBBLE_OF_OUTPUT].flatten(1).t()
