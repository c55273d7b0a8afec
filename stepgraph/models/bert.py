"""BERT and its relatives, as encoders of text. The heads that they were trained with are left."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.attention import FullAttention, split_heads
from stepgraph.models.causal_lm import CUTTING, CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers import Embedding, LayerNorm, activation
from stepgraph.models.linear import Linear, MergedLinear

_HEADS = (
    "pooler.",
    "cls.",
    "lm_head.",
    "vocab_transform.",
    "vocab_layer_norm.",
    "vocab_projector.",
)
_CACHE_ARGUMENTS = ("kv_cache_dtype", "kv_cache_memory_bytes", "num_gpu_blocks_override")


def _norm(config: ModelConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.get("layer_norm_eps", 1e-12))


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size, inner = config.hidden_size, config.intermediate_size
        self.qkv = MergedLinear(size, {"query": size, "key": size, "value": size}, bias=True)
        self.attention = FullAttention(size // config.num_attention_heads)
        self.out_proj, self.attention_norm = Linear(size, size, bias=True), _norm(config)
        self.fc1, self.fc2 = Linear(size, inner, bias=True), Linear(inner, size, bias=True)
        self.activation, self.mlp_norm = activation(config.get("hidden_act", "gelu")), _norm(config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv(x))
        x = self.attention_norm(x + self.out_proj(self.attention(query, key, value, batch)))
        return self.mlp_norm(x + self.fc2(self.activation(self.fc1(x))))


class Bert(CausalLM):
    is_encoder = True
    lacks = (*CUTTING, *_CACHE_ARGUMENTS, "attention_backend", "batch_invariant")
    checkpoint_prefixes = ("bert.", "roberta.", "distilbert.", "embeddings.", "encoder.")
    ignored_weights = ("position_ids", "token_type_ids")
    defaults: ClassVar = {"type_vocab_size": 2}
    renames: ClassVar = {
        "Norm.gamma": "Norm.weight",
        "Norm.beta": "Norm.bias",
        "attention.self.": "",
        "attention.output.dense": "out_proj",
        "attention.output.LayerNorm": "attention_norm",
        "intermediate.dense": "fc1",
        "output.dense": "fc2",
        "output.LayerNorm": "mlp_norm",
        "LayerNorm": "norm",
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kind = config.get("position_embedding_type", "absolute")
        checks.choice("position_embedding_type", kind, ["absolute"])
        checks.choice("is_decoder", config.get("is_decoder", False), [False])
        size, types = config.hidden_size, config.type_vocab_size
        self.first_position = config.get("first_position", 0)
        positions = self.first_position + config.max_position_embeddings
        self.word_embeddings = Embedding(config.vocab_size, size)
        self.position_embeddings = Embedding(positions, size)
        self.token_type_embeddings = Embedding(types, size) if types else None
        self.norm = _norm(config)
        self.layer = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))
        self.lm_head = output_head(self.word_embeddings, tied=True)

    def own_name(self, stored: str) -> str | None:
        name = super().own_name(stored)
        return None if name is None or name.startswith(_HEADS) else name

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.word_embeddings(tokens)
        if self.token_type_embeddings is not None:
            x = x + self.token_type_embeddings(tokens * 0)
        x = self.norm(x + self.position_embeddings(batch.positions + self.first_position))
        for layer in self.layer:
            x = layer(x, batch)
        return x


class Roberta(Bert):
    """Its positions start after the id of padding."""

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        first = config.get("pad_token_id", 1) + 1
        usable = config.max_position_embeddings - first
        own = {"first_position": first, "max_position_embeddings": usable}
        return super().read_config(ModelConfig(config.fields | own))


class DistilBert(Bert):
    renames: ClassVar = {
        "transformer.": "",
        "attention.q_lin": "query",
        "attention.k_lin": "key",
        "attention.v_lin": "value",
        "attention.out_lin": "out_proj",
        "sa_layer_norm": "attention_norm",
        "ffn.lin": "fc",
        "output_layer_norm": "mlp_norm",
        "LayerNorm": "norm",
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        as_bert = {
            "hidden_size": config.dim,
            "intermediate_size": config.hidden_dim,
            "num_hidden_layers": config.n_layers,
            "num_attention_heads": config.n_heads,
            "hidden_act": config.get("activation", "gelu"),
            "type_vocab_size": 0,
        }
        return ModelConfig(config.fields | as_bert)
