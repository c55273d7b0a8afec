"""Gemma 2 and 3: norms before and after each block, and a mix of sliding and full attention."""

from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import (
    DEFAULT_ROPE_THETA,
    FULL,
    SLIDING,
    ModelConfig,
    layer_type,
    window_of,
)
from stepgraph.models.families.llama import GatedMLP, SelfAttention
from stepgraph.models.families.text_only import TextOnly
from stepgraph.models.layers.basic import Embedding, ZeroCenteredRMSNorm, activation_name
from stepgraph.models.layers.rotary import Rotary

_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "layer_types": None,
    "tie_word_embeddings": True,
}


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, self_attn: SelfAttention, attention_type: str) -> None:
        super().__init__()
        size = config.hidden_size
        eps = config.rms_norm_eps
        self.attention_type = attention_type
        self.self_attn = self_attn
        self.mlp = GatedMLP(config)
        self.input_layernorm = ZeroCenteredRMSNorm(size, eps)
        self.post_attention_layernorm = ZeroCenteredRMSNorm(size, eps)
        self.pre_feedforward_layernorm = ZeroCenteredRMSNorm(size, eps)
        self.post_feedforward_layernorm = ZeroCenteredRMSNorm(size, eps)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        y = self.self_attn(self.input_layernorm(x), rotary, batch)
        x = x + self.post_attention_layernorm(y)
        y = self.mlp(self.pre_feedforward_layernorm(x), batch)
        return x + self.post_feedforward_layernorm(y)


class Gemma2(CausalLM):
    overflows_float16 = True
    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "rope_theta": DEFAULT_ROPE_THETA,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    supported: ClassVar = {**PLAIN_DECODER, "use_bidirectional_attention": (False,)}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        period = self.full_attention_period(config)
        attention_types = [
            layer_type(config, index, SLIDING if (index + 1) % period else FULL)
            for index in range(config.num_hidden_layers)
        ]
        self.embed_tokens = Embedding(
            config.vocab_size, config.hidden_size, embed_scale=config.hidden_size**0.5
        )
        self.rotaries = nn.ModuleDict(self.rotaries_by_type(config))
        self.layers = nn.ModuleList(
            DecoderLayer(config, self.self_attention(config, attention_type), attention_type)
            for attention_type in attention_types
        )
        self.norm = ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", True))
        self.logit_softcap = config.get("final_logit_softcapping")

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(config)
        activation = config.get("hidden_activation", "gelu_pytorch_tanh")
        hidden_act = activation_name(activation, "hidden_activation")
        return ModelConfig(config.fields | {"hidden_act": hidden_act})

    def full_attention_period(self, config: ModelConfig) -> int:
        return 2

    def rotaries_by_type(self, config: ModelConfig) -> dict[str, Rotary]:
        return dict.fromkeys((SLIDING, FULL), Rotary(config, config.head_dim))

    def self_attention(self, config: ModelConfig, attention_type: str) -> SelfAttention:
        bias = config.get("attention_bias", False)
        return SelfAttention(
            config,
            qkv_bias=bias,
            output_bias=bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=window_of(config, attention_type),
            softcap=config.get("attn_logit_softcapping"),
        )

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, self.rotaries[str(layer.attention_type)], batch)
        return self.norm(x)


class Gemma3(TextOnly, Gemma2):
    skipped_modules = ("vision_tower", "multi_modal_projector")
    defaults: ClassVar = _DEFAULTS | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": DEFAULT_ROPE_THETA,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Convert RoPE's fields to transformers 5's layout: one set for each type of layer."""
        text = super().read_config(config)
        stated = checks.mapping("rope_parameters", text.get("rope_parameters", {}))
        untyped = {name: x for name, x in stated.items() if name not in (SLIDING, FULL)}
        scaling = checks.mapping("rope_scaling", text.get("rope_scaling", {}))
        if "type" in scaling and "rope_type" not in scaling:
            raise ValueError(
                "for Gemma 3, transformers ignores 'type' in rope_scaling; call it 'rope_type'"
            )
        full = (stated.get(FULL) or {}) | untyped | scaling
        ropes = {
            FULL: {"rope_theta": text.rope_theta} | full,
            SLIDING: {"rope_theta": text.rope_local_base_freq} | (stated.get(SLIDING) or {}),
        }
        if not all(rope.get("truncate", True) for rope in ropes.values()):
            raise ValueError("for Gemma 3, transformers ignores 'truncate' in rope_parameters")
        # transformers reads none of these three for Gemma 3.
        unread = ("rope_scaling", "attn_logit_softcapping", "original_max_position_embeddings")
        return ModelConfig(text.fields | {"rope_parameters": ropes} | dict.fromkeys(unread))

    @classmethod
    def head_fields(cls, outer: ModelConfig) -> dict[str, Any]:
        """The outer model does not cap its logits."""
        return super().head_fields(outer) | {"final_logit_softcapping": None}

    def full_attention_period(self, config: ModelConfig) -> int:
        return checks.integer("sliding_window_pattern", config.get("sliding_window_pattern", 6), 1)

    def rotaries_by_type(self, config: ModelConfig) -> dict[str, Rotary]:
        def rotary(attention_type: str) -> Rotary:
            fields = config.fields | {"rope_parameters": config.rope_parameters[attention_type]}
            return Rotary(ModelConfig(fields, config.max_model_len), config.head_dim)

        return {attention_type: rotary(attention_type) for attention_type in (SLIDING, FULL)}

    def self_attention(self, config: ModelConfig, attention_type: str) -> SelfAttention:
        block = super().self_attention(config, attention_type)
        block.q_norm = ZeroCenteredRMSNorm(config.head_dim, config.rms_norm_eps)
        block.k_norm = ZeroCenteredRMSNorm(config.head_dim, config.rms_norm_eps)
        return block
