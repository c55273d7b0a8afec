"""LFM2: Llama with QK-norm, in which a short gated convolution replaces most attention layers."""

from functools import partial
from typing import Any, ClassVar

from torch import nn

from stepgraph.config import checks
from stepgraph.kernels.host_math import round_up
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import FULL, ModelConfig
from stepgraph.models.families.hybrid import HybridDecoderLayer, layer_types
from stepgraph.models.families.llama import GatedMLP, Llama, SelfAttention
from stepgraph.models.layers.mixers import ShortConv

_CONV = "conv"


class LFM2(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": None,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": None,
        "layer_types": None,
    }
    aliases: ClassVar = {
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    }
    supported = PLAIN_DECODER
    renames: ClassVar = {
        "embedding_norm.": "norm.",
        ".operator_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".feed_forward.w1.": ".mlp.gate_proj.",
        ".feed_forward.w3.": ".mlp.up_proj.",
        ".feed_forward.w2.": ".mlp.down_proj.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".conv.conv.": ".mixer.conv1d.",
        ".conv.": ".mixer.",
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Llama's blocks read these two fields, and transformers' LFM2 reads neither."""
        config = super().read_config(config)
        return ModelConfig(config.fields | {"rms_norm_eps": config.norm_eps, "hidden_act": "silu"})

    def decoder_layer(self, config: ModelConfig, layer: int) -> nn.Module:
        indices = list(range(config.num_hidden_layers))
        attention_layers = checks.listed("full_attn_idxs", config.get("full_attn_idxs", indices))
        usual = [FULL if index in attention_layers else _CONV for index in indices]
        layer_type = layer_types(config, usual, (_CONV, FULL))[layer]
        block: nn.Module
        if layer_type == FULL:
            block = SelfAttention(config, qk_norm=True)
        else:
            block = ShortConv(config.hidden_size, config.conv_L_cache, config.conv_bias)
        mlp = GatedMLP(config, _intermediate_size(config))
        return HybridDecoderLayer(layer_type, block, mlp, partial(self.make_norm, config))


def _intermediate_size(config: ModelConfig) -> int:
    if not config.get("block_auto_adjust_ff_dim"):
        return config.intermediate_size
    size = int(2 * config.intermediate_size / 3)
    if config.get("block_ffn_dim_multiplier") is None:
        return size
    multiple = checks.integer("block_multiple_of", config.block_multiple_of, 1)
    return round_up(int(config.block_ffn_dim_multiplier * size), multiple)
