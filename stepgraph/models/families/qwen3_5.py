"""Qwen3.5, dense and MoE: Qwen3-Next's layers, as the language model of a vision-language one.

These classes run text, for which its M-RoPE is plain RoPE. `qwen_vl.py` adds the vision tower.
"""

from typing import Any, ClassVar

from torch import nn

from stepgraph.models.config import ModelConfig
from stepgraph.models.families.llama import GatedMLP
from stepgraph.models.families.qwen3_next import HYBRID_DEFAULTS, MOE_DEFAULTS, Qwen3Next
from stepgraph.models.families.qwen_moe import SharedExpertMoE
from stepgraph.models.families.text_only import TextOnly
from stepgraph.models.layers.mixers import SeparateGatedDeltaNet
from stepgraph.models.quantization.schemes import quantization_fields


class Qwen35(TextOnly, Qwen3Next):
    skipped_modules = ("visual",)
    defaults: ClassVar = HYBRID_DEFAULTS | {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    }

    @classmethod
    def head_fields(cls, outer: ModelConfig) -> dict[str, Any]:
        """transformers may load either the outer model or the decoder alone."""
        is_tied = outer.text_config.get("tie_word_embeddings", False)
        return {"tie_word_embeddings": outer.get("tie_word_embeddings", is_tied)}

    def mixer(self, config: ModelConfig) -> nn.Module:
        mixer = SeparateGatedDeltaNet(config, as_one_gemm=not quantization_fields(config))
        if mixer.small_proj is not None:
            mixer.small_proj.packable = False  # as Qwen3-Next's in_proj_ba
        return mixer

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return GatedMLP(config)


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
