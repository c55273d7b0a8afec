"""GraniteMoE: Mixtral with multipliers on embeddings, attention scores, blocks and logits."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.config import FULL, ModelConfig, uniform_window
from stepgraph.models.families.llama import SHARED_DEFAULTS, DecoderLayer, SelfAttention
from stepgraph.models.families.mixtral import Mixtral
from stepgraph.models.layers.rotary import Rotary


class GraniteDecoderLayer(DecoderLayer):
    def __init__(self, config: ModelConfig, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(config, self_attn, mlp)
        self.multiplier = config.get("residual_multiplier", 1.0)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotary, batch) * self.multiplier
        return x + self.mlp(self.post_attention_layernorm(x), batch) * self.multiplier


class GraniteMoE(Mixtral):
    layer_class = GraniteDecoderLayer
    defaults: ClassVar = SHARED_DEFAULTS | {
        "attention_bias": False,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
    aliases: ClassVar = {}
    renames: ClassVar = {
        ".block_sparse_moe.": ".mlp.",
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.embedding_multiplier = config.get("embedding_multiplier", 1.0)
        self.logits_scaling = config.get("logits_scaling", 1.0)

    def skip_lm_head(self) -> None:
        super().skip_lm_head()
        self.logits_scaling = 1.0

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        bias = config.get("attention_bias", False)
        scale = config.get("attention_multiplier", 1.0)
        window = uniform_window(config, layer, FULL)
        return SelfAttention(config, qkv_bias=bias, output_bias=bias, scale=scale, window=window)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens) * self.embedding_multiplier
        for layer in self.layers:
            x = layer(x, self.rotary, batch)
        return self.norm(x) / self.logits_scaling
