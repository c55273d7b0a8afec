"""Qwen3.5, dense and MoE: Qwen3-Next's layers, as the language model of a vision-language one.

It runs text only. For text, its M-RoPE is plain RoPE.
"""

from typing import ClassVar

from torch import nn

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig, outer_fields
from stepgraph.models.families.llama import GatedMLP
from stepgraph.models.families.qwen3_next import HYBRID_DEFAULTS, MOE_DEFAULTS, Qwen3Next
from stepgraph.models.families.qwen_moe import SharedExpertMoE
from stepgraph.models.layers.mixers import SeparateGatedDeltaNet
from stepgraph.models.quantization.schemes import quantization_fields


class Qwen35(Qwen3Next):
    checkpoint_prefixes = ("model.", "language_model.", "model.")
    defaults: ClassVar = HYBRID_DEFAULTS | {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        if config.get("text_config") is not None:
            text = checks.mapping("text_config", config.text_config)
            # In transformers the head belongs to the outer model, if that is the one loaded.
            is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
            config = ModelConfig(text | outer_fields(config) | {"tie_word_embeddings": is_tied})
        return super().read_config(config)

    def mixer(self, config: ModelConfig) -> nn.Module:
        mixer = SeparateGatedDeltaNet(config, as_one_gemm=not quantization_fields(config))
        if mixer.small_proj is not None:
            mixer.small_proj.packable = False  # as Qwen3-Next's in_proj_ba
        return mixer

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return GatedMLP(config)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        if checkpoint_name.removeprefix("model.").startswith("visual."):
            return None
        return super().map_weight_name(checkpoint_name)


class Qwen35MoE(Qwen35):
    defaults: ClassVar = (
        HYBRID_DEFAULTS
        | MOE_DEFAULTS
        | {"vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256}
        | {"num_experts_per_tok": 8}
    )

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        # transformers always normalizes the routing weights.
        return SharedExpertMoE(ModelConfig(config.fields | {"norm_topk_prob": True}))
