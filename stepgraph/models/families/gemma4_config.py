"""Gemma 4's config.json, whose sliding and full attention layers differ in their heads and RoPE."""

from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import DEFAULT_ROPE_THETA, FULL, SLIDING, ModelConfig, layer_type

_FULL_ATTENTION_PERIOD = 6
_HEAD_FIELDS = ("head_dim", "num_key_value_heads")


def attention_types(config: ModelConfig) -> list[str]:
    """For each layer. transformers makes the last one full, whatever `layer_types` says."""
    num_layers = checks.integer("num_hidden_layers", config.num_hidden_layers, 1)
    earlier = [
        layer_type(config, index, SLIDING if (index + 1) % _FULL_ATTENTION_PERIOD else FULL)
        for index in range(num_layers - 1)
    ]
    return [*earlier, FULL]


def kv_sources(config: ModelConfig) -> dict[int, int]:
    """For each layer that shares a KV cache, the earlier layer whose cache it reads."""
    types = attention_types(config)
    stated = config.get("num_kv_shared_layers", 0)
    first_shared = len(types) - checks.integer("num_kv_shared_layers", stated, 0, len(types))
    last_of_type = {name: index for index, name in enumerate(types[:first_shared])}
    if lacking := set(types) - last_of_type.keys():
        raise ValueError(f"num_kv_shared_layers={stated} leaves no {min(lacking)} layer to share")
    return {index: last_of_type[types[index]] for index in range(first_shared, len(types))}


def configs_by_type(config: ModelConfig) -> dict[str, ModelConfig]:
    """For each type of layer: the config with that type's heads and RoPE."""
    heads: dict[str, dict[str, Any]] = {}
    for name, own in zip(attention_types(config), _heads_by_layer(config), strict=True):
        if heads.setdefault(name, own) != own:
            raise ValueError(f"per_layer_config must give every {name} layer the same heads")
    configs = {}
    for name, own in heads.items():
        fields = config.fields | own | {"rope_parameters": _rope(config, name)}
        configs[name] = ModelConfig(fields, config.max_model_len)
    return configs


def _heads_by_layer(config: ModelConfig) -> list[dict[str, Any]]:
    """Google states the full layers' heads in two fields. transformers saves `per_layer_config`."""
    types = attention_types(config)
    usual = {name: getattr(config, name) for name in _HEAD_FIELDS}
    stated = {}
    if config.get("global_head_dim") is not None:
        stated["head_dim"] = config.global_head_dim
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
        stated["num_key_value_heads"] = config.num_global_key_value_heads
    if config.get("per_layer_config") is None:
        full = usual | {"head_dim": 512} | stated
        return [full if name == FULL else usual for name in types]

    heads = [usual] * len(types)
    for key, given in checks.mapping("per_layer_config", config.per_layer_config).items():
        own = checks.mapping("each entry of per_layer_config", given)
        if not str(key).isdecimal() or own.keys() - set(_HEAD_FIELDS):
            raise ValueError(
                f"per_layer_config must map layers' indices to {' and '.join(_HEAD_FIELDS)}, "
                f"not {key!r} to {own}"
            )
        if int(key) < len(types):  # hf_overrides may have cut the model short
            heads[int(key)] = usual | own
    if heads[-1] | stated != heads[-1]:
        raise ValueError(
            "global_head_dim or num_global_key_value_heads differs from per_layer_config, which "
            "transformers would follow"
        )
    return heads


def _rope(config: ModelConfig, attention_type: str) -> dict[str, Any]:
    if config.get("rope_parameters") is not None:
        stated = checks.mapping("rope_parameters", config.rope_parameters).get(attention_type)
        return checks.mapping(f"{attention_type} in rope_parameters", stated)
    if attention_type == SLIDING:
        return {"rope_theta": DEFAULT_ROPE_THETA}
    return {"rope_type": "proportional", "partial_rotary_factor": 0.25}
