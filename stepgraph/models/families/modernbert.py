"""ModernBERT: a pre-norm encoder with RoPE and GeGLU, most of whose layers have a window."""

from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.attention.non_causal_reference import EncoderMask
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import FULL, SLIDING, ModelConfig, layer_type
from stepgraph.models.families.encoder import TextEncoder
from stepgraph.models.layers.attention import EncoderAttention, split_heads
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.rotary import Rotary
from stepgraph.models.layers.token_flags import ids_of


def _norm(config: ModelConfig) -> LayerNorm:
    norm = LayerNorm(config.hidden_size, config.norm_eps)
    if not config.norm_bias:
        norm.bias = None
    return norm


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.Wqkv = Linear(size, 3 * size, bias=config.attention_bias)
        self.attention = EncoderAttention(size // config.num_attention_heads)
        self.Wo = Linear(size, size, bias=config.attention_bias)

    def forward(self, x: Tensor, rotary: Rotary, mask: EncoderMask, batch: Batch) -> Tensor:
        query, key, value = split_heads(self.Wqkv(x), self.attention.head_size).chunk(3, dim=1)
        query = rotary(query, batch.positions)
        key = rotary(key, batch.positions)
        return self.Wo(self.attention(query, key, value, batch, mask))


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.Wi = Linear(config.hidden_size, 2 * config.intermediate_size, bias=config.mlp_bias)
        self.activation = activation(config.hidden_activation, "hidden_activation")
        self.Wo = Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.Wi(x).chunk(2, dim=-1)
        return self.Wo(self.activation(gate) * up)


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        period = checks.integer("global_attn_every_n_layers", config.global_attn_every_n_layers, 1)
        self.attention_type = layer_type(config, index, SLIDING if index % period else FULL)
        self.attn_norm = _norm(config) if index else nn.Identity()  # the embeddings have a norm
        self.attn = SelfAttention(config)
        self.mlp_norm = _norm(config)
        self.mlp = GatedMLP(config)

    def forward(self, x: Tensor, rotary: Rotary, mask: EncoderMask, batch: Batch) -> Tensor:
        x = x + self.attn(self.attn_norm(x), rotary, mask, batch)
        return x + self.mlp(self.mlp_norm(x))


class ModernBert(TextEncoder):
    checkpoint_prefixes = ("model.", "embeddings.")
    training_heads = ("head.", "decoder.")
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "hidden_activation": "gelu",
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "layer_types": None,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "rope_parameters": None,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        "classifier_bias": False,
        "tie_word_embeddings": True,
    }
    supported: ClassVar = {"is_causal": (False,), "per_layer_config": ({},), "rope_scaling": ({},)}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.window = checks.integer("local_attention", config.local_attention, 2) // 2
        self.tok_embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.norm = _norm(config)
        self.rotaries = nn.ModuleDict({kind: _rotary(config, kind) for kind in (FULL, SLIDING)})
        self.layers = nn.ModuleList(
            EncoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.final_norm = _norm(config)

    def example_hidden_state(self) -> Tensor:
        return self.tok_embeddings.weight[0]

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        is_attended = self.key_mask(tokens)
        masks = {
            FULL: EncoderMask(is_attended=is_attended),
            SLIDING: EncoderMask(self.window, is_attended=is_attended),
        }
        x = self.norm(self.tok_embeddings(ids_of(tokens)))
        for layer in self.layers:
            kind = str(layer.attention_type)
            x = layer(x, self.rotaries[kind], masks[kind], batch)
        return self.final_norm(x)


def _rotary(config: ModelConfig, attention_type: str) -> Rotary:
    by_type = checks.mapping("rope_parameters", config.get("rope_parameters", {}))
    for name in by_type:
        checks.choice("a key of rope_parameters", name, [FULL, SLIDING])
    rope = checks.mapping(attention_type, by_type.get(attention_type) or {})
    if "rope_theta" not in rope:
        is_global = attention_type == FULL
        rope["rope_theta"] = config.global_rope_theta if is_global else config.local_rope_theta
    own_config = ModelConfig(config.fields | {"rope_parameters": rope}, config.max_model_len)
    return Rotary(own_config, config.hidden_size // config.num_attention_heads)
