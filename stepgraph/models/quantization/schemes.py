"""The quantization scheme that a config names. An unsupported one is refused before loading."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stepgraph.config import checks
from stepgraph.kernels.linear.weight import INT4_PACK_SIZE, Weight
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.quantization import formats

_ALIASES = {"awq_marlin": "awq", "gptq_marlin": "gptq", "fbgemm_fp8": "fp8"}

_Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    """A weight quantization format, and the function that reads a layer stored in it.

    The checkpoint's tensors decide which layers are quantized. `bits`, `group_size` and `zeros`
    serve where there are no tensors yet: for dummy weights, sharding and memory estimates.
    """

    name: str
    read: Callable[[formats.Tensors], Weight]
    bits: int
    group_size: int | None = None
    zeros: bool = False
    quantize_on_load: bool = False
    """The checkpoint is unquantized, and `read` quantizes it."""
    act_order: bool = False
    """Activation order (`desc_act`): a group's inputs need not be adjacent."""

    def __str__(self) -> str:
        return f"{self.name}, {self.bits}-bit weights"


def read_config_with_quantization(checkpoint: Checkpoint, asked: str | None) -> dict[str, Any]:
    """Early GPTQ and AWQ checkpoints name their scheme in a file of its own.

    The hub is asked for it only if the user named a scheme, as each request slows every start.
    """
    fields = checkpoint.config()
    if fields.get("quantization_config") or not (checkpoint.folder or asked):
        return fields
    for method, filename in (("gptq", "quantize_config.json"), ("awq", "quant_config.json")):
        if file_fields := checkpoint.read_json(filename):
            old = {"bits": file_fields.get("w_bit"), "group_size": file_fields.get("q_group_size")}
            return fields | {"quantization_config": {"quant_method": method} | old | file_fields}
    return fields


def find_scheme(config: ModelConfig, asked: str | None) -> Scheme | None:
    fields = config.get("quantization_config") or config.get("compression_config")
    asked = _ALIASES.get(asked or "", asked)
    if not fields:
        if asked not in (None, "fp8"):
            raise ValueError(
                f"quantization={asked!r} needs a checkpoint that is quantized so; only "
                '"fp8" can be applied while loading'
            )
        return (
            Scheme("fp8", formats.quantize_to_float8, 8, quantize_on_load=True) if asked else None
        )
    if not isinstance(fields, dict) or "quant_method" not in fields:
        checks.refuse("quantization_config in config.json", "a dict with 'quant_method'", fields)
    method = str(fields["quant_method"]).lower()
    method = _ALIASES.get(method, method)
    if method not in _SCHEMES:
        raise ValueError(
            f"the checkpoint is quantized with {method!r} (quant_method), which is not supported; "
            f"known: {', '.join(_SCHEMES)}"
        )
    scheme = _SCHEMES[method](fields)
    if asked not in (None, method) and (asked, scheme.bits) != ("fp8", 8):
        raise ValueError(f"quantization={asked!r}, but the checkpoint is quantized with {method}")
    return scheme


def _awq(fields: _Fields) -> Scheme:
    layouts = ("gemm", None)
    _require("awq", fields, bits=(4, None), zero_point=(True, None))
    _require("awq", fields, version=layouts, format=layouts, checkpoint_format=layouts)
    if fields.get("backend") == "llm-awq":
        raise ValueError("awq with backend='llm-awq', which packs differently, is not supported")
    _require_same_bits("awq", fields)
    return Scheme(
        "awq", formats.read_awq, 4, _group_size("awq", fields.get("group_size")), zeros=True
    )


def _gptq(fields: _Fields) -> Scheme:
    versions = ("gptq", "gptq_v2", None)
    _require("gptq", fields, bits=(4,), checkpoint_format=versions, format=versions)
    _require("gptq", fields, is_marlin_format=(False, None), pack_dtype=("int32", None))
    _require("gptq", fields, adapter=(None,), rotation=(None,))
    _require_same_bits("gptq", fields)
    first_version = "gptq_v2" not in (fields.get("checkpoint_format"), fields.get("format"))
    read = partial(formats.read_gptq, zero_offset=int(first_version))
    size = _group_size("gptq", fields.get("group_size"))
    return Scheme("gptq", read, 4, size, zeros=True, act_order=bool(fields.get("desc_act")))


