"""A checkpoint's config.json.

It is read here rather than by transformers, whose import would add seconds to every start.
"""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

from stepgraph.config import checks

FULL = "full_attention"
SLIDING = "sliding_attention"
DEFAULT_ROPE_THETA = 10000.0
OUTER_FIELDS = (
    "architectures",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "compression_config",
    "eos_token_id",
)
"""Top-level fields of a vision-language model's config, which override its text_config's."""


class ModelConfig:
    """The fields of config.json, as attributes, and the context length the engine will use."""

    def __init__(self, fields: Mapping[str, Any], max_model_len: int = 0) -> None:
        self.fields = dict(fields)
        self.max_model_len = max_model_len

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__.get("fields", {}).get(name)
        if value is None:
            raise MissingField(f"config.json has no {name!r}; add it there or in hf_overrides")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """A field, or `default` if it is absent or null."""
        value = self.fields.get(name)
        return default if value is None else value

    @property
    def rope(self) -> dict[str, Any]:
        """RoPE's parameters, from the layout of either transformers 4 or 5."""
        parameters = checks.mapping("rope_parameters", self.get("rope_parameters", {}))
        scaling = checks.mapping("rope_scaling", self.get("rope_scaling", {}))
        given = scaling or parameters
        stated = {name: value for name, value in given.items() if value is not None}
        rope = {
            "rope_type": stated.get("type", "default"),
            "rope_theta": self.get("rope_theta", DEFAULT_ROPE_THETA),
        } | stated
        if parameters.get("rope_theta") and parameters["rope_theta"] != rope["rope_theta"]:
            raise ValueError(
                "config.json has both rope_scaling and rope_parameters, and transformers would "
                f"drop the latter's rope_theta of {parameters['rope_theta']}; move the fields of "
                "rope_scaling into rope_parameters"
            )
        if rope["rope_type"] in ("llama3", "yarn", "longrope"):
            name = "original_max_position_embeddings"
            rope[name] = self.get(name) or rope.get(name) or self.get("max_position_embeddings")
            if rope["rope_type"] == "yarn" and "factor" not in rope:
                rope["factor"] = self.max_position_embeddings / rope[name]
        return rope

    @property
    def context_limit(self) -> int:
        """The longest sequence that the model has positions for."""
        limit = self.get("max_position_embeddings") or self.get("n_positions")
        limit = limit or self.max_position_embeddings
        rope = self.rope
        if rope["rope_type"] in ("linear", "yarn"):
            original_length = rope.get("original_max_position_embeddings") or limit
            factor = checks.number("RoPE's factor", rope.get("factor", 1), 0, above=True)
            limit = max(limit, int(original_length * factor))
        return int(limit)


def outer_fields(config: ModelConfig) -> dict[str, Any]:
    """Those of `OUTER_FIELDS` that the config sets."""
    return {name: config.get(name) for name in OUTER_FIELDS if config.get(name) is not None}


def resolve_fields(
    stated: Mapping[str, Any],
    defaults: Mapping[str, Any],
    aliases: Mapping[str, str],
    supported: Mapping[str, tuple[Any, ...]],
) -> dict[str, Any]:
    """Apply a family's three tables, which `Backbone` describes, to config.json's fields."""
    fields = {**defaults, **stated}
    for alias, name in aliases.items():
        value = fields.pop(alias, None)
        if value is not None:
            fields[name] = value
    for name, values in supported.items():
        value = fields.get(name)
        if value is not None and value not in values:
            raise ValueError(
                f"{name}={reprlib.repr(value)} in config.json is not supported for this "
                f"architecture; known: {', '.join(map(repr, values))}"
            )
    return fields


def check_types(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Check that flags are booleans and numbers are numbers: the string "false" would be true."""
    for name, default in defaults.items():
        value = fields[name]
        if value is None:
            continue
        if isinstance(default, bool):
            if value not in (True, False):
                checks.refuse(f"{name} in config.json", "true or false", value)
        elif isinstance(default, numbers.Real) and not isinstance(value, numbers.Real):
            checks.refuse(f"{name} in config.json", "a number", value)


def layer_type(config: ModelConfig, layer: int, default: str) -> str:
    """The layer's entry in `layer_types`, or `default` if the config has no such list."""
    if config.get("layer_types") is None:
        return default
    types = checks.listed("layer_types", config.layer_types)
    if len(types) <= layer or types[layer] not in (FULL, SLIDING):
        raise ValueError(f"layer_types must have {SLIDING!r} or {FULL!r} for each layer")
    return types[layer]


def window_of(config: ModelConfig, attention_type: str) -> int | None:
    """The sliding window of a layer of this type, if it has one."""
    if attention_type == FULL or config.get("sliding_window") is None:
        return None
    return checks.integer("sliding_window", config.sliding_window, 1)


def uniform_window(config: ModelConfig, layer: int, attention_type: str) -> int | None:
    """The window in a family whose layers all have one type. `layer_types` must agree."""
    window = window_of(config, attention_type)
    if window_of(config, layer_type(config, layer, attention_type)) != window:
        raise ValueError(
            "layer_types is not supported for this architecture, whose layers all have "
            f"{attention_type}"
        )
    return window


class MissingField(AttributeError, ValueError):
    """A ValueError for the user, and an AttributeError so that `getattr` and `copy` work."""
