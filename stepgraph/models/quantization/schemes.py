"""The quantization scheme that a config names. An unsupported one is refused before loading."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.linear import LinearBase
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.quantization import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from stepgraph.models.quantization.method import ConfigFields, LayerTensors, QuantizedLinearMethod

QUANT_METHODS: dict[str, Callable[[ConfigFields], list[QuantizedLinearMethod]]] = {
    "auto-round": auto_round.methods_from_config,
    "awq": awq.methods_from_config,
    "compressed-tensors": compressed_tensors.methods_from_config,
    "fp8": fp8.methods_from_config,
    "gptq": gptq.methods_from_config,
    "modelopt": modelopt.methods_from_config,
    "mxfp4": mxfp4.methods_from_config,
}
"""By config.json's `quant_method`: the function that reads the other fields.

It returns the methods that the checkpoint's layers may need, the main one first, or raises a
`ValueError` that names a setting that is not supported.
"""
WEIGHT_ONLY_ADVICE = "pass quantize_activations=False to run it with only its weights quantized"
_ALIASES = {
    "awq_marlin": "awq",
    "deepseek_v4_fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "gptq_marlin": "gptq",
    "intel/auto-round": "auto-round",
}
_SCHEME_FILES = {
    "gptq": "quantize_config.json",
    "awq": "quant_config.json",
    "modelopt": "hf_quant_config.json",
}


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantized. Its tensors decide which layers are."""

    name: str
    methods: tuple[QuantizedLinearMethod, ...]
    """The linear methods that its layers may need."""

    @property
    def main_method(self) -> QuantizedLinearMethod:
        return self.methods[0]

    def expected_method(self, layer: LinearBase) -> QuantizedLinearMethod | None:
        """That of a quantizable layer whose tensors are not known, as with dummy weights."""
        for_experts = [method for method in self.methods if method.is_for_experts]
        if for_experts and len(layer.shape) == 3:
            return for_experts[0]
        return None if self.main_method.is_for_experts else self.main_method

    @property
    def quantizes_activations(self) -> bool:
        return any(method.input_scheme or method.input_refusal for method in self.methods)

    def weight_only(self) -> "Scheme":
        methods = (replace(x, input_scheme="", input_refusal="") for x in self.methods)
        return replace(self, methods=tuple(methods))

    def method_for(self, layer: str, tensors: LayerTensors) -> QuantizedLinearMethod:
        """The method of the quantized layer that has these tensors, and this checkpoint name."""
        fitting = [method for method in self.methods if method.accepts(tensors)]
        if not fitting:
            return self.main_method  # its `read` says what is wrong with them
        by_target = {target: method for method in fitting for target in method.targets}
        if not by_target or len({replace(method, targets=()) for method in fitting}) == 1:
            return fitting[0]
        # compressed-tensors' order of precedence: a name, a regular expression, a class.
        patterns = sorted(target for target in by_target if target.startswith("re:"))
        matching = [x for x in patterns if re.match(x.removeprefix("re:"), layer)]
        for target in (layer, *matching, "Linear"):
            if target in by_target:
                return by_target[target]
        raise ValueError(f"{layer} is quantized, and is no target of the config_groups")

    def __str__(self) -> str:
        bits = sorted({method.bits for method in self.methods})
        return f"{self.name}, {'- and '.join(map(str, bits))}-bit weights"


def read_config_with_quantization(checkpoint: Checkpoint, asked: str | None) -> dict[str, Any]:
    """Early GPTQ, AWQ and ModelOpt checkpoints name their scheme in a file of its own."""
    fields = checkpoint.config()
    if fields.get("quantization_config"):
        return fields
    for name in _SCHEME_FILES:
        if file_fields := _read_scheme_file(checkpoint, name, asked):
            old = {"bits": file_fields.get("w_bit"), "group_size": file_fields.get("q_group_size")}
            return fields | {"quantization_config": {"quant_method": name} | old | file_fields}
    return fields


def _read_scheme_file(
    checkpoint: Checkpoint, name: str, asked: str | None
) -> dict[str, Any] | None:
    filename = _SCHEME_FILES[name]
    if name != "modelopt":
        # Each request to the hub slows a first start, so it waits for the user to name a scheme.
        return checkpoint.read_json(filename) if checkpoint.folder or asked else None
    # Offline, a cache that never looked for this file must serve other checkpoints.
    fields = checkpoint.read_json(filename, required_offline=asked == name)
    return fields if fields and modelopt.quantizes_anything(fields) else None


def quantization_fields(config: ModelConfig) -> ConfigFields:
    """The config's `quantization_config`, with our name of its `quant_method`. It may be empty."""
    fields = config.get("quantization_config") or config.get("compression_config")
    if not fields:
        return {}
    if isinstance(fields, dict) and "quant_algo" in modelopt.flat_fields(fields):
        fields = {"quant_method": "modelopt"} | fields  # its early versions leave that out
    if not isinstance(fields, dict) or "quant_method" not in fields:
        checks.refuse("quantization_config in config.json", "a dict with 'quant_method'", fields)
    name = str(fields["quant_method"]).lower()
    fields = fields | {"quant_method": _ALIASES.get(name, name)}
    # DeepSeek-V4 has this field outside its quantization_config, and may leave it out.
    default = "fp4" if config.get("model_type") == "deepseek_v4" else None
    if expert_dtype := config.get("expert_dtype", default):
        return {"expert_dtype": expert_dtype} | fields
    return fields


def find_scheme(config: ModelConfig, asked: str | None) -> Scheme | None:
    """`asked` is the `quantization` argument. None as the result means unquantized weights."""
    fields = quantization_fields(config)
    asked = _ALIASES.get(asked or "", asked)
    if not fields:
        return _scheme_applied_on_load(asked)
    name = fields["quant_method"]
    if name not in QUANT_METHODS:
        raise ValueError(
            f"the checkpoint is quantized with {name!r} (quant_method), which is not supported; "
            f"known: {', '.join(QUANT_METHODS)}"
        )
    methods = QUANT_METHODS[name](fields)
    if not methods and kv_cache_scheme(fields):
        return None if asked == name else _scheme_applied_on_load(asked)
    if not methods:
        raise ValueError(f"{name} that quantizes neither weights nor the KV cache is not supported")
    scheme = Scheme(name, tuple(dict.fromkeys(methods)))
    # "fp8" is a scheme's name, and also that of a format, which other schemes have too.
    if asked not in (None, name, scheme.main_method.weight_format):
        raise ValueError(f"quantization={asked!r}, but the checkpoint is quantized with {name}")
    return scheme


def kv_cache_scheme(fields: ConfigFields) -> Any:
    """What the checkpoint's KV cache scales were calibrated for, or None if it does not say."""
    fields = modelopt.flat_fields(fields)
    names = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype")
    return next((fields[name] for name in names if fields.get(name)), None)


def _scheme_applied_on_load(asked: str | None) -> Scheme | None:
    if asked is None:
        return None
    if asked != "fp8":
        raise ValueError(
            f"quantization={asked!r} needs a checkpoint that is quantized so; only "
            '"fp8" can be applied while loading'
        )
    return Scheme("fp8", (fp8.OnlineFp8LinearMethod(),))
