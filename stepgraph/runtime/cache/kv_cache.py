"""The tensors of the paged KV cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stepgraph.models.layers.attention import CachedLayer
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.state_cache import StateCache


class KVCache:
    """Owns one tensor for each `cache_index`, which layers of different cache groups share.

    It has a single block until `allocate` is called, which is enough for dummy runs.
    """

    tensors: tuple[Tensor, ...]
    """Each is [num_blocks, 2 (1 for MLA), num_kv_heads, block_size, head_dim]."""

    def __init__(
        self,
        config: KVCacheConfig,
        layers: Sequence[CachedLayer],
        dtype: torch.dtype,
        device: torch.device,
        states: StateCache | None = None,
    ) -> None:
        self.config = config
        self.states = states
        block_size = config.limits.block_size
        shapes = sorted((x.cache_index, x.cache_spec.block_shape(block_size)) for x in layers)
        self._block_shapes = [torch.Size(shape) for shape in dict(shapes).values()]
        self._dtype = dtype
        self._device = device
        self.num_layers = len(layers) + (states.num_layers if states else 0)
        self.num_kv_heads = max((shape[1] for shape in self._block_shapes), default=1)
        self.block_bytes = sum(shape.numel() for shape in self._block_shapes) * dtype.itemsize
        self.allocate(1)

    def allocate(self, num_blocks: int, empty: Callable[..., Tensor] | None = None) -> None:
        """`empty` replaces `torch.empty`, for memory that sleep mode can release."""
        empty = empty or partial(torch.empty, device=self._device)
        # Not views of one tensor: the compiler copies mutated inputs that share storage.
        self.tensors = tuple(
            empty((num_blocks, *shape), dtype=self._dtype) for shape in self._block_shapes
        )
