"""The arguments of the sparse attention operations, by name."""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.attention.calls import LayerBatch
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.recurrent.calls import StateWork


class PagedEntries(NamedTuple):
    """A paged cache with one entry for every `ratio` tokens. `SparseAttentionSpec` has the layout.

    An entry's *address* is its index in the cache, seen as [num_blocks * entries_per_block, dim].
    """

    cache: Tensor | None  # [num_blocks, 1, 1, entries_per_block, entry_dim]
    block_table: Tensor | None  # [slots, max_blocks]
    block_size: int  # tokens in a block
    ratio: int

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """The cache and the block table. Only `NO_ENTRIES` has none."""
        assert self.cache is not None
        assert self.block_table is not None
        return self.cache, self.block_table

    @property
    def max_entries(self) -> int:
        """Of one sequence."""
        if self.block_table is None:
            return 0
        return self.block_table.shape[1] * self.block_size // self.ratio


NO_ENTRIES = PagedEntries(None, None, 1, 1)


class Window(NamedTuple):
    """Each sequence's last inputs, in a ring that is indexed by position. See `WindowSpec`."""

    size: int  # inputs that a token reads, its own included
    ring: Tensor | None  # [entries, ring_len, num_channels]
    rows: Tensor | None  # these two are the step's `StateWork`
    chunks: Tensor | None

    @property
    def tensors(self) -> tuple[Tensor, StateWork]:
        assert self.ring is not None
        assert self.rows is not None
        assert self.chunks is not None
        return self.ring, StateWork(self.rows, self.chunks)


class Tokens(NamedTuple):
    """A step's tokens, as in `Batch`."""

    positions: Tensor  # [num_tokens]
    slots: Tensor  # [num_tokens] -1 for padding


class Compression(NamedTuple):
    """A compressor's weights. With overlap, an entry pools its own tokens and the `ratio` before.

    A token then has two halves: the first for the next entry, and the second for its own.
    """

    position_bias: Tensor  # float32 [ratio, entry_dim], or [ratio, 2 * entry_dim] with overlap
    norm_weight: Tensor  # [entry_dim]
    eps: float
    table: Tensor  # [positions, rope_dim] RoPE's cosines, then sines


class SparseAttentionParams(NamedTuple):
    """The weights and settings of DeepSeek-V4's attention."""

    sinks: Tensor  # float32 [num_heads]
    kv_norm_weight: Tensor  # [head_dim] the RMS norm of a query head has none
    eps: float
    table: Tensor  # [positions, rope_dim] RoPE's cosines, then sines
    scale: float


class StoreCall(NamedTuple):
    """`stepgraph::store_entries`: cache an entry for each token."""

    x: Tensor  # [num_tokens, entry_dim]
    entries: PagedEntries
    tokens: Tokens
    platform: str


class CompressCall(NamedTuple):
    """`stepgraph::compress`: cache the entries that the step's tokens complete."""

    x: Tensor  # [num_tokens, 2 * position_bias.shape[1]] values, then their gates
    compression: Compression
    window: Window
    entries: PagedEntries
    tokens: Tokens
    platform: str


class SelectCall(NamedTuple):
    """`stepgraph::select_entries`: the lightning indexer."""

    query: Tensor  # [num_tokens, num_heads, entry_dim]
    head_weights: Tensor  # [num_tokens, num_heads]
    table: Tensor | None  # for DeepSeek-V4's RoPE, or None if the queries are rotated already
    keys: PagedEntries
    tokens: Tokens
    top_k: int
    platform: str


class SparseAttentionCall(NamedTuple):
    """`stepgraph::sparse_attention`: attend over a sliding window and compressed entries."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    kv: Tensor  # [num_tokens, head_dim] every head's key, and its value
    params: SparseAttentionParams
    window: Window
    entries: PagedEntries
    selected: Tensor | None  # [num_tokens, top_k] addresses in `entries`; None means all
    tokens: Tokens
    platform: str


class SparseMLACall(NamedTuple):
    """`stepgraph::sparse_mla`: `MLACall`, over the selected tokens only."""

    query: Tensor
    compressed: Tensor
    mla: MLAParams
    selected: Tensor  # [num_tokens, top_k] addresses in the cache
    layer: LayerBatch
    scale: float
