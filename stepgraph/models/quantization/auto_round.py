"""AutoRound's checkpoints, whose layers are packed as those of GPTQ or AWQ are.

`block_name_to_quantize` and the keys of `extra_config` need no matching: a layer's own tensors show
whether it is quantized, and its bits, groups and zero points.
"""

import re

from stepgraph.models.quantization.awq import awq_method
from stepgraph.models.quantization.config_checks import layer_settings, require
from stepgraph.models.quantization.gptq import gptq_method
from stepgraph.models.quantization.method import ConfigFields, QuantizedLinearMethod

_NAME = "auto-round"
_AWQ_PACKING = "auto_round:auto_awq"
_DEFAULT_PACKING = "auto_round:auto_gptq"
_ZERO_OFFSETS = {_DEFAULT_PACKING: 1, "auto_round:gptqmodel": 0, "auto_round": 0}
"""By the packings that have GPTQ's layout."""
_ALIASES = {
    "auto": _DEFAULT_PACKING,
    **dict.fromkeys(("gptq", "auto_gptq", "auto_round:gptq"), _DEFAULT_PACKING),
    **dict.fromkeys(("awq", "auto_awq", "auto_round:awq"), _AWQ_PACKING),
}
_KERNEL_SUFFIX = re.compile(r":(exllamav2|tritonv2|gemm)$")
"""Early versions add a kernel's name to the packing's. These kernels do not repack."""
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config")
"""They ask for activations to be rotated while the model runs."""


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    packing = _packing(fields)
    methods: list[QuantizedLinearMethod] = []
    for name, settings in layer_settings(_NAME, fields):
        require(name, settings, data_type=("int", None), act_bits=(16, 32, None))
        require(name, settings, **dict.fromkeys(_ROTATIONS, (None, {})))
        if packing == _AWQ_PACKING:
            methods.append(awq_method(f"{name} in {packing}", settings))
        else:
            methods.append(gptq_method(name, settings, _ZERO_OFFSETS[packing]))
    return methods


def _packing(fields: ConfigFields) -> str:
    field = "packing_format" if "packing_format" in fields else "backend"  # in early versions
    name = _KERNEL_SUFFIX.sub("", str(fields.get(field) or _DEFAULT_PACKING).lower())
    packing = _ALIASES.get(name, name)
    require(_NAME, {field: packing}, **{field: (*_ZERO_OFFSETS, _AWQ_PACKING)})
    return packing
