"""GPT-2. Its checkpoints store projections transposed."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.attention import Attention, split_heads
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.linear import Linear


def _projection(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=True, transposed=True)


def _norm(config: ModelConfig) -> LayerNorm:
    return LayerNorm(config.n_embd, config.get("layer_norm_epsilon", 1e-5))


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        size = config.n_embd
        head_dim = size // config.n_head
        scale = head_dim**-0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx", False):
            scale /= layer + 1
        self.c_attn = _projection(size, 3 * size)
        self.attention = Attention(config.n_head, config.n_head, head_dim, scale)
        self.c_proj = _projection(size, size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        parts = self.c_attn(x).chunk(3, dim=-1)
        query, key, value = (split_heads(y, self.attention.head_size) for y in parts)
        return self.c_proj(self.attention(query, key, value, batch))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        intermediate_size = config.get("n_inner", 4 * config.n_embd)
        self.c_fc = _projection(config.n_embd, intermediate_size)
        self.activation = activation(config.activation_function, "activation_function")
        self.c_proj = _projection(intermediate_size, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.ln_1 = _norm(config)
        self.attn = SelfAttention(config, layer)
        self.ln_2 = _norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch)
        return x + self.mlp(self.ln_2(x))


class GPT2(CausalLM):
    checkpoint_prefixes = ("transformer.",)
    ignored_weights = (".attn.bias", ".attn.masked_bias")
    defaults: ClassVar = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_inner": None,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    supported: ClassVar = {**PLAIN_DECODER, "add_cross_attention": (False,)}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = _norm(config)
        self.lm_head = output_head(self.wte, config.get("tie_word_embeddings", True))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.wte(tokens) + self.wpe(batch.positions)
        for block in self.h:
            x = block(x, batch)
        return self.ln_f(x)
