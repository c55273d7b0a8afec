"""The quantization scheme that a config names. An unsupported one is refused before loading."""

from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.quantization.awq import AwqLinearMethod
from stepgraph.models.quantization.compressed_tensors import CompressedTensorsInt4LinearMethod
from stepgraph.models.quantization.fp8 import Fp8LinearMethod, OnlineFp8LinearMethod
from stepgraph.models.quantization.gptq import GptqLinearMethod
from stepgraph.models.quantization.method import LayerTensors, QuantizedLinearMethod

QUANT_METHODS: dict[str, type[QuantizedLinearMethod]] = {
    "awq": AwqLinearMethod,
    "compressed-tensors": CompressedTensorsInt4LinearMethod,
    "fp8": Fp8LinearMethod,
    "gptq": GptqLinearMethod,
}
"""By config.json's `quant_method`: the class whose `from_config` reads the other fields."""
_ALIASES = {"awq_marlin": "awq", "gptq_marlin": "gptq", "fbgemm_fp8": "fp8"}


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantized. Its tensors decide which layers are."""

    name: str
    methods: tuple[QuantizedLinearMethod, ...]
    """The linear methods that its layers may need."""

    @property
    def main_method(self) -> QuantizedLinearMethod:
        """Assumed where there are no tensors yet: for dummy weights, sharding and estimates."""
        return self.methods[0]

    @property
    def bits(self) -> int:
        return self.main_method.bits

    def method_for(self, tensors: LayerTensors) -> QuantizedLinearMethod:
        """The method of the quantized layer that has these tensors."""
        return next(method for method in self.methods if method.accepts(tensors))

    def __str__(self) -> str:
        return f"{self.name}, {self.bits}-bit weights"


def read_config_with_quantization(checkpoint: Checkpoint, asked: str | None) -> dict[str, Any]:
    """Early GPTQ and AWQ checkpoints name their scheme in a file of its own.

    The hub is asked for it only if the user named a scheme, as each request slows every start.
    """
    fields = checkpoint.config()
    if fields.get("quantization_config") or not (checkpoint.folder or asked):
        return fields
    for name, filename in (("gptq", "quantize_config.json"), ("awq", "quant_config.json")):
        if file_fields := checkpoint.read_json(filename):
            old = {"bits": file_fields.get("w_bit"), "group_size": file_fields.get("q_group_size")}
            return fields | {"quantization_config": {"quant_method": name} | old | file_fields}
    return fields


def find_scheme(config: ModelConfig, asked: str | None) -> Scheme | None:
    """`asked` is the `quantization` argument. None as the result means unquantized."""
    fields = config.get("quantization_config") or config.get("compression_config")
    asked = _ALIASES.get(asked or "", asked)
    if not fields:
        return _scheme_applied_on_load(asked)
    if not isinstance(fields, dict) or "quant_method" not in fields:
        checks.refuse("quantization_config in config.json", "a dict with 'quant_method'", fields)
    name = str(fields["quant_method"]).lower()
    name = _ALIASES.get(name, name)
    if name not in QUANT_METHODS:
        raise ValueError(
            f"the checkpoint is quantized with {name!r} (quant_method), which is not supported; "
            f"known: {', '.join(QUANT_METHODS)}"
        )
    scheme = Scheme(name, QUANT_METHODS[name].from_config(fields))
    # "fp8" is a scheme's name, and also that of a format, which other schemes have too.
    if asked not in (None, name, scheme.main_method.weight_format):
        raise ValueError(f"quantization={asked!r}, but the checkpoint is quantized with {name}")
    return scheme


def _scheme_applied_on_load(asked: str | None) -> Scheme | None:
    if asked is None:
        return None
    if asked != "fp8":
        raise ValueError(
            f"quantization={asked!r} needs a checkpoint that is quantized so; only "
            '"fp8" can be applied while loading'
        )
    return Scheme("fp8", (OnlineFp8LinearMethod(),))
