"""Gemma 4 as a text model.

Its full attention layers have wider heads than its sliding ones. By size, it also has layers that
share a KV cache, per-layer embeddings, or experts beside each MLP.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.causal_lm import output_head
from stepgraph.models.config import FULL, ModelConfig, window_of
from stepgraph.models.families.gemma4_config import attention_types, configs_by_type, kv_sources
from stepgraph.models.families.llama import GatedMLP, norm
from stepgraph.models.families.text_only import TextOnly
from stepgraph.models.layers.attention import Attention, SharedKVAttention, split_heads
from stepgraph.models.layers.basic import Embedding, activation, activation_name
from stepgraph.models.layers.linear import Linear, MergedLinear, meta_parameter
from stepgraph.models.layers.moe import Experts, Router
from stepgraph.models.layers.rotary import Rotary

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": None,
    "num_global_key_value_heads": None,
    "per_layer_config": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "layer_types": None,
    "attention_bias": False,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "final_logit_softcapping": None,
    "tie_word_embeddings": True,
}


class SelfAttention(nn.Module):
    """Queries, keys and values are all normalized, and scores are not scaled."""

    def __init__(self, config: ModelConfig, attention_type: str) -> None:
        super().__init__()
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads
        head_dim = config.head_dim
        bias = config.get("attention_bias", False)
        parts = {"q_proj": num_heads * head_dim, "k_proj": num_kv_heads * head_dim}
        if not (attention_type == FULL and config.get("attention_k_eq_v")):
            parts["v_proj"] = parts["k_proj"]
        self.qkv_proj = MergedLinear(config.hidden_size, parts, bias=bias)
        self.q_norm = norm(config, head_dim)
        self.k_norm = norm(config, head_dim)
        window = window_of(config, attention_type)
        self.attention = Attention(num_heads, num_kv_heads, head_dim, scale=1.0, window=window)
        self.o_proj = Linear(num_heads * head_dim, config.hidden_size, bias=bias)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        head_dim = self.attention.head_size
        heads = [split_heads(y, head_dim) for y in self.qkv_proj(x)]
        query = rotary(self.q_norm(heads[0]), batch.positions)
        key = rotary(self.k_norm(heads[1]), batch.positions)
        # Without a v_proj, the values are the keys before their norm and RoPE.
        value = F.rms_norm(heads[-1], (head_dim,), None, self.k_norm.eps)
        return self.o_proj(self.attention(query, key, value, batch))


class SharedKVSelfAttention(nn.Module):
    """It has only queries, and attends to the keys and values of `source`."""

    def __init__(self, config: ModelConfig, source: Attention) -> None:
        super().__init__()
        q_size = source.num_heads * source.head_size
        bias = config.get("attention_bias", False)
        self.q_proj = Linear(config.hidden_size, q_size, bias=bias)
        self.q_norm = norm(config, source.head_size)
        self.attention = SharedKVAttention(source)
        self.o_proj = Linear(q_size, config.hidden_size, bias=bias)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        query = self.q_norm(split_heads(self.q_proj(x), self.attention.head_size))
        return self.o_proj(self.attention(rotary(query, batch.positions), batch))


class ScaledRouter(nn.Module):
    """A router with a norm of its own, and a learned factor for each expert's routing weight."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size = config.hidden_size
        self.eps = config.rms_norm_eps
        self.scale = meta_parameter(self.size)
        self.proj = Router(self.size, config.num_experts)
        self.per_expert_scale = meta_parameter(config.num_experts)

    def forward(self, x: Tensor, experts: Experts, batch: Batch) -> tuple[Tensor, Tensor]:
        x = F.rms_norm(x, (self.size,), self.scale, self.eps) * self.size**-0.5
        topk_ids, topk_weights = experts.route(x, self.proj, batch)
        # Padding has -1, and start-up's dry run without kernels leaves the ids uninitialized.
        experts_in_range = topk_ids.clamp(0, len(self.per_expert_scale) - 1)
        return topk_ids, topk_weights * self.per_expert_scale[experts_in_range]


