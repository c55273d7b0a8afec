"""Operations of DeepSeek's sparse attention. `sparse_attention/calls.py` has their shapes."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.sparse_attention.calls import (
    Compression,
    PagedEntries,
    SparseAttentionParams,
    Tokens,
    Window,
)


class StoreEntries(Protocol):
    """Cache an entry for each token."""

    def __call__(self, x: Tensor, entries: PagedEntries, tokens: Tokens, /) -> None: ...


class Compress(Protocol):
    """Cache the compressed entries that the tokens complete, and append `x` to the window."""

    def __call__(
        self,
        x: Tensor,
        compression: Compression,
        window: Window,
        entries: PagedEntries,
        tokens: Tokens,
        /,
    ) -> None: ...


class SelectEntries(Protocol):
    """The lightning indexer: the addresses of each token's `top_k` entries."""

    def __call__(
        self,
        query: Tensor,
        head_weights: Tensor,
        table: Tensor | None,
        keys: PagedEntries,
        tokens: Tokens,
        top_k: int,
        /,
    ) -> Tensor: ...


class AttendSparse(Protocol):
    """Attend over a sink, the window and the selected entries, and append `kv` to the window."""

    def __call__(
        self,
        query: Tensor,
        kv: Tensor,
        params: SparseAttentionParams,
        window: Window,
        entries: PagedEntries,
        selected: Tensor | None,
        tokens: Tokens,
        /,
    ) -> Tensor: ...


class AttendSparseLatents(Protocol):
    """MLA over the selected tokens."""

    def __call__(
        self,
        query: Tensor,
        compressed: Tensor,
        latent: MLAParams,
        selected: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        /,
    ) -> Tensor: ...


class ProjectGroups(Protocol):
    """A grouped linear layer, whose weight is stacked as experts' are."""

    def __call__(self, x: Tensor, projection: Projection, group_ids: Tensor, /) -> Tensor: ...
