"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's MoE, with grouped-query attention and partial RoPE."""

from typing import ClassVar

from torch import nn

from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import FULL, ModelConfig, uniform_window
from stepgraph.models.families.deepseek import DeepSeekMoE, WithTrailingMTP
from stepgraph.models.families.llama import SHARED_DEFAULTS, GatedMLP, SelfAttention, head_dim_of
from stepgraph.models.layers.rotary import Rotary, partial_rotary


class Glm4MoE(WithTrailingMTP):
    defaults: ClassVar = SHARED_DEFAULTS | {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_mtp_layers": 1,
    }
    aliases: ClassVar = {
        "num_local_experts": "n_routed_experts",
        "num_nextn_predict_layers": "num_mtp_layers",
    }
    supported: ClassVar = {
        **PLAIN_DECODER,
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }

    def make_rotary(self, config: ModelConfig) -> Rotary:
        return partial_rotary(config, head_dim_of(config))

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        return SelfAttention(
            config,
            qkv_bias=config.get("attention_bias", False),
            qk_norm=config.get("use_qk_norm", False),
            window=uniform_window(config, layer, FULL),
        )

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        if layer < config.get("first_k_dense_replace", 0):
            return GatedMLP(config)
        return DeepSeekMoE(config, bias=False)
