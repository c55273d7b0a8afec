"""INT4 weights in AutoAWQ's GEMM layout."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from stepgraph.kernels.linear.weight import Weight
from stepgraph.models.quantization.config_checks import checked_group_size, layer_settings, require
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.quantization.packed import PackedLinearMethod
from stepgraph.models.sharding.layer_shard import shard_input_major

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
"""AWQ interleaves the eight outputs that share a word."""


@dataclass(frozen=True)
class AwqLinearMethod(PackedLinearMethod):
    """Values and zero points are both bit-packed along the outputs."""

    marker_tensors = frozenset({"qweight"})
    checkpoint_tensors: ClassVar = {
        "qweight": shard_input_major,  # [inputs, outputs / 8] int32
        "qzeros": shard_input_major,  # [groups, outputs / 8] int32
        "scales": shard_input_major,  # [groups, outputs]
    }

    def read(self, tensors: LayerTensors) -> Weight:
        values = self._unpack_outputs(tensors["qweight"])
        scales = tensors["scales"].t()
        zeros = self._unpack_outputs(tensors["qzeros"])
        return self.to_weight(values, scales, zeros)

    def _unpack_outputs(self, words: Tensor) -> Tensor:
        """From [n, outputs / 8] words to [outputs, n] values."""
        by_word = self.unpack(words).unflatten(1, (-1, 8))
        return by_word[..., _NIBBLE_OF_OUTPUT].flatten(1).t()


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    """`zero_point` is not read: AutoRound sets it to false if symmetric, and stores them anyway."""
    layouts = ("gemm", None)
    require("awq", fields, version=layouts, format=layouts, checkpoint_format=layouts)
    if fields.get("backend") == "llm-awq":
        raise ValueError("awq with backend='llm-awq', which packs differently, is not supported")
    return [awq_method(name, settings) for name, settings in layer_settings("awq", fields)]


def awq_method(name: str, settings: ConfigFields) -> AwqLinearMethod:
    require(name, settings, bits=(4, None))
    group_size = checked_group_size(name, settings.get("group_size"))
    return AwqLinearMethod(group_size=group_size, has_zeros=True)
