"""OPT, including the 350M model with its narrow embeddings and norms after each block."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.attention import Attention
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.encoder_decoder import SelfAttention
from stepgraph.models.layers.linear import Linear

_POSITION_OFFSET = 2


def _norm(config: ModelConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, affine=config.get("layer_norm_elementwise_affine", True))


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        num_heads = config.num_attention_heads
        bias = config.get("enable_bias", True)
        self.pre_norm = config.get("do_layer_norm_before", True)
        self.self_attn_layer_norm = _norm(config)
        self.self_attn = SelfAttention(
            size, Attention(num_heads, num_heads, size // num_heads), bias
        )
        self.final_layer_norm = _norm(config)
        self.fc1 = Linear(size, config.ffn_dim, bias)
        self.activation = activation(config.activation_function, "activation_function")
        self.fc2 = Linear(config.ffn_dim, size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.pre_norm:
            x = x + self.self_attn(self.self_attn_layer_norm(x), batch)
            return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))
        x = self.self_attn_layer_norm(x + self.self_attn(x, batch))
        return self.final_layer_norm(x + self.fc2(self.activation(self.fc1(x))))


class OPT(CausalLM):
    checkpoint_prefixes = ("model.", "decoder.")
    ignored_weights = ("decoder.version",)
    defaults: ClassVar = {
        "vocab_size": 50272,
        "hidden_size": 768,
        "word_embed_proj_dim": None,
        "ffn_dim": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 2048,
        "activation_function": "relu",
        "enable_bias": True,
        "do_layer_norm_before": True,
        "layer_norm_elementwise_affine": True,
        "_remove_final_layer_norm": False,
        "tie_word_embeddings": True,
    }
    supported = PLAIN_DECODER

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        embed_dim = config.get("word_embed_proj_dim", size)
        self.embed_tokens = Embedding(config.vocab_size, embed_dim)
        self.embed_positions = Embedding(config.max_position_embeddings + _POSITION_OFFSET, size)
        self.project_in = Linear(embed_dim, size) if embed_dim != size else nn.Identity()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        removed = config.get("_remove_final_layer_norm", False)
        has_final_norm = config.get("do_layer_norm_before", True) and not removed
        self.final_layer_norm = _norm(config) if has_final_norm else nn.Identity()
        self.project_out = Linear(size, embed_dim) if embed_dim != size else nn.Identity()
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", True))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.project_in(self.embed_tokens(tokens))
        x = x + self.embed_positions(batch.positions + _POSITION_OFFSET)
        for layer in self.layers:
            x = layer(x, batch)
        return self.project_out(self.final_layer_norm(x))
