"""DeepSeek-V4: compressed attention and experts, joined by hyper-connections."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.linear.projection_reference import apply_gate
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import SLIDING, ModelConfig
from stepgraph.models.families.deepseek_v4.config import (
    HASH_MOE,
    in_transformers_layout,
    rope_config,
)
from stepgraph.models.families.llama import GatedMLP, Llama, norm
from stepgraph.models.layers.compressed_attention import CSA, HCA, CompressedSelfAttention
from stepgraph.models.layers.hyper_connections import HyperConnection, HyperHead
from stepgraph.models.layers.moe import Experts, HashRouter, Router, checked_limit
from stepgraph.models.layers.rotary import Rotary


class ClampedMLP(GatedMLP):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.moe_intermediate_size)
        self.limit = checked_limit(config.swiglu_limit)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gate, up = self.gate_up_proj(x)
        return self.down_proj(apply_gate(gate, up, "silu", self.limit))


class MoE(nn.Module):
    def __init__(self, config: ModelConfig, is_hashed: bool) -> None:
        super().__init__()
        size = config.hidden_size
        num_experts = config.n_routed_experts
        top_k = config.num_experts_per_tok
        self.gate: Router
        if is_hashed:
            self.gate = HashRouter(size, num_experts, config.vocab_size, top_k, float32=True)
        else:
            self.gate = Router(size, num_experts, corrected=True, float32=True)
        routing = Routing(top_k, config.scoring_func, scale=float(config.routed_scaling_factor))
        inner = config.moe_intermediate_size
        self.experts = Experts(num_experts, size, inner, routing, limit=config.swiglu_limit)
        self.shared_experts = ClampedMLP(config)

    def forward(self, x: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.gate, batch, tokens) + self.shared_experts(x, batch)


def _hyper_connection(config: ModelConfig) -> HyperConnection:
    sizes = config.hidden_size, config.hc_mult, config.hc_sinkhorn_iters
    return HyperConnection(*sizes, config.hc_eps, config.rms_norm_eps)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, paged_window: bool) -> None:
        super().__init__()
        self.is_compressed = config.layer_types[layer] != SLIDING
        self.attn_hc = _hyper_connection(config)
        self.input_layernorm = norm(config, config.hidden_size)
        self.self_attn = CompressedSelfAttention(config, config.layer_types[layer], paged_window)
        self.ffn_hc = _hyper_connection(config)
        self.post_attention_layernorm = norm(config, config.hidden_size)
        self.mlp = MoE(config, config.mlp_layer_types[layer] == HASH_MOE)

    def forward(self, streams: Tensor, tokens: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        x, mix = self.attn_hc.read(streams, self.input_layernorm, batch)
        streams = self.attn_hc.write(streams, self.self_attn(x, rotary, batch), mix, batch)
        x, mix = self.ffn_hc.read(streams, self.post_attention_layernorm, batch)
        return self.ffn_hc.write(streams, self.mlp(x, tokens, batch), mix, batch)


class DeepSeekV4(Llama):
    """With `aux_layers`, which only its MTP head sets, `forward` appends the last streams."""

    has_sparse_attention = True
    has_recurrent_windows = True
    unsupported_arguments = ("enable_prompt_embeds",)  # hash routing needs token ids
    defaults: ClassVar = {
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "num_nextn_predict_layers": 1,
        # Attention.
        "num_attention_heads": 64,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "layer_types": None,
        "compress_ratios": None,
        "compress_rates": {CSA: 4, HCA: 128},
        "compress_rate_csa": None,
        "compress_rate_hca": None,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "qk_rope_head_dim": None,
        "rope_theta": 10000.0,
        "compress_rope_theta": 160000.0,
        # Experts.
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "mlp_layer_types": None,
        "num_hash_layers": 3,
        "expert_dtype": "fp4",
        # Hyper-connections.
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
    }
    aliases: ClassVar = {
        "num_local_experts": "n_routed_experts",
        "intermediate_size": "moe_intermediate_size",
    }
    supported: ClassVar = {
        **PLAIN_DECODER,
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "hidden_act": ("silu",),
        "num_key_value_heads": (1,),
        "n_shared_experts": (1,),
        "norm_topk_prob": (True,),
        "scoring_func": ("sqrtsoftplus", "sigmoid"),
        "topk_method": ("noaux_tc",),
    }
    # From DeepSeek's names to transformers'. A checkpoint may have either, or some of each.
    renames: ClassVar = {
        "hc_head_": "hc_head.hc_",
        ".hc_attn_": ".attn_hc.",
        ".hc_ffn_": ".ffn_hc.",
        ".attn_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".attn.": ".self_attn.",
        ".ffn.": ".mlp.",
        "attn.indexer.compressor.": "attn.compressor.indexer.",
        "attn.indexer.weights_proj.": "attn.compressor.indexer.scorer.weights_proj.",
        "attn.indexer.wq_b.": "attn.compressor.indexer.q_b_proj.",
        ".attn_sink": ".sinks",
        ".ape": ".position_bias",
        ".norm.": ".kv_norm.",
        ".q_norm.": ".q_a_norm.",
        ".wq_a.": ".q_a_proj.",
        ".wq_b.": ".q_b_proj.",
        ".wkv.": ".kv_proj.",
        ".wgate.": ".gate_proj.",
        ".wo_a.": ".o_a_proj.",
        ".wo_b.": ".o_b_proj.",
        ".gate.bias": ".gate.e_score_correction_bias",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    }

    @classmethod
    def residual_size(cls, config: ModelConfig) -> int:
        return config.hc_mult * config.hidden_size

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.num_streams = config.hc_mult
        self.has_mtp_layer = config.get("num_nextn_predict_layers", 0) > 0
        self.hc_head = HyperHead(
            config.hidden_size, config.hc_mult, config.hc_eps, config.rms_norm_eps
        )
        self.compress_rotary = None
        if set(config.layer_types) != {SLIDING}:
            rope = rope_config(config, is_compressed=True)
            self.compress_rotary = Rotary(rope, config.qk_rope_head_dim)

    def make_rotary(self, config: ModelConfig) -> Rotary:
        return Rotary(rope_config(config, is_compressed=False), config.qk_rope_head_dim)

    def decoder_layer(self, config: ModelConfig, layer: int) -> nn.Module:
        return DecoderLayer(config, layer, paged_window=not self.has_recurrent_windows)

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        return in_transformers_layout(super().read_config(config))

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """Skip the MTP layers. Only drafting uses them."""
        name = super().map_weight_name(checkpoint_name)
        if name is None or name.startswith("mtp."):
            return None
        module, dot, rest = name.partition(".")
        return {"embed": "embed_tokens", "head": "lm_head"}.get(module, module) + dot + rest

    def example_hidden_state(self) -> Tensor:
        return self.norm.weight.repeat(1 + self.num_streams * len(self.aux_layers))

    def first_streams(self, tokens: Tensor, batch: Batch) -> Tensor:
        """[num_tokens, num_streams * hidden_size]."""
        return self.embed_tokens(tokens).repeat(1, self.num_streams)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        streams = self.first_streams(tokens, batch)
        for layer in self.layers:
            rotary = self.compress_rotary if layer.is_compressed else self.rotary
            streams = layer(streams, tokens, rotary, batch)
        hidden = self.hc_head(streams, self.norm, batch)
        return torch.cat([hidden, streams], -1) if self.aux_layers else hidden
