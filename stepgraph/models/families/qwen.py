"""Qwen2 is Llama with biases on Q, K and V. Qwen3 normalizes each head's Q and K instead."""

from typing import ClassVar

from stepgraph.models.config import FULL, SLIDING, ModelConfig, layer_type, window_of
from stepgraph.models.families.llama import SHARED_DEFAULTS, Llama, SelfAttention

_MAX_WINDOW_LAYERS = 28
QWEN_DEFAULTS = SHARED_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}


class Qwen2(Llama):
    defaults: ClassVar = QWEN_DEFAULTS | {"max_window_layers": _MAX_WINDOW_LAYERS}

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        return SelfAttention(config, qkv_bias=True, window=_window(config, layer))


class Qwen3(Llama):
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128, "attention_bias": False}

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        bias = config.get("attention_bias", False)
        window = _window(config, layer)
        return SelfAttention(config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)


def sliding_window(config: ModelConfig, layer: int, is_sliding: bool) -> int | None:
    """The layer's window. `is_sliding` decides, unless the config has `layer_types`."""
    attention_type = layer_type(config, layer, SLIDING if is_sliding else FULL)
    return window_of(config, attention_type) if config.get("use_sliding_window") else None


def _window(config: ModelConfig, layer: int) -> int | None:
    return sliding_window(
        config, layer, layer >= config.get("max_window_layers", _MAX_WINDOW_LAYERS)
    )
