"""DeepSeek-V3.2: V3, with a lightning indexer that selects the tokens that MLA attends to."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.deepseek import DeepSeekMoE, DeepSeekV3, SelfAttention
from stepgraph.models.families.llama import GatedMLP
from stepgraph.models.layers.attention import split_heads
from stepgraph.models.layers.basic import LayerNorm
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.rotary import Rotary
from stepgraph.models.layers.sparse_attention import SparseCache, SparseMLAAttention, check_indexer


class Indexer(nn.Module):
    """Its RoPE pairs the halves of a head's first elements, whereas MLA's is interleaved."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        num_heads = config.index_n_heads
        self.head_dim = config.index_head_dim
        self.top_k = config.index_topk
        check_indexer(num_heads, self.head_dim, self.top_k, config.qk_rope_head_dim)
        self.wq_b = Linear(config.q_lora_rank, num_heads * self.head_dim)
        self.wk = Linear(config.hidden_size, self.head_dim)
        self.k_norm = LayerNorm(self.head_dim, eps=1e-6)
        self.weights_proj = Linear(config.hidden_size, num_heads, packable=False)
        self.cache = SparseCache(self.head_dim)

    def forward(self, x: Tensor, q_latent: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        query = rotary(split_heads(self.wq_b(q_latent), self.head_dim), batch.positions)
        key = rotary(self.k_norm(self.wk(x))[:, None], batch.positions).flatten(1)
        head_weights = self.weights_proj(x)
        self.cache.store(key, batch)
        return self.cache.select(query, head_weights, self.top_k, batch)


class SparseSelfAttention(SelfAttention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.indexer = Indexer(config)
        self.attention = SparseMLAAttention(
            self.attention, config.qk_rope_head_dim, config.index_topk
        )

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        q_latent, compressed_kv = self.in_proj(x)
        q_latent = self.q_a_layernorm(q_latent)
        query = split_heads(self.q_b_proj(q_latent), self.head_dim)
        selected = self.indexer(x, q_latent, rotary, batch)
        output = self.attention(query, compressed_kv, self.mla_params(rotary), selected, batch)
        return self.o_proj(output)


class DeepSeekV32(DeepSeekV3):
    has_sparse_attention = True
    defaults: ClassVar = DeepSeekV3.defaults | {
        "max_position_embeddings": 163840,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "mlp_layer_types": None,
    }
    supported: ClassVar = DeepSeekV3.supported | {
        "rope_interleave": (True,),
        "mlp_bias": (False,),
        # vLLM follows these, and transformers does not.
        "indexer_rope_interleave": (False,),
        "index_topk_freq": (1,),
        "index_topk_pattern": (None,),
    }

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return SparseSelfAttention(config)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        types = checks.listed("mlp_layer_types", config.get("mlp_layer_types", []))
        if layer >= len(types):
            return super().mlp(config, layer)
        if types[layer] not in ("dense", "sparse"):
            checks.refuse("an entry of mlp_layer_types", "'dense' or 'sparse'", types[layer])
        return GatedMLP(config) if types[layer] == "dense" else DeepSeekMoE(config, bias=False)
