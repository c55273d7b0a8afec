"""Llama, and the blocks that its relatives reuse."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import DEFAULT_ROPE_THETA, FULL, ModelConfig, uniform_window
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
    "rope_theta": DEFAULT_ROPE_THETA,
    "layer_types": None,
    "tie_word_embeddings": False,
}
"""The fields that Llama and all its relatives read."""


def head_dim_of(config: ModelConfig) -> int:
    return config.get("head_dim", config.hidden_size // config.num_attention_heads)


def norm(config: ModelConfig, size: int) -> RMSNorm:
    return RMSNorm(size, config.get("rms_norm_eps", 1e-6))


class SelfAttention(nn.Module):
    """Grouped-query attention with RoPE, and its projections."""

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
        input_size: int | None = None,
    ) -> None:
        super().__init__()
        num_heads = config.num_attention_heads
        num_kv_heads = config.get("num_key_value_heads", num_heads)
        head_dim = head_dim_of(config)
        q_size = num_heads * head_dim
        kv_size = num_kv_heads * head_dim
        parts = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = MergedLinear(input_size or config.hidden_size, parts, bias=qkv_bias)
        self.q_norm = norm(config, head_dim) if qk_norm else nn.Identity()
        self.k_norm = norm(config, head_dim) if qk_norm else nn.Identity()
        self.attention = Attention(
            num_heads, num_kv_heads, head_dim, scale=scale, window=window, softcap=softcap
        )
        self.o_proj = Linear(q_size, config.hidden_size, bias=output_bias)

    def forward(self, x: Tensor, rotary: Rotary | None, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        query = self.q_norm(query)
        key = self.k_norm(key)
        if rotary is not None:
            query = rotary(query, batch.positions)
            key = rotary(key, batch.positions)
        return self.o_proj(self.attention(query, key, value, batch))


class GatedMLP(nn.Module):
    """SwiGLU, or its like with the config's activation."""

    def __init__(
        self, config: ModelConfig, intermediate_size: int | None = None, bias: bool = False
    ) -> None:
        super().__init__()
        intermediate_size = intermediate_size or config.intermediate_size
        parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        self.gate_up_proj = MergedLinear(config.hidden_size, parts, bias=bias)
        self.activation = activation(config.get("hidden_act", "silu"))
        self.down_proj = Linear(intermediate_size, config.hidden_size, bias=bias)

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
    """A relative overrides `self_attention`, `mlp` or their like to change its layers."""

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
        self.rotary = self.make_rotary(config)
        self.layers = nn.ModuleList(
            self.decoder_layer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = self.make_norm(config)
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", False))

    def make_rotary(self, config: ModelConfig) -> Rotary | None:
        return Rotary(config, head_dim_of(config))

    def make_norm(self, config: ModelConfig) -> RMSNorm:
        return norm(config, config.hidden_size)

    def decoder_layer(self, config: ModelConfig, layer: int) -> nn.Module:
        return self.layer_class(config, self.self_attention(config, layer), self.mlp(config, layer))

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
        x = self.embed_tokens(tokens)
        layer_inputs = {}
        for index, layer in enumerate(self.layers):
            if index in self.aux_layers:
                layer_inputs[index] = x
            x = layer(x, self.rotary, batch)
        if not self.aux_layers:
            return self.norm(x)
        # An index past the last layer means that layer's output.
        aux_hidden_states = [layer_inputs.get(index, x) for index in self.aux_layers]
        return torch.cat([self.norm(x), *aux_hidden_states], -1)