class DecoderLayer(nn.Module):
    index: Tensor
    layer_scalar: Tensor

    def __init__(
        self,
        config: ModelConfig,
        index: int,
        attention_type: str,
        self_attn: SelfAttention | SharedKVSelfAttention,
    ) -> None:
        super().__init__()
        size = config.hidden_size
        self.attention_type = attention_type
        self.self_attn = self_attn
        is_wide = config.get("use_double_wide_mlp") and isinstance(self_attn, SharedKVSelfAttention)
        self.mlp = GatedMLP(config, config.intermediate_size * (2 if is_wide else 1))
        self.input_layernorm = norm(config, size)
        self.post_attention_layernorm = norm(config, size)
        self.pre_feedforward_layernorm = norm(config, size)
        self.post_feedforward_layernorm = norm(config, size)
        # A buffer, as in transformers, so a trainer's parameters do not include it.
        self.register_buffer("layer_scalar", torch.ones(1, dtype=torch.float32, device="cpu"))

        self.has_experts = bool(config.get("enable_moe_block"))
        if self.has_experts:
            routing = Routing(config.top_k_experts)
            self.router = ScaledRouter(config)
            self.experts = Experts(
                config.num_experts, size, config.moe_intermediate_size, routing, config.hidden_act
            )
            self.post_feedforward_layernorm_1 = norm(config, size)
            self.pre_feedforward_layernorm_2 = norm(config, size)
            self.post_feedforward_layernorm_2 = norm(config, size)

        if per_layer_size := config.get("hidden_size_per_layer_input"):
            self.per_layer_input_gate = Linear(size, per_layer_size)
            self.activation = activation(config.hidden_act)
            self.per_layer_projection = Linear(per_layer_size, size)
            self.post_per_layer_input_norm = norm(config, size)
            # With a constant index, every layer would be compiled as a piece of its own.
            self.register_buffer("index", torch.tensor([index], device="cpu"), persistent=False)

    def forward(
        self, x: Tensor, per_layer_inputs: Tensor | None, rotary: Rotary, batch: Batch
    ) -> Tensor:
        y = self.self_attn(self.input_layernorm(x), rotary, batch)
        x = x + self.post_attention_layernorm(y)
        x = x + self.post_feedforward_layernorm(self._feed_forward(x, batch))
        if per_layer_inputs is not None:
            gate = self.activation(self.per_layer_input_gate(x))
            y = gate * torch.index_select(per_layer_inputs, 1, self.index)[:, 0]
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(y))
        return x * self.layer_scalar.to(x.dtype)

    def _feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        dense = self.mlp(self.pre_feedforward_layernorm(x), batch)
        if not self.has_experts:
            return dense
        topk_ids, topk_weights = self.router(x, self.experts, batch)
        normed = self.pre_feedforward_layernorm_2(x)
        routed = self.experts.compute(normed, topk_ids, topk_weights, batch)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


class PerLayerInputs(nn.Module):
    """Per-layer embeddings: a table's row for the token, and a projection of its embedding."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        num_rows = config.vocab_size_per_layer_input
        if num_rows < config.vocab_size:
            raise ValueError(f"vocab_size_per_layer_input is {num_rows}, and less than vocab_size")
        self.size = config.hidden_size_per_layer_input
        self.projection_scale = config.hidden_size**-0.5
        total_size = config.num_hidden_layers * self.size
        self.embed_tokens = Embedding(num_rows, total_size, embed_scale=self.size**0.5)
        self.projection = Linear(config.hidden_size, total_size)
        self.norm = norm(config, self.size)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[num_tokens, num_layers, size]"""
        projected = split_heads(self.projection(embedded) * self.projection_scale, self.size)
        looked_up = split_heads(self.embed_tokens(tokens), self.size)
        return (self.norm(projected) + looked_up) * 2**-0.5


class Gemma4(TextOnly):
    skipped_modules = (
        "vision_tower",
        "vision_embedder",
        "embed_vision",
        "audio_tower",
        "embed_audio",
    )
    renames: ClassVar = {
        "embed_tokens_per_layer.": "per_layer_inputs.embed_tokens.",
        "per_layer_model_projection.": "per_layer_inputs.projection.",
        "per_layer_projection_norm.": "per_layer_inputs.norm.",
    }
    defaults: ClassVar = _DEFAULTS | {
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": None,
    }
    # With "vision", only an image's tokens attend in both directions.
    supported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "is_causal": (True,),
        "use_bidirectional_attention": (False, "vision"),
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        configs = configs_by_type(config)
        self.kv_sources = kv_sources(config)
        self.embed_tokens = Embedding(config.vocab_size, size, embed_scale=size**0.5)
        self.embeds_in_every_stage = bool(config.get("hidden_size_per_layer_input"))
        self.per_layer_inputs = PerLayerInputs(config) if self.embeds_in_every_stage else None
        self.rotaries = nn.ModuleDict({name: Rotary(x, x.head_dim) for name, x in configs.items()})
        self.layers = nn.ModuleList()
        owners: list[SelfAttention] = []
        for index, attention_type in enumerate(attention_types(config)):
            self_attn: SelfAttention | SharedKVSelfAttention
            if index in self.kv_sources:
                self_attn = SharedKVSelfAttention(config, owners[self.kv_sources[index]].attention)
            else:
                self_attn = SelfAttention(configs[attention_type], attention_type)
                owners.append(self_attn)
            self.layers.append(DecoderLayer(config, index, attention_type, self_attn))
        self.norm = norm(config, size)
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", True))
        self.logit_softcap = config.get("final_logit_softcapping")

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(config)
        if config.get("rope_scaling"):
            raise ValueError("Gemma 4 has no rope_scaling; use full_attention in rope_parameters")
        hidden_act = activation_name(config.hidden_activation, "hidden_activation")
        return ModelConfig(config.fields | {"hidden_act": hidden_act})

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """Google's checkpoints have unused key and value weights in layers that share a cache."""
        name = super().map_weight_name(checkpoint_name)
        match (name or "").split("."):
            case ["layers", index, "self_attn", "k_proj" | "v_proj" | "k_norm", *_]:
                return None if index in map(str, self.kv_sources) else name
        return name

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens)
        inputs = None if self.per_layer_inputs is None else self.per_layer_inputs(tokens, x)
        for layer in self.layers:
            x = layer(x, inputs, self.rotaries[str(layer.attention_type)], batch)
        return self.norm(x)


class Gemma4Unified(Gemma4):
    """The 12B model's decoder, which has neither per-layer embeddings nor experts."""

    defaults: ClassVar = _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
    supported: ClassVar = {
        **Gemma4.supported,
        "hidden_size_per_layer_input": (0,),
        "enable_moe_block": (False,),
    }
