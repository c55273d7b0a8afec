"""DeepSeek-V4's config.json, which DeepSeek and transformers lay out differently."""

from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import SLIDING, ModelConfig
from stepgraph.models.layers.compressed_attention import CSA, HCA

HASH_MOE = "hash_moe"
_TYPE_OF_RATIO = {0: SLIDING, 4: CSA, 128: HCA}


def in_transformers_layout(config: ModelConfig) -> ModelConfig:
    """With both lists of layer types, `compress_rates` and `qk_rope_head_dim` filled in."""
    num_layers = config.num_hidden_layers
    num_hash_layers = config.get("num_hash_layers", 0)
    mlp_types = [HASH_MOE if index < num_hash_layers else "moe" for index in range(num_layers)]
    rates = dict(checks.mapping("compress_rates", config.compress_rates))
    for layer_type, name in ((CSA, "compress_rate_csa"), (HCA, "compress_rate_hca")):
        rate = config.get(name, rates.get(layer_type))
        rates[layer_type] = checks.integer(f"the compression rate of {layer_type}", rate, 1)
    rope_dim = config.get("qk_rope_head_dim", config.head_dim // 8)
    if fraction := config.get("partial_rotary_factor"):
        rope_dim = int(config.head_dim * fraction)
    if rope_dim % 2 or config.head_dim % 2 or not 0 < rope_dim <= config.head_dim:
        raise ValueError(f"RoPE cannot rotate {rope_dim} of a head's {config.head_dim} elements")
    resolved = {
        "layer_types": _per_layer(config, "layer_types", _layer_types(config), (SLIDING, CSA, HCA)),
        "mlp_layer_types": _per_layer(config, "mlp_layer_types", mlp_types, (HASH_MOE, "moe")),
        "compress_rates": rates,
        "qk_rope_head_dim": rope_dim,
    }
    return ModelConfig(config.fields | resolved)


def rope_config(config: ModelConfig, is_compressed: bool) -> ModelConfig:
    """Only layers with a compressor scale their RoPE, and they leave its magnitude at 1."""
    stated = config.rope
    rope: dict[str, Any]
    if "main" in stated and "compress" in stated:
        rope = dict(
            checks.mapping("rope_parameters", stated["compress" if is_compressed else "main"])
        )
    elif is_compressed:
        rope = {"attention_factor": 1.0} | stated | {"rope_theta": config.compress_rope_theta}
    else:
        rope = {"rope_theta": config.rope_theta}
    rope.pop("partial_rotary_factor", None)  # the table is built for qk_rope_head_dim
    fields = {"rope_parameters": rope, "max_position_embeddings": config.max_position_embeddings}
    return ModelConfig(fields, config.max_model_len)


def _layer_types(config: ModelConfig) -> list[Any]:
    if config.get("compress_ratios") is None:
        indices = range(config.num_hidden_layers)
        return [CSA if index > 1 and index % 2 else HCA for index in indices]
    ratios = checks.listed("compress_ratios", config.compress_ratios)
    if any(ratio not in list(_TYPE_OF_RATIO) for ratio in ratios):
        checks.refuse("compress_ratios", "a list of 0, 4 and 128", ratios)
    return [_TYPE_OF_RATIO[ratio] for ratio in ratios]


def _per_layer(
    config: ModelConfig, name: str, default: list[Any], known: tuple[str, ...]
) -> list[Any]:
    """A list may go on past the last layer, for the MTP layer."""
    num_layers = config.num_hidden_layers
    types = checks.listed(name, config.get(name, default))[:num_layers]
    if len(types) < num_layers or any(layer_type not in known for layer_type in types):
        raise ValueError(
            f"config.json must give each of its {num_layers} layers one of {', '.join(known)} "
            f"({name}, or compress_ratios and num_hash_layers)"
        )
    return types
