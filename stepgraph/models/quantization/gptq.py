"""INT4 weights in the layout of AutoGPTQ and GPTQModel."""

from dataclasses import dataclass
from typing import ClassVar

from stepgraph.kernels.linear.weight import Weight
from stepgraph.models.quantization.config_checks import (
    checked_group_size,
    require,
    require_four_bits_in_overrides,
)
from stepgraph.models.quantization.int4 import (
    Int4LinearMethod,
    int4_weight,
    shard_group_ids,
    unpack_int4,
)
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod
from stepgraph.models.sharding.layer_shard import shard_input_major


@dataclass(frozen=True)
class GptqLinearMethod(Int4LinearMethod):
    """Values are bit-packed along the inputs, and zero points along the outputs."""

    marker_tensors = frozenset({"qweight"})
    checkpoint_tensors: ClassVar = {
        "qweight": shard_input_major,  # [inputs / 8, outputs] int32
        "qzeros": shard_input_major,  # [groups, outputs / 8] int32
        "scales": shard_input_major,  # [groups, outputs]
        "g_idx": shard_group_ids,  # [inputs]; optional
    }

    zero_offset: int = 0
    """Added to the stored zero points. The layout's first version stores each one minus 1."""

    @classmethod
    def from_config(cls, fields: ConfigFields) -> tuple[QuantizedLinearMethod, ...]:
        versions = ("gptq", "gptq_v2", None)
        require("gptq", fields, bits=(4,), checkpoint_format=versions, format=versions)
        require("gptq", fields, is_marlin_format=(False, None), pack_dtype=("int32", None))
        require("gptq", fields, adapter=(None,), rotation=(None,))
        require_four_bits_in_overrides("gptq", fields)
        is_v2 = "gptq_v2" in (fields.get("checkpoint_format"), fields.get("format"))
        method = cls(
            group_size=checked_group_size("gptq", fields.get("group_size")),
            has_zeros=True,
            act_order=bool(fields.get("desc_act")),
            zero_offset=0 if is_v2 else 1,
        )
        return (method,)

    def read(self, tensors: LayerTensors) -> Weight:
        values = unpack_int4(tensors["qweight"].t())
        zeros = (unpack_int4(tensors["qzeros"]) + self.zero_offset) % 16
        return int4_weight(values, tensors["scales"].t(), zeros.t(), tensors.get("g_idx"))
