"""Qwen2-MoE, with a gated shared expert beside the routed ones, and Qwen3-MoE, without."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.config import SLIDING, ModelConfig, uniform_window
from stepgraph.models.families.llama import GatedMLP, Llama, SelfAttention
from stepgraph.models.families.mixtral import MoE
from stepgraph.models.families.qwen import QWEN_DEFAULTS, sliding_window
from stepgraph.models.layers.linear import Linear

_MOE_DEFAULTS = QWEN_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "norm_topk_prob": False,
}


class RoutedMoE(MoE):
    def __init__(self, config: ModelConfig) -> None:
        routing = Routing(config.num_experts_per_tok, normalize=config.get("norm_topk_prob", False))
        super().__init__(config, config.num_experts, config.moe_intermediate_size, routing)


class SharedExpertMoE(RoutedMoE):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.shared_expert = GatedMLP(config, config.shared_expert_intermediate_size)
        self.shared_expert_gate = Linear(config.hidden_size, 1, packable=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self.shared_expert_gate(x).sigmoid() * self.shared_expert(x, batch)
        return super().forward(x, batch) + shared


class Qwen2MoE(Llama):
    defaults: ClassVar = _MOE_DEFAULTS | {
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_window_layers": 28,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    }

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        is_sliding = layer % 2 == 0 and layer < config.get("max_window_layers", 28)
        window = sliding_window(config, layer, is_sliding)
        return SelfAttention(config, qkv_bias=config.get("qkv_bias", True), window=window)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return SharedExpertMoE(config) if is_moe_layer(config, layer) else GatedMLP(config)


class Qwen3MoE(Llama):
    defaults: ClassVar = _MOE_DEFAULTS | {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    aliases: ClassVar = {"num_local_experts": "num_experts"}

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        bias = config.get("attention_bias", False)
        is_sliding = config.get("use_sliding_window")
        window = uniform_window(config, layer, SLIDING) if is_sliding else None
        return SelfAttention(config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return RoutedMoE(config) if is_moe_layer(config, layer) else GatedMLP(config)


def is_moe_layer(config: ModelConfig, layer: int) -> bool:
    step = checks.integer("decoder_sparse_step", config.get("decoder_sparse_step", 1), 1)
    if (layer + 1) % step or layer in config.get("mlp_only_layers", ()):
        return False
    return config.num_experts > 0
