"""INT4 and INT8 weights in the layout of AutoGPTQ and GPTQModel."""

from dataclasses import dataclass
from typing import ClassVar

from stepgraph.kernels.linear.weight import Weight
from stepgraph.models.quantization.config_checks import (
    checked_group_size,
    layer_settings,
    lowercase,
    require,
)
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.quantization.packed import (
    PACKED_FORMATS,
    PackedLinearMethod,
    shard_group_ids,
)
from stepgraph.models.sharding.layer_shard import shard_input_major


@dataclass(frozen=True)
class GptqLinearMethod(PackedLinearMethod):
    """Values are bit-packed along the inputs, and zero points along the outputs."""

    marker_tensors = frozenset({"qweight"})
    checkpoint_tensors: ClassVar = {
        "qweight": shard_input_major,  # [inputs * bits / 32, outputs] int32
        "qzeros": shard_input_major,  # [groups, outputs * bits / 32] int32
        "scales": shard_input_major,  # [groups, outputs]
        "g_idx": shard_group_ids,  # [inputs]; optional
    }

    zero_offset: int = 0
    """Added to the stored zero points. The layout's first version stores each one minus 1."""

    def accepts(self, tensors: LayerTensors) -> bool:
        """The number of zero points in a word shows a layer's bits."""
        if not tensors.keys() >= {"qzeros", "scales"}:
            return False
        return 32 * tensors["qzeros"].numel() == self.bits * tensors["scales"].numel()

    def read(self, tensors: LayerTensors) -> Weight:
        values = self.unpack(tensors["qweight"].t())
        zeros = (self.unpack(tensors["qzeros"]).short() + self.zero_offset) % 2**self.bits
        return self.to_weight(values, tensors["scales"].t(), zeros.t(), tensors.get("g_idx"))


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    versions = ("gptq", "gptq_v2", None)
    require("gptq", fields, checkpoint_format=versions, format=versions)
    require("gptq", fields, is_marlin_format=(False, None), pack_dtype=("int32", None))
    require("gptq", fields, adapter=(None,), rotation=(None,))
    is_v2 = "gptq_v2" in (lowercase(fields, "checkpoint_format"), lowercase(fields, "format"))
    zero_offset = 0 if is_v2 else 1
    return [gptq_method(name, x, zero_offset) for name, x in layer_settings("gptq", fields)]


def gptq_method(name: str, settings: ConfigFields, zero_offset: int) -> GptqLinearMethod:
    require(name, settings, bits=tuple(PACKED_FORMATS))
    return GptqLinearMethod(
        weight_format=PACKED_FORMATS[settings["bits"]],
        group_size=checked_group_size(name, settings.get("group_size")),
        has_zeros=True,
        act_order=bool(settings.get("desc_act")),
        zero_offset=zero_offset,
    )
