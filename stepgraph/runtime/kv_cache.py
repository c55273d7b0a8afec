"""The paged keys and values that a model's attention layers ask for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph.models.layers import Attention


class KVCache:
    """Holds one block until `allocate`, which is enough to run steps of padding."""

    layers: tuple[Tensor, ...]

    def __init__(
        self, layers: Sequence[Attention], block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shapes = [torch.Size((2, x.kv_heads, block_size, x.head_size)) for x in layers]
        self._dtype, self._device = dtype, device
        self.kv_heads = max(layer.kv_heads for layer in layers)
        self.block_bytes = sum(shape.numel() for shape in self._shapes) * dtype.itemsize
        self.allocate(1)

    def allocate(self, num_blocks: int) -> None:
        # One tensor a layer: the compiler copies inputs that share storage before changing them.
        self.layers = tuple(
            torch.empty((num_blocks, *shape), dtype=self._dtype, device=self._device)
            for shape in self._shapes
        )
