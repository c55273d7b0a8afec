"""Llama, and the blocks that its relatives reuse."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import FULL, USUAL_ROPE_THETA, ModelConfig, uniform_window
from stepgraph.models.layers.attention import Attention, split_heads
from stepgraph.models.layers.basic import Embedding, RMSNorm, activation
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.rotary import Rotary

SHARED_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": USUAL_ROPE_THETA,
    "layer_types": None,
    "tie_word_embeddings": False,
}
"""The fields that Llama and all its relatives read."""


def head_size_of(config: ModelConfig) -> int:
    return config.get("head_dim", config.hidden_size // config.num_attention_heads)


def norm(config: ModelConfig, size: int) -> RMSNorm:
    return RMSNorm(size, config.get("rms_norm_eps", 1e-6))


class SelfAttention(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        inputs: int | None = None,
    ) -> None:
        super().__init__()
        heads, size = config.num_attention_heads, head_size_of(config)
        kv_heads = config.get("num_key_value_heads", heads)
        parts = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        self.qkv_proj = MergedLinear(inputs or config.hidden_size, parts, qkv_bias)
        self.q_norm = norm(config, size) if qk_norm else nn.Identity()
        self.k_norm = norm(config, size) if qk_norm else nn.Identity()
        self.attention = Attention(heads, kv_heads, size, scale, window, softcap)
        self.o_proj = Linear(heads * size, config.hidden_size, output_bias)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        query = rotary(self.q_norm(query), batch.positions)
        key = rotary(self.k_norm(key), batch.positions)
        return self.o_proj(self.attention(query, key, value, batch))


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig, inner: int | None = None, bias: bool = False) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, inner or config.intermediate_size
        self.gate_up_proj = MergedLinear(hidden, {"gate_proj": inner, "up_proj": inner}, bias)
        self.activation = activation(config.get("hidden_act", "silu"))
        self.down_proj = Linear(inner, hidden, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gate, up = self.gate_up_proj(x)
        return self.down_proj(self.activation(gate) * up)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = norm(config, config.hidden_size)
        self.self_attn = self_attn
        self.post_attention_layernorm = norm(config, config.hidden_size)
        self.mlp = mlp

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotary, batch)
        return x + self.mlp(self.post_attention_layernorm(x), batch)


class Llama(CausalLM):
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer
    ignored_weights: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    defaults: ClassVar[dict[str, Any]] = SHARED_DEFAULTS | {
        "attention_bias": False,
        "mlp_bias": False,
    }
    supported = PLAIN_DECODER

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.rotary = Rotary(config, head_size_of(config))
        self.layers = nn.ModuleList(
            self.layer_class(config, self.self_attention(config, index), self.mlp(config, index))
            for index in range(config.num_hidden_layers)
        )
        self.norm = norm(config, config.hidden_size)
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", False))

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        bias = config.get("attention_bias", False)
        window = uniform_window(config, layer, FULL)
        return SelfAttention(config, qkv_bias=bias, output_bias=bias, window=window)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return GatedMLP(config, bias=self.has_mlp_bias(config))

    def has_mlp_bias(self, config: ModelConfig) -> bool:
        """A config converted from Llama's may have the field, though its family has none."""
        return "mlp_bias" in self.defaults and config.get("mlp_bias", False)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x, tapped = self.embed_tokens(tokens), {}
        for index, layer in enumerate(self.layers):
            if index in self.taps:
                tapped[index] = x
            x = layer(x, self.rotary, batch)
        if not self.taps:
            return self.norm(x)
        return torch.cat([self.norm(x), *(tapped.get(index, x) for index in self.taps)], -1)
