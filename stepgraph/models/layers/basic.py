"""Embeddings, norms and activations. Weights start on the meta device, and loading fills them.

Activations have no batch dimension: the tokens of all requests lie end to end.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.linear.projection_reference import ACTIVATIONS
from stepgraph.models.layers.linear import unloaded

_ALIASES = {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Embedding(nn.Module):
    def __init__(self, entries: int, size: int, embed_scale: float = 1.0) -> None:
        super().__init__()
        self.weight, self.embed_scale, self.entries = unloaded(entries, size), embed_scale, entries
        self.adapter: Any = None
        self.first, self.all_reduce_ranks = 0, list[int]()

    def forward(self, ids: Tensor) -> Tensor:
        own = (
            (ids - self.first).clamp(0, self.weight.shape[0] - 1) if self.all_reduce_ranks else ids
        )
        x = F.embedding(own, self.weight)
        if self.embed_scale != 1:  # rounded to the model's type, as in training
            x = x * x.new_full((), self.embed_scale)
        if self.adapter is not None:
            x = self.adapter(own, x)
        if not self.all_reduce_ranks:
            return x
        x = torch.where((own + self.first == ids)[:, None], x, 0)
        return torch.ops.stepgraph.all_reduce(x, self.all_reduce_ranks)

    def keep(self, first: int, count: int, ranks: list[int]) -> None:
        """Hold only these entries. `ranks` hold the others."""
        self.weight, self.first, self.all_reduce_ranks = (
            unloaded(count, self.weight.shape[1]),
            first,
            ranks,
        )


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = unloaded(size)
        self.size, self.eps = size, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (self.size,), self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.weight = unloaded(size) if affine else None
        self.bias = unloaded(size) if affine else None
        self.size, self.eps = size, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.size,), self.weight, self.bias, self.eps)


def activation_name(name: str, field: str = "hidden_act") -> str:
    """From the name in a config's `field` to the kernels'."""
    if name not in (known := [*ACTIVATIONS, *_ALIASES]):
        raise ValueError(
            f"activation {name!r} ({field}) is not supported; known: {', '.join(known)}"
        )
    return _ALIASES.get(name, name)


def activation(name: str, field: str = "hidden_act") -> Callable[[Tensor], Tensor]:
    return ACTIVATIONS[activation_name(name, field)]
