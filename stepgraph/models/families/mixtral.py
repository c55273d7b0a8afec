"""Mixtral: Mistral with a mixture of experts for each MLP."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.config import SLIDING, ModelConfig, uniform_window
from stepgraph.models.families.llama import SelfAttention
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.layers.moe import Experts, Router


class SparseMLP(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        experts: int,
        inner: int,
        routing: Routing,
        corrected: bool = False,
        float32_logits: bool = False,
    ) -> None:
        super().__init__()
        size, activation = config.hidden_size, config.get("hidden_act", "silu")
        self.gate = Router(size, experts, corrected, float32_logits)
        self.experts = Experts(experts, size, inner, routing, activation)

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
        return SparseMLP(config, config.num_local_experts, config.intermediate_size, routing)
