"""BERT, RoBERTa and DistilBERT as text encoders. Their training heads are not loaded."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.attention.non_causal_reference import EncoderMask
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.encoder import TextEncoder
from stepgraph.models.layers.attention import EncoderAttention, split_heads
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation, activation_name
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.token_flags import ids_of, type_ids_of


def _norm(config: ModelConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.layer_norm_eps)


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.qkv = MergedLinear(size, {"query": size, "key": size, "value": size}, bias=True)
        self.attention = EncoderAttention(size // config.num_attention_heads)
        self.out_proj = Linear(size, size, bias=True)
        self.attention_norm = _norm(config)
        self.fc1 = Linear(size, config.intermediate_size, bias=True)
        self.fc2 = Linear(config.intermediate_size, size, bias=True)
        self.activation = activation(config.hidden_act)
        self.mlp_norm = _norm(config)

    def forward(self, x: Tensor, mask: EncoderMask, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv(x))
        x = self.attention_norm(x + self.out_proj(self.attention(query, key, value, batch, mask)))
        return self.mlp_norm(x + self.fc2(self.activation(self.fc1(x))))


class Bert(TextEncoder):
    training_heads = (
        "pooler.",
        "cls.",
        "lm_head.",
        "vocab_transform.",
        "vocab_layer_norm.",
        "vocab_projector.",
    )
    checkpoint_prefixes: ClassVar[tuple[str, ...]] = (
        "bert.",
        "roberta.",
        "distilbert.",
        "embeddings.",
        "encoder.",
    )
    ignored_weights = ("position_ids", "token_type_ids")
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
    }
    supported: ClassVar = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
        "add_cross_attention": (False,),
        "per_layer_config": ({},),
    }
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
        size = config.hidden_size
        num_types = config.type_vocab_size
        self.num_token_types = num_types
        self.first_position = config.get("first_position", 0)
        num_positions = self.first_position + config.max_position_embeddings
        self.word_embeddings = Embedding(config.vocab_size, size)
        self.position_embeddings = Embedding(num_positions, size)
        self.token_type_embeddings = Embedding(num_types, size) if num_types else None
        self.norm = _norm(config)
        self.layer = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))

    def example_hidden_state(self) -> Tensor:
        return self.word_embeddings.weight[0]

    def position_ids(self, tokens: Tensor, batch: Batch) -> Tensor:
        return batch.positions

    def attention_mask(self, tokens: Tensor) -> EncoderMask:
        return EncoderMask(is_attended=self.key_mask(tokens))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        ids = ids_of(tokens)
        x = self.word_embeddings(ids)
        if self.token_type_embeddings is not None:
            x = x + self.token_type_embeddings(type_ids_of(tokens))
        x = self.norm(x + self.position_embeddings(self.position_ids(ids, batch)))
        mask = self.attention_mask(tokens)
        for layer in self.layer:
            x = layer(x, mask, batch)
        return x


class Roberta(Bert):
    """BERT whose position ids start at pad_token_id + 1."""

    defaults: ClassVar = Bert.defaults | {"vocab_size": 50265, "pad_token_id": 1}

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(config)
        first_position = config.pad_token_id + 1
        overrides = {
            "first_position": first_position,
            "max_position_embeddings": config.max_position_embeddings - first_position,
        }
        return ModelConfig(config.fields | overrides)

    def position_ids(self, tokens: Tensor, batch: Batch) -> Tensor:
        """A pad token in a prompt gets position pad_token_id, and does not advance the count."""
        pad_token_id = self.first_position - 1
        is_pad = tokens == pad_token_id
        earlier_pads = is_pad.cumsum(0) - is_pad.long()
        prompt_starts = torch.arange(tokens.shape[0], device=tokens.device) - batch.positions
        counted = batch.positions - (earlier_pads - earlier_pads[prompt_starts])
        return torch.where(is_pad, pad_token_id, counted + self.first_position)


class DistilBert(Bert):
    defaults: ClassVar = {
        "vocab_size": 30522,
        "dim": 768,
        "hidden_dim": 3072,
        "n_layers": 6,
        "n_heads": 12,
        "activation": "gelu",
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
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
        config = super().read_config(config)
        as_bert = {
            "hidden_size": config.dim,
            "intermediate_size": config.hidden_dim,
            "num_hidden_layers": config.n_layers,
            "num_attention_heads": config.n_heads,
            "hidden_act": activation_name(config.activation, "activation"),
            "type_vocab_size": 0,
            "layer_norm_eps": 1e-12,  # transformers has no setting for it
        }
        return ModelConfig(config.fields | as_bert)
