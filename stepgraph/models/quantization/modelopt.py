"""NVIDIA ModelOpt's FP8 checkpoints, whose layers are stored as those of other FP8 ones are."""

from stepgraph.kernels.linear.quantize_reference import PER_TOKEN, STATIC
from stepgraph.models.quantization.config_checks import lowercase, require
from stepgraph.models.quantization.fp8 import Fp8LinearMethod
from stepgraph.models.quantization.method import ConfigFields, QuantizedLinearMethod

_INPUT_SCHEMES = {"fp8": STATIC, "fp8_per_channel_per_token": PER_TOKEN}
"""By `quant_algo`."""


def flat_fields(fields: ConfigFields) -> ConfigFields:
    """hf_quant_config.json nests the fields under "quantization", and some config.json do too."""
    nested = fields.get("quantization")
    return {**fields, **nested} if isinstance(nested, dict) else fields


def quantizes_anything(fields: ConfigFields) -> bool:
    """An unquantized export has the file too."""
    fields = flat_fields(fields)
    return bool(fields.get("quant_algo") or fields.get("kv_cache_quant_algo"))


def methods_from_config(fields: ConfigFields) -> list[QuantizedLinearMethod]:
    fields = flat_fields(fields)
    if fields.get("quant_algo") is None:
        return []  # it may quantize only the KV cache
    require("modelopt", fields, quant_algo=tuple(_INPUT_SCHEMES))
    return [Fp8LinearMethod(input_scheme=_INPUT_SCHEMES[lowercase(fields, "quant_algo")])]
