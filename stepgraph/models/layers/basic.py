"""Embeddings, norms and activations. Weights start on the meta device, and loading fills them.

Activations have no batch dimension: the tokens of all requests are concatenated.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.linear import ops  # noqa: F401  (defines stepgraph::zero_centered_rms_norm)
from stepgraph.kernels.linear.projection_reference import ACTIVATIONS
from stepgraph.models.layers.linear import meta_parameter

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
    """An embedding table of `entries` rows, or this rank's shard of the rows."""

    def __init__(self, entries: int, size: int, embed_scale: float = 1.0) -> None:
        super().__init__()
        self.weight = meta_parameter(entries, size)
        self.embed_scale = embed_scale
        self.num_embeddings = entries  # of the whole table, also when it is sharded
        self.adapter: Any = None
        self.first_row = 0
        self.all_reduce_ranks: list[int] = []

    def forward(self, ids: Tensor) -> Tensor:
        local_ids = ids
        if self.all_reduce_ranks:
            local_ids = (ids - self.first_row).clamp(0, self.weight.shape[0] - 1)
        x = F.embedding(local_ids, self.weight)
        if self.embed_scale != 1:
            # The scale is rounded to the model's dtype, as it was in training.
            x = x * x.new_full((), self.embed_scale)
        if self.adapter is not None:
            x = self.adapter(local_ids, x)
        if not self.all_reduce_ranks:
            return x
        is_local = local_ids + self.first_row == ids
        x = torch.where(is_local[:, None], x, 0)
        return torch.ops.stepgraph.all_reduce(x, self.all_reduce_ranks)

    def keep_shard(self, first: int, count: int, ranks: list[int]) -> None:
        """Hold only `count` rows, from `first` on. The table is sharded across `ranks`."""
        self.weight = meta_parameter(count, self.weight.shape[1])
        self.first_row = first
        self.all_reduce_ranks = ranks


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = meta_parameter(size)
        self.size = size
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (self.size,), self.weight, self.eps)


class ZeroCenteredRMSNorm(RMSNorm):
    """An RMSNorm that multiplies by 1 + weight, in float32."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.stepgraph.zero_centered_rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.weight = meta_parameter(size) if affine else None
        self.bias = meta_parameter(size) if affine else None
        self.size = size
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.size,), self.weight, self.bias, self.eps)


def activation_name(name: str, field: str = "hidden_act") -> str:
    """The kernels' name for an activation. `field` is the config field, for the error message."""
    known = [*ACTIVATIONS, *_ALIASES]
    if name not in known:
        raise ValueError(
            f"activation {name!r} ({field}) is not supported; known: {', '.join(known)}"
        )
    return _ALIASES.get(name, name)


def activation(name: str, field: str = "hidden_act") -> Callable[[Tensor], Tensor]:
    return ACTIVATIONS[activation_name(name, field)]
