"""Mistral: Llama with a sliding window."""

from stepgraph.models.config import ModelConfig
from stepgraph.models.llama import Llama, SelfAttention


class Mistral(Llama):
    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        # A null window means none; only an absent one means the family's default.
        return SelfAttention(config, window=config.fields.get("sliding_window", 4096))
