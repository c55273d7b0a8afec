"""Gemma 2 and 3: norms on both sides of each block, and layers that see only a window."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers import Embedding, RMSNorm
from stepgraph.models.llama import GatedMLP, SelfAttention
from stepgraph.models.rotary import Rotary

_SLIDING, _FULL = "sliding_attention", "full_attention"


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
    defaults: ClassVar[dict[str, Any]] = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.get("use_bidirectional_attention"):
            raise ValueError("use_bidirectional_attention is not supported: attention is causal")
        kinds = config.get("layer_types") or [
            _SLIDING if (index + 1) % config.sliding_window_pattern else _FULL
            for index in range(config.num_hidden_layers)
        ]
        if len(kinds) < config.num_hidden_layers or not {*kinds} <= {_SLIDING, _FULL}:
            raise ValueError(f"layer_types must have {_SLIDING!r} or {_FULL!r} for each layer")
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
        activation = config.get("hidden_activation", "gelu_pytorch_tanh")
        return super().read_config(ModelConfig(config.fields | {"hidden_act": activation}))

    def rotaries_by_kind(self, config: ModelConfig) -> dict[str, Rotary]:
        return dict.fromkeys((_SLIDING, _FULL), Rotary(config, config.head_dim))

    def self_attention(self, config: ModelConfig, kind: str) -> SelfAttention:
        bias = config.get("attention_bias", False)
        return SelfAttention(
            config,
            qkv_bias=bias,
            output_bias=bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.sliding_window if kind == _SLIDING else None,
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
    defaults: ClassVar = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Moves RoPE's fields to where transformers 5 has them: one set for each kind of layer."""
        text = ModelConfig(config.get("text_config", {}) | config.fields)
        stated = text.get("rope_parameters", {})
        loose = {name: x for name, x in stated.items() if name not in (_SLIDING, _FULL)}
        full = {"rope_theta": 1e6} | stated.get(_FULL, {}) | loose | text.get("rope_scaling", {})
        ropes = {_FULL: full, _SLIDING: {"rope_theta": 1e4} | stated.get(_SLIDING, {})}
        for kind, name in ((_FULL, "rope_theta"), (_SLIDING, "rope_local_base_freq")):
            ropes[kind]["rope_theta"] = text.get(name, ropes[kind]["rope_theta"])
        settled = {"rope_parameters": ropes, "rope_scaling": None, "attn_logit_softcapping": None}
        return super().read_config(ModelConfig(text.fields | settled))

    def rotaries_by_kind(self, config: ModelConfig) -> dict[str, Rotary]:
        def rotary(kind: str) -> Rotary:
            fields = config.fields | {"rope_parameters": config.rope_parameters[kind]}
            return Rotary(ModelConfig(fields, config.max_model_len), config.head_dim)

        return {kind: rotary(kind) for kind in (_SLIDING, _FULL)}

    def self_attention(self, config: ModelConfig, kind: str) -> SelfAttention:
        block = super().self_attention(config, kind)
        block.q_norm = OffsetNorm(config.head_dim, config.rms_norm_eps)
        block.k_norm = OffsetNorm(config.head_dim, config.rms_norm_eps)
        return block

    def own_name(self, stored: str) -> str | None:
        sees = "vision_tower." in stored or "multi_modal_projector." in stored
        return None if sees else super().own_name(stored)
