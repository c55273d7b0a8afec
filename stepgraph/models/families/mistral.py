"""Mistral: Llama with a sliding window. Ministral has it in the layers that `layer_types` names."""

from typing import ClassVar

from stepgraph.models.config import SLIDING, ModelConfig, layer_type, window_of
from stepgraph.models.families.llama import SHARED_DEFAULTS, Llama, SelfAttention


class Mistral(Llama):
    defaults: ClassVar = SHARED_DEFAULTS | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        return SelfAttention(config, window=window_of(config, layer_type(config, layer, SLIDING)))
