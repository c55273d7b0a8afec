"""The tensors of the paged KV cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stepgraph.runtime.cache.config import CacheView, KVCacheConfig
from stepgraph.runtime.cache.state_cache import StateCache


class KVCache:
    """Owns the tensors, each of which layers of different cache groups share.

    It has a single block until `allocate` is called, which is enough for dummy runs.
    """

    tensors: tuple[Tensor, ...]
    """Each is [num_blocks, 2 (1 for MLA), num_kv_heads, block_size, head_dim]."""
    views: tuple[Tensor, ...]
    """What a layer reads, by `cache_index`. They are `tensors`, unless entries differ in shape."""

    def __init__(
        self,
        config: KVCacheConfig,
        num_attention_layers: int,
        dtype: torch.dtype,
        device: torch.device,
        states: StateCache | None = None,
    ) -> None:
        self.config = config
        self.states = states
        shapes = {view.tensor: _tensor_block_shape(view) for view in config.views}
        self._block_shapes = [shapes[index] for index in range(len(shapes))]
        self._dtype = dtype
        self._device = device
        self.num_layers = num_attention_layers + (states.num_layers if states else 0)
        self.num_kv_heads = max((view.block_shape[1] for view in config.views), default=1)
        self.block_bytes = sum(shape.numel() for shape in self._block_shapes) * dtype.itemsize
        self.allocate(1)

    def allocate(self, num_blocks: int, empty: Callable[..., Tensor] | None = None) -> None:
        """`empty` replaces `torch.empty`, for memory that sleep mode can release."""
        empty = empty or partial(torch.empty, device=self._device)
        # Not views of one tensor: the compiler copies mutated inputs that share storage.
        self.tensors = tuple(
            empty((num_blocks, *shape), dtype=self._dtype) for shape in self._block_shapes
        )
        self.views = tuple(_view(self.tensors[view.tensor], view) for view in self.config.views)


def _tensor_block_shape(view: CacheView) -> torch.Size:
    """Every view of one tensor gives a shape of the same size."""
    num_planes, *rest = view.block_shape
    return torch.Size((view.stride * num_planes, *rest))


def _view(tensor: Tensor, view: CacheView) -> Tensor:
    """It starts at the layer's part of block 0, so that the kernels need no stride for blocks."""
    if tensor.shape[1:] == view.block_shape:
        return tensor
    return tensor.view(-1, *view.block_shape)[view.offset :]
