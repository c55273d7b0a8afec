"""The paged keys and values that a model's attention layers ask for."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stepgraph.models.layers.attention import CachedLayer


class KVCache:
    """Holds one block until `allocate`, which is enough to run steps of padding."""

    tensors: tuple[Tensor, ...]

    def __init__(
        self,
        layers: Sequence[CachedLayer],
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shapes = dict(sorted((layer.cache_index, layer.cached_shape) for layer in layers)).values()
        self._shapes = [torch.Size((planes, heads, block_size, n)) for planes, heads, n in shapes]
        self._dtype, self._device, self.num_layers = dtype, device, len(layers)
        self.kv_heads = max((heads for _, heads, _ in shapes), default=1)
        self.block_bytes = sum(shape.numel() for shape in self._shapes) * dtype.itemsize
        self.allocate(1)

    def allocate(self, num_blocks: int, empty: Callable[..., Tensor] | None = None) -> None:
        empty = empty or partial(torch.empty, device=self._device)
        # Not views of one tensor: the compiler copies inputs that share storage to change them.
        self.tensors = tuple(empty((num_blocks, *x), dtype=self._dtype) for x in self._shapes)
