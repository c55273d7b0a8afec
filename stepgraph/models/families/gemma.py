"""Gemma 2 and 3: norms on both sides of each block, and layers that see only a window."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import (
    FULL,
    OUTER_FIELDS,
    SLIDING,
    USUAL_ROPE_THETA,
    ModelConfig,
    layer_type,
    window_of,
)
from stepgraph.models.families.llama import GatedMLP, SelfAttention
from stepgraph.models.layers.basic import Embedding, RMSNorm, activation_name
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


class OffsetNorm(RMSNorm):
    """Its weight is the gain less one."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), (self.size,), 1 + self.weight.float(), self.eps).to(x.dtype)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, self_attn: SelfAttention, kind: str) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.kind, self.self_attn, self.mlp = kind, self_attn, GatedMLP(config)
        self.input_layernorm = OffsetNorm(size, eps)
        self.post_attention_layernorm = OffsetNorm(size, eps)
        self.pre_feedforward_layernorm = OffsetNorm(size, eps)
        self.post_feedforward_layernorm = OffsetNorm(size, eps)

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
        "rope_theta": USUAL_ROPE_THETA,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    supported: ClassVar = {**PLAIN_DECODER, "use_bidirectional_attention": (False,)}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        period = self.full_attention_period(config)
        kinds = [
            layer_type(config, index, SLIDING if (index + 1) % period else FULL)
            for index in range(config.num_hidden_layers)
        ]
        self.embed_tokens = Embedding(
            config.vocab_size, config.hidden_size, config.hidden_size**0.5
        )
        self.rotaries = nn.ModuleDict(self.rotaries_by_kind(config))
        self.layers = nn.ModuleList(
            DecoderLayer(config, self.self_attention(config, kinds[index]), kinds[index])
            for index in range(config.num_hidden_layers)
        )
        self.norm = OffsetNorm(config.hidden_size, config.rms_norm_eps)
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

    def rotaries_by_kind(self, config: ModelConfig) -> dict[str, Rotary]:
        return dict.fromkeys((SLIDING, FULL), Rotary(config, config.head_dim))

    def self_attention(self, config: ModelConfig, kind: str) -> SelfAttention:
        bias = config.get("attention_bias", False)
        return SelfAttention(
            config,
            qkv_bias=bias,
            output_bias=bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=window_of(config, kind),
            softcap=config.get("attn_logit_softcapping"),
        )

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, self.rotaries[str(layer.kind)], batch)
        return self.norm(x)


class Gemma3(Gemma2):
    """Of a checkpoint that also sees images, it runs the language model."""

    checkpoint_prefixes = ("model.", "language_model.", "model.")
    defaults: ClassVar = _DEFAULTS | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": USUAL_ROPE_THETA,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Moves RoPE's fields to where transformers 5 has them: one set for each kind of layer."""
        text = super().read_config(_text_config(config))
        stated = checks.mapping("rope_parameters", text.get("rope_parameters", {}))
        loose = {name: x for name, x in stated.items() if name not in (SLIDING, FULL)}
        scaling = checks.mapping("rope_scaling", text.get("rope_scaling", {}))
        if "type" in scaling and "rope_type" not in scaling:
            raise ValueError(
                "for Gemma 3, transformers ignores 'type' in rope_scaling; call it 'rope_type'"
            )
        full = (stated.get(FULL) or {}) | loose | scaling
        ropes = {
            FULL: {"rope_theta": text.rope_theta} | full,
            SLIDING: {"rope_theta": text.rope_local_base_freq} | (stated.get(SLIDING) or {}),
        }
        if not all(rope.get("truncate", True) for rope in ropes.values()):
            raise ValueError("for Gemma 3, transformers ignores 'truncate' in rope_parameters")
        # transformers reads none of these three for Gemma 3.
        unread = ("rope_scaling", "attn_logit_softcapping", "original_max_position_embeddings")
        return ModelConfig(text.fields | {"rope_parameters": ropes} | dict.fromkeys(unread))

    def full_attention_period(self, config: ModelConfig) -> int:
        return checks.integer("sliding_window_pattern", config.get("sliding_window_pattern", 6), 1)

    def rotaries_by_kind(self, config: ModelConfig) -> dict[str, Rotary]:
        def rotary(kind: str) -> Rotary:
            fields = config.fields | {"rope_parameters": config.rope_parameters[kind]}
            return Rotary(ModelConfig(fields, config.max_model_len), config.head_dim)

        return {kind: rotary(kind) for kind in (SLIDING, FULL)}

    def self_attention(self, config: ModelConfig, kind: str) -> SelfAttention:
        block = super().self_attention(config, kind)
        block.q_norm = OffsetNorm(config.head_dim, config.rms_norm_eps)
        block.k_norm = OffsetNorm(config.head_dim, config.rms_norm_eps)
        return block

    def own_name(self, stored: str) -> str | None:
        sees = "vision_tower." in stored or "multi_modal_projector." in stored
        return None if sees else super().own_name(stored)


def _text_config(config: ModelConfig) -> ModelConfig:
    if config.get("text_config") is None:
        return config
    text = checks.mapping("text_config", config.text_config)
    outer = {name: x for name in OUTER_FIELDS if (x := config.get(name)) is not None}
    # In transformers the head belongs to the outer model, which does not cap its logits.
    head = {
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
        "final_logit_softcapping": None,
    }
    return ModelConfig(text | outer | head)
