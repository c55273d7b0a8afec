"""Cache specs: what an attention layer keeps in the paged KV cache. This module needs no torch."""

import abc
from dataclasses import dataclass

from stepgraph.kernels.host_math import cdiv


class CacheSpec(abc.ABC):
    """A layer declares one. `runtime/cache/managers.py` has the manager for each kind."""

    @property
    @abc.abstractmethod
    def token_shape(self) -> tuple[int, int, int]:
        """One token's entry: (2 for keys and values or 1 for a latent, num_kv_heads, head_dim)."""

    def block_shape(self, block_size: int) -> tuple[int, int, int, int]:
        """What `block_size` tokens take: `token_shape`, with their entries before head_dim."""
        num_planes, num_kv_heads, head_dim = self.token_shape
        return num_planes, num_kv_heads, block_size, head_dim


@dataclass(frozen=True)
class _KeyValueSpec(CacheSpec):
    num_kv_heads: int
    head_dim: int

    @property
    def token_shape(self) -> tuple[int, int, int]:
        return 2, self.num_kv_heads, self.head_dim


@dataclass(frozen=True)
class FullAttentionSpec(_KeyValueSpec):
    """Keys and values of every token."""


@dataclass(frozen=True)
class SlidingWindowSpec(_KeyValueSpec):
    """Keys and values of the last `window` tokens, a query's own among them."""

    window: int


@dataclass(frozen=True)
class CrossAttentionSpec(_KeyValueSpec):
    """Keys and values of an encoder's output, written once for each request."""

    max_encoder_tokens: int


@dataclass(frozen=True)
class MLASpec(CacheSpec):
    """Multi-head latent attention: one latent for every token, which all heads share."""

    latent_dim: int  # its RoPE part included

    @property
    def token_shape(self) -> tuple[int, int, int]:
        return 1, 1, self.latent_dim


@dataclass(frozen=True)
class SparseAttentionSpec(CacheSpec):
    """One entry for every `ratio` tokens, which all heads share: a latent, or an indexer's key.

    An entry is in the block of its last token, so a block depends on no later token.
    """

    entry_dim: int
    ratio: int = 1
    max_read: int | None = None
    """The most entries that one query reads. None means all."""

    @property
    def token_shape(self) -> tuple[int, int, int]:
        return 1, 1, self.entry_dim

    def block_shape(self, block_size: int) -> tuple[int, int, int, int]:
        return 1, 1, cdiv(block_size, self.ratio), self.entry_dim
