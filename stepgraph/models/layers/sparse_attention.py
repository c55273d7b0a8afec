"""The layers of DeepSeek's sparse attention, and the caches and windows that they keep."""

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.attention.cache_spec import CacheSpec, SparseAttentionSpec
from stepgraph.kernels.attention.calls import layer_batch
from stepgraph.kernels.attention.kv_scales_reference import multiply, scale_mla_inputs
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.grouped_linear_ops import ProjectGroupsCall
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.recurrent.state_spec import StateSpec, WindowSpec
from stepgraph.kernels.sparse_attention import ops  # noqa: F401  (defines the operations)
from stepgraph.kernels.sparse_attention.calls import (
    NO_ENTRIES,
    CompressCall,
    Compression,
    PagedEntries,
    SelectCall,
    SparseAttentionCall,
    SparseAttentionParams,
    SparseMLACall,
    StoreCall,
    Tokens,
    Window,
)
from stepgraph.models.layers.attention import MAX_HEAD_DIM, CachedLayer, MLAAttention
from stepgraph.models.layers.basic import RMSNorm
from stepgraph.models.layers.linear import Linear, meta_float32
from stepgraph.models.layers.recurrent import RecurrentLayer
from stepgraph.models.layers.rotary import Rotary

MAX_TOP_K = 4096
MAX_INDEXER_HEADS = 128
MAX_INDEXER_DIM = 128
MAX_WINDOW = 4096


def check_indexer(num_heads: int, head_dim: int, top_k: int, rope_dim: int) -> None:
    checks.integer("index_n_heads", num_heads, 1, MAX_INDEXER_HEADS)
    checks.integer("index_head_dim", head_dim, rope_dim, MAX_INDEXER_DIM)
    checks.integer("index_topk", top_k, 1, MAX_TOP_K)


class SparseCache(CachedLayer):
    """Caches one entry for every `ratio` tokens. A query reads at most `max_read` of them."""

    def __init__(self, entry_dim: int, ratio: int = 1, max_read: int | None = None) -> None:
        super().__init__()
        self.entry_dim = checks.integer("head_dim", entry_dim, 1, MAX_HEAD_DIM)
        self.ratio = ratio
        self.max_read = max_read
        self.block_size = -1
        """It is set when the engine is built: the cache's shape counts entries, not tokens."""

    @property
    def cache_spec(self) -> CacheSpec:
        return SparseAttentionSpec(self.entry_dim, self.ratio, self.max_read)

    def arguments(self, batch: Batch) -> PagedEntries:
        """This cache, as an operation takes it."""
        cache = batch.caches[self.cache_index]
        return PagedEntries(cache, batch.block_tables[self.group], self.block_size, self.ratio)

    def store(self, x: Tensor, batch: Batch) -> None:
        """Cache an entry for each token."""
        call = StoreCall(x, self.arguments(batch), _tokens_of(batch), batch.platform)
        torch.ops.stepgraph.store_entries(*pack(call))

    def select(
        self,
        query: Tensor,
        head_weights: Tensor,
        top_k: int,
        batch: Batch,
        rotary: Rotary | None = None,
    ) -> Tensor:
        """The lightning indexer, over these entries as keys. `rotary` is for DeepSeek-V4's RoPE.

        Returns each token's best `top_k`, as addresses that hold in any cache of the same ratio.
        """
        keys = self.arguments(batch)
        table = None if rotary is None else rotary.table
        call = SelectCall(
            query, head_weights, table, keys, _tokens_of(batch), top_k, batch.platform
        )
        return torch.ops.stepgraph.select_entries(*pack(call))


class WindowState(RecurrentLayer):
    """A sequence's last `size` inputs. As recurrent state they take no room in the blocks."""

    def __init__(self, num_channels: int, size: int) -> None:
        super().__init__()
        self.num_channels = num_channels
        self.size = size

    @property
    def state_spec(self) -> StateSpec:
        return WindowSpec(self.num_channels, self.size)

    def arguments(self, batch: Batch) -> Window:
        ring = batch.states[self.state_index]
        return Window(self.size, ring, batch.state_rows, batch.state_chunks)


