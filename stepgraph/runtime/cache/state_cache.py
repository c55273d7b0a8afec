"""The tensors of recurrent layers' state."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stepgraph.models.layers.recurrent import RecurrentLayer
from stepgraph.runtime.limits import Limits


class StateCache:
    """Owns every recurrent layer's state tensors, and tells each layer which are its own.

    It has a single entry until `allocate` is called, which is enough for dummy runs.
    """

    tensors: tuple[Tensor, ...]
    """Each is [num_entries, ...], as its layer's `StateSpec` says."""

    def __init__(
        self,
        layers: Sequence[RecurrentLayer],
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        query_len = limits.verify_query_len
        intervals = [layer.state_spec.best_checkpoint_interval(query_len) for layer in layers]
        self.checkpoint_interval = min(intervals, default=1)
        self._layouts: list[tuple[torch.Size, torch.dtype]] = []
        for layer in layers:
            layer.state_index = len(self._layouts)
            for shape, is_float32 in layer.state_spec.tensors(self.checkpoint_interval, query_len):
                self._layouts.append((torch.Size(shape), torch.float32 if is_float32 else dtype))
        self.num_layers = len(layers)
        self.entry_bytes = sum(shape.numel() * dtype.itemsize for shape, dtype in self._layouts)
        self._device = device
        self.allocate(1)

    def allocate(self, num_entries: int, empty: Callable[..., Tensor] | None = None) -> None:
        """`empty` replaces `torch.empty`, for memory that sleep mode can release."""
        empty = empty or partial(torch.empty, device=self._device)
        self.num_entries = num_entries
        self.tensors = tuple(
            empty((num_entries, *shape), dtype=dtype) for shape, dtype in self._layouts
        )
