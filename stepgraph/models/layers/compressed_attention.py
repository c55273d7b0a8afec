"""DeepSeek-V4's attention block: its projections, compressor and indexer, by transformers' names.

Every layer has a sliding window. In compressed sparse attention (CSA) an indexer also selects among
overlapping entries of a few tokens each. Heavily compressed attention (HCA) reads all its entries.
"""

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.attention import split_heads
from stepgraph.models.layers.basic import RMSNorm
from stepgraph.models.layers.linear import Linear, MergedLinear, meta_float32
from stepgraph.models.layers.rotary import Rotary
from stepgraph.models.layers.sparse_attention import (
    Compressor,
    GroupedLinear,
    SparseAttention,
    check_indexer,
)

CSA = "compressed_sparse_attention"
HCA = "heavily_compressed_attention"


class _CompressorProjection(MergedLinear):
    """A compressor reads its values and gates as one tensor, so this leaves them together."""

    def __init__(self, inputs: int, parts: dict[str, int], sizes: list[int]) -> None:
        super().__init__(inputs, parts)
        self.packable = False
        self.sizes = sizes

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return Linear.forward(self, x).split(self.sizes, dim=-1)


class HCACompressor(Compressor):
    def __init__(self, config: ModelConfig) -> None:
        ratio = config.compress_rates[HCA]
        super().__init__(config.head_dim, ratio, overlap=False, eps=config.rms_norm_eps)
        parts = {"kv_proj": self.num_values, "gate_proj": self.num_values}
        self.in_proj = _CompressorProjection(config.hidden_size, parts, [2 * self.num_values])

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> None:
        (inputs,) = self.in_proj(x)
        self.compress(inputs, rotary, batch)


class CSACompressor(Compressor):
    """The indexer has a smaller compressor of its own, whose entries are its keys."""

    def __init__(self, config: ModelConfig) -> None:
        ratio = config.compress_rates[CSA]
        num_heads = config.index_n_heads
        eps = config.rms_norm_eps
        check_indexer(num_heads, config.index_head_dim, config.index_topk, config.qk_rope_head_dim)
        super().__init__(config.head_dim, ratio, overlap=True, eps=eps, max_read=config.index_topk)
        self.top_k = config.index_topk
        self.indexer = Compressor(config.index_head_dim, ratio, overlap=True, eps=eps)
        parts = {
            "kv_proj": self.num_values,
            "gate_proj": self.num_values,
            "indexer.kv_proj": self.indexer.num_values,
            "indexer.gate_proj": self.indexer.num_values,
            "indexer.scorer.weights_proj": num_heads,
        }
        sizes = [2 * self.num_values, 2 * self.indexer.num_values, num_heads]
        self.in_proj = _CompressorProjection(config.hidden_size, parts, sizes)

    def forward(self, x: Tensor, index_query: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        """Returns the addresses of each token's selected entries."""
        inputs, index_inputs, head_weights = self.in_proj(x)
        keys = self.indexer.cache
        query = split_heads(index_query, keys.entry_dim)
        self.compress(inputs, rotary, batch)
        self.indexer.compress(index_inputs, rotary, batch)
        return keys.select(query, head_weights, self.top_k, batch, rotary)


class CompressedSelfAttention(nn.Module):
    """All heads share one vector as their key and value. The output projection is low-rank too."""

    sinks: Tensor
    compressor: HCACompressor | CSACompressor | None

    def __init__(self, config: ModelConfig, layer_type: str, paged_window: bool = False) -> None:
        super().__init__()
        num_heads = config.num_attention_heads
        num_groups = checks.integer("o_groups", config.o_groups, 1)
        if num_heads % num_groups:
            raise ValueError(f"{num_heads} attention heads cannot form {num_groups} o_groups")
        self.head_dim = config.head_dim
        eps = config.rms_norm_eps
        q_size = num_heads * self.head_dim

        parts = {"q_a_proj": config.q_lora_rank, "kv_proj": self.head_dim}
        self.in_proj = MergedLinear(config.hidden_size, parts)
        self.q_a_norm = RMSNorm(config.q_lora_rank, eps)
        self.kv_norm = RMSNorm(self.head_dim, eps)
        parts = {"q_b_proj": q_size}
        self.compressor = None
        if layer_type == CSA:
            self.compressor = CSACompressor(config)
            parts["compressor.indexer.q_b_proj"] = config.index_n_heads * config.index_head_dim
        elif layer_type == HCA:
            self.compressor = HCACompressor(config)
        self.query_proj = MergedLinear(config.q_lora_rank, parts)
        self.attention = SparseAttention(self.head_dim, config.sliding_window, paged_window)
        self.register_buffer("sinks", meta_float32(num_heads))
        self.o_a_proj = GroupedLinear(num_groups, q_size // num_groups, config.o_lora_rank)
        self.o_b_proj = Linear(num_groups * config.o_lora_rank, config.hidden_size)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        q_latent, kv = self.in_proj(x)
        query, *index_query = self.query_proj(self.q_a_norm(q_latent))
        query = split_heads(query, self.head_dim)
        compressed = None
        selected = None
        if self.compressor is not None:
            compressed = self.compressor.cache
            selected = self.compressor(x, *index_query, rotary, batch)
        output = self.attention(
            query, kv, self.kv_norm, self.sinks, rotary, compressed, selected, batch
        )
        return self.o_b_proj(self.o_a_proj(output, batch))
