"""AutoRound's checkpoints, whose layers are packed as those of GPTQ or AWQ are.

`block_name_to_quantize` and the keys of `extra_config` need no matching: a layer's own tensors show
whether it is quantized, and its bits, groups and zero points.
"""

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
    "auto_round:gptq": _DEFAULT_PACKING,
    "auto_round:awq": _AWQ_PACKING,
}
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config")
"""They ask for activations to be rotated while the model runs."""


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    # Early versions name the packing under `backend`.
    packing_field = "packing_format" if "packing_format" in fields else "backend"
    require(_NAME, fields, **{packing_field: (*_ZERO_OFFSETS, _AWQ_PACKING, *_ALIASES, None)})
    packing = (fields.get(packing_field) or _DEFAULT_PACKING).lower()
    packing = _ALIASES.get(packing, packing)

    methods: list[QuantizedLinearMethod] = []
    for name, settings in layer_settings(_NAME, fields):
        require(name, settings, data_type=("int", None), act_bits=(16, 32, None))
        require(name, settings, **dict.fromkeys(_ROTATIONS, (None, {})))
        if packing == _AWQ_PACKING:
            methods.append(awq_method(f"{name} in {packing}", settings))
        else:
            methods.append(gptq_method(name, settings, _ZERO_OFFSETS[packing]))
    return methods
