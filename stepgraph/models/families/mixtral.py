"""Mixtral: Mistral with an MoE layer in place of each MLP."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.config import SLIDING, ModelConfig, uniform_window
from stepgraph.models.families.llama import SelfAttention
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.layers.moe import Experts, Router


class MoE(nn.Module):
    """A router and its experts."""

    def __init__(
        self,
        config: ModelConfig,
        num_experts: int,
        intermediate_size: int,
        routing: Routing,
        correction_bias: bool = False,
        float32_logits: bool = False,
    ) -> None:
        super().__init__()
        size = config.hidden_size
        activation = config.get("hidden_act", "silu")
        self.gate = Router(size, num_experts, corrected=correction_bias, float32=float32_logits)
        self.experts = Experts(num_experts, size, intermediate_size, routing, activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.gate, batch)


class Mixtral(Mistral):
    defaults: ClassVar = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    renames: ClassVar = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        return SelfAttention(config, window=uniform_window(config, layer, SLIDING))

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        routing = Routing(config.num_experts_per_tok)
        return MoE(config, config.num_local_experts, config.intermediate_size, routing)
