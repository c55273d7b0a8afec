"""The layout of an engine's KV cache, and how many blocks a sequence takes in it."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from stepgraph.runtime.cache.managers import CacheManager, CrossAttentionManager
from stepgraph.runtime.limits import Limits


class CacheView(NamedTuple):
    """Where a layer's blocks are in one of the cache's tensors.

    A block of the tensor has room for `stride` of the layer's, and the layer has the one at
    `offset`. Its group's block table on the device holds block ids times `stride`.
    """

    tensor: int
    block_shape: tuple[int, int, int, int]
    stride: int = 1
    offset: int = 0


@dataclass(frozen=True)
class KVCacheConfig:
    """The cache groups, each with its manager. An encoder-only model has none."""

    limits: Limits
    managers: tuple[CacheManager, ...]
    hash_lookahead: int = 0
    """How many later tokens a position's entry depends on, and so a block's hash must cover."""
    single_group_reason: str | None = None
    """Why layers with a sliding window keep all tokens, if they do."""
    has_recurrent_state: bool = False
    """Whether a sequence also needs a state entry, and a prefix cache hit a snapshot."""
    views: tuple[CacheView, ...] = ()
    """By a layer's `cache_index`."""
    block_strides: tuple[int, ...] = ()
    """By group: the `stride` of its layers' views. Empty if it is 1 for all."""

    @property
    def has_cross_attention(self) -> bool:
        return any(isinstance(manager, CrossAttentionManager) for manager in self.managers)

    @property
    def output_lag(self) -> int:
        """How many of an output's last tokens may lack their entries in a draft head's layers.

        A parallel head writes those of a verify step only in the step after it.
        """
        is_parallel_head = self.hash_lookahead and self.limits.parallel_drafting
        return self.limits.verify_query_len if is_parallel_head else 0

    def peak_blocks(self, num_tokens: int) -> int:
        """The most blocks that a sequence of this length holds in all groups together."""
        num_blocks = self.limits.blocks_for(num_tokens)
        return sum(manager.max_blocks_held(num_blocks) for manager in self.managers)

    def max_len_for_blocks(self, num_blocks: int) -> int:
        """The length of the longest sequence that a cache of this size can hold."""
        lengths = range(1, self.limits.max_model_len + 1)
        return bisect.bisect_right(lengths, num_blocks, key=self.peak_blocks)
