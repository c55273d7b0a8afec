"""Qwen3-Next: gated delta net in three layers of four, gated attention, and zero-centered norms."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import DEFAULT_ROPE_THETA, FULL, ModelConfig
from stepgraph.models.families.hybrid import RECURRENT, HybridDecoderLayer, layer_types
from stepgraph.models.families.llama import GatedMLP, Llama, head_dim_of
from stepgraph.models.families.qwen_moe import SharedExpertMoE, is_moe_layer
from stepgraph.models.layers.attention import Attention, split_heads
from stepgraph.models.layers.basic import RMSNorm, ZeroCenteredRMSNorm
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.mixers import InterleavedGatedDeltaNet
from stepgraph.models.layers.rotary import Rotary, partial_rotary

HYBRID_DEFAULTS: dict[str, Any] = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "attention_bias": False,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": DEFAULT_ROPE_THETA,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": False,
}
MOE_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


class GatedAttention(nn.Module):
    """Each head's rows of `q_proj` are its query, and then the logits of a gate on its output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads
        head_dim = head_dim_of(config)
        kv_size = num_kv_heads * head_dim
        parts = {"q_proj": 2 * num_heads * head_dim, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = MergedLinear(config.hidden_size, parts, bias=config.attention_bias)
        self.q_norm = ZeroCenteredRMSNorm(head_dim, config.rms_norm_eps)
        self.k_norm = ZeroCenteredRMSNorm(head_dim, config.rms_norm_eps)
        self.attention = Attention(num_heads, num_kv_heads, head_dim)
        self.o_proj = Linear(num_heads * head_dim, config.hidden_size, bias=config.attention_bias)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        head_dim = self.attention.head_size
        query_and_gate, key, value = self.qkv_proj(x)
        query, gate = split_heads(query_and_gate, 2 * head_dim).chunk(2, dim=-1)
        query = rotary(self.q_norm(query), batch.positions)
        key = rotary(self.k_norm(split_heads(key, head_dim)), batch.positions)
        output = self.attention(query, key, split_heads(value, head_dim), batch)
        return self.o_proj((split_heads(output, head_dim) * gate.sigmoid()).flatten(1))


class Qwen3Next(Llama):
    defaults: ClassVar = (
        HYBRID_DEFAULTS
        | MOE_DEFAULTS
        | {
            "vocab_size": 151936,
            "intermediate_size": 5632,
            "num_hidden_layers": 48,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        }
    )
    # transformers reads neither of these, and vLLM follows both.
    supported: ClassVar = {
        **PLAIN_DECODER,
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    }
    renames: ClassVar = {".linear_attn.": ".mixer."}

    def make_rotary(self, config: ModelConfig) -> Rotary:
        return partial_rotary(config, head_dim_of(config))

    def make_norm(self, config: ModelConfig) -> RMSNorm:
        return ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps)

    def decoder_layer(self, config: ModelConfig, layer: int) -> nn.Module:
        interval = checks.integer("full_attention_interval", config.full_attention_interval, 1)
        usual = [RECURRENT if (i + 1) % interval else FULL for i in range(config.num_hidden_layers)]
        layer_type = layer_types(config, usual, (RECURRENT, FULL))[layer]
        block = GatedAttention(config) if layer_type == FULL else self.mixer(config)
        make_norm = partial(self.make_norm, config)
        return HybridDecoderLayer(layer_type, block, self.mlp(config, layer), make_norm)

    def mixer(self, config: ModelConfig) -> nn.Module:
        mixer = InterleavedGatedDeltaNet(config)
        # Most quantized checkpoints leave its few rows in 16 bits, so dummy weights must too.
        mixer.in_proj_ba.packable = False
        return mixer

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return SharedExpertMoE(config) if is_moe_layer(config, layer) else GatedMLP(config)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """The MTP head is a model of its own."""
        if checkpoint_name.startswith("mtp."):
            return None
        return super().map_weight_name(checkpoint_name)