def _fp8(fields: _Fields) -> Scheme:
    _require("fp8", fields, fmt=("e4m3", None))
    return Scheme(
        "fp8", formats.read_float8, 8, _block_width("fp8", fields.get("weight_block_size"))
    )


def _compressed_tensors(fields: _Fields) -> Scheme:
    name = "compressed-tensors"
    schemes = []
    known_formats = ("pack-quantized", "float-quantized", "naive-quantized", None)
    _require(name, fields, format=(*known_formats, "mixed-precision"), transform_config=(None, {}))
    _require(name, fields, quantization_status=("compressed", "frozen", None))
    _require(f"{name} sparsity", fields.get("sparsity_config") or {}, format=("dense", None))
    needed: list[set[str]] = []
    for group in (fields.get("config_groups") or {}).values():
        if not isinstance(group, dict):
            checks.refuse(f"each of {name}' config_groups", "a dict with 'weights'", group)
        weights = group.get("weights") or {}
        _require(name, group, format=known_formats)
        _require(name, weights, strategy=("tensor", "channel", "group", "block"))
        kind = weights.get("type")
        bits = weights.get("num_bits", 0)
        if (kind, bits) not in (("int", 4), ("float", 8)):
            raise ValueError(f"{name} with {kind}{bits} is not supported; known: int4, float8")
        size = _group_size(name, weights.get("group_size")) or _block_width(
            name, weights.get("block_structure")
        )
        zeros = not weights.get("symmetric", True)
        act_order = weights.get("actorder") in ("group", "dynamic", True)
        needs = {"weight_zero_point": zeros, "weight_g_idx": act_order}
        needed.append({tensor for tensor in needs if needs[tensor] and bits == 4})
        schemes.append(
            Scheme(name, formats.read_compressed, bits, size, zeros, act_order=act_order)
        )
    if not schemes:
        raise ValueError(f"{name} without quantized weights (config_groups) is not supported")
    read = partial(formats.read_compressed, needed=set.intersection(*needed))
    return replace(min(schemes, key=lambda scheme: scheme.bits), read=read)


def _require(name: str, fields: _Fields, **allowed: tuple[Any, ...]) -> None:
    for field, values in allowed.items():
        value = fields.get(field)
        if (value.lower() if isinstance(value, str) else value) not in values:
            known = ", ".join(repr(x) for x in values if x not in (None, {})) or "none"
            raise ValueError(f"{name} with {field}={value!r} is not supported; known: {known}")


def _require_same_bits(name: str, fields: _Fields) -> None:
    """GPTQModel's `dynamic` and AutoRound's `extra_config` give layers settings of their own."""
    for field in ("dynamic", "extra_config"):
        for layers, settings in checks.mapping(field, fields.get(field) or {}).items():
            if isinstance(settings, dict):  # at 16 bits or more, a layer is not quantized
                _require(f"{name} whose {field} has {layers!r}", settings, bits=(4, 16, 32, None))


def _group_size(name: str, size: Any) -> int | None:
    if size in (None, -1):
        return None
    if not isinstance(size, int) or size < INT4_PACK_SIZE or size & (size - 1):
        raise ValueError(
            f"{name} with groups of {size!r} is not supported; "
            f"use a power of two from {INT4_PACK_SIZE}"
        )
    return size


def _block_width(name: str, sides: Any) -> int | None:
    """The group size along the inputs, from a scale block's [height, width]."""
    height, width = sides if isinstance(sides, list) and len(sides) == 2 else (1, sides)
    _group_size(name, None if height == 1 else height)
    return _group_size(name, width)


_SCHEMES = {"awq": _awq, "compressed-tensors": _compressed_tensors, "fp8": _fp8, "gptq": _gptq}