class Compressor(nn.Module):
    """Pools every `ratio` tokens into one cached entry. With `overlap`, the `ratio` before too."""

    position_bias: Tensor

    def __init__(
        self, entry_dim: int, ratio: int, overlap: bool, eps: float, max_read: int | None = None
    ) -> None:
        super().__init__()
        checks.integer("a compression rate", ratio, 1, MAX_WINDOW)
        self.num_values = (1 + overlap) * entry_dim
        self.unfinished = WindowState(2 * self.num_values, (1 + overlap) * ratio)
        self.cache = SparseCache(entry_dim, ratio, max_read)
        self.kv_norm = RMSNorm(entry_dim, eps)
        self.register_buffer("position_bias", meta_float32(ratio, self.num_values))

    def compress(self, x: Tensor, rotary: Rotary, batch: Batch) -> None:
        """`x` is [num_tokens, 2 * num_values]: values, then their gates."""
        norm = self.kv_norm
        call = CompressCall(
            x=x,
            compression=Compression(self.position_bias, norm.weight, norm.eps, rotary.table),
            window=self.unfinished.arguments(batch),
            entries=self.cache.arguments(batch),
            tokens=_tokens_of(batch),
            platform=batch.platform,
        )
        torch.ops.stepgraph.compress(*pack(call))


class SparseAttention(nn.Module):
    """DeepSeek-V4's attention, over a sink, a sliding window and a compressor's entries.

    A drafter can have no recurrent state, so with `paged_window` the window is in the KV cache.
    """

    def __init__(self, head_dim: int, window: int, paged_window: bool = False) -> None:
        super().__init__()
        self.head_dim = checks.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
        self.window_size = checks.integer("sliding_window", window, 1, MAX_WINDOW)
        self.state = None if paged_window else WindowState(head_dim, window)
        self.cache = SparseCache(head_dim, max_read=window) if paged_window else None

    def forward(
        self,
        query: Tensor,
        kv: Tensor,
        kv_norm: RMSNorm,
        sinks: Tensor,
        rotary: Rotary,
        compressed: SparseCache | None,
        selected: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        """It normalizes and rotates `query` and `kv`."""
        window = Window(self.window_size, None, None, None)
        if self.state is not None:
            window = self.state.arguments(batch)
        cache = compressed if self.cache is None else self.cache
        scale = self.head_dim**-0.5
        call = SparseAttentionCall(
            query=query,
            kv=kv,
            params=SparseAttentionParams(sinks, kv_norm.weight, kv_norm.eps, rotary.table, scale),
            window=window,
            entries=NO_ENTRIES if cache is None else cache.arguments(batch),
            selected=selected,
            tokens=_tokens_of(batch),
            platform=batch.platform,
        )
        return torch.ops.stepgraph.sparse_attention(*pack(call))


class SparseMLAAttention(MLAAttention):
    """MLA in which a token attends only to the `top_k` tokens that an indexer has selected."""

    def __init__(self, dense: MLAAttention, rope_dim: int, top_k: int) -> None:
        super().__init__(dense.num_heads, dense.latent_dim - rope_dim, rope_dim, dense.scale)
        self.top_k = top_k

    @property
    def cache_spec(self) -> CacheSpec:
        return SparseAttentionSpec(self.latent_dim, max_read=self.top_k)

    def forward(  # type: ignore[override]
        self, query: Tensor, compressed: Tensor, latent: MLAParams, selected: Tensor, batch: Batch
    ) -> Tensor:
        if self.kv_scales is not None:
            query, compressed, latent = scale_mla_inputs(
                query, compressed, latent, self.kv_scales[0]
            )
        layer = layer_batch(batch, self.cache_index, self.group)
        call = SparseMLACall(query, compressed, latent, selected, layer, self.scale)
        output = torch.ops.stepgraph.sparse_mla(*pack(call)).flatten(1)
        return output if self.kv_scales is None else multiply(output, self.kv_scales[0])


class GroupedLinear(Linear):
    """Projects each group of `inputs` features by its own `outputs` rows of the weight."""

    group_ids: Tensor  # [this rank's groups] 0, 1, ...
    supports_lora = False

    def __init__(self, num_groups: int, inputs: int, outputs: int) -> None:
        super().__init__(inputs, num_groups * outputs)
        group_ids = torch.arange(num_groups, dtype=torch.int32, device="cpu")
        self.register_buffer("group_ids", group_ids, persistent=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        groups = x.reshape(-1, len(self.group_ids), self.shape[1])
        weight = self.linear_method.weight_arguments(self)
        call = ProjectGroupsCall(groups, weight, self.group_ids, batch.platform)
        return torch.ops.stepgraph.project_groups(*pack(call))


def _tokens_of(batch: Batch) -> Tokens:
    return Tokens(batch.positions, batch.owners)
