"""The layers that models are built from. Weights start on the meta device, and loading fills them.

Activations have no batch dimension: the tokens of all requests lie end to end.
"""

import functools
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels import ops
from stepgraph.kernels.batch import Batch

MAX_HEAD_SIZE = 512


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    """`transposed` says that the checkpoint holds the weight as [inputs, outputs]."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, transposed: bool = False
    ) -> None:
        super().__init__()
        self.weight = _weight(outputs, inputs)
        self.bias = _weight(outputs) if bias else None
        self.transposed = transposed

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class MergedLinear(Linear):
    """Several of the checkpoint's projections of one input, run as one product.

    `parts` maps their names, which stand beside this layer's own, to their output sizes.
    """

    def __init__(self, inputs: int, parts: Mapping[str, int], bias: bool = False) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = dict(parts)
        self.sizes = list(parts.values())

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(x).split(self.sizes, dim=-1)


class Embedding(nn.Module):
    def __init__(self, entries: int, size: int) -> None:
        super().__init__()
        self.weight = _weight(entries, size)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = _weight(size)
        self.size, self.eps = size, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (self.size,), self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.weight = _weight(size) if affine else None
        self.bias = _weight(size) if affine else None
        self.size, self.eps = size, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.size,), self.weight, self.bias, self.eps)


class Attention(nn.Module):
    """Causal attention over the paged cache. Its sizes tell the engine what cache it needs."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
        if head_size > MAX_HEAD_SIZE:
            raise ValueError(f"head size {head_size} is above the limit of {MAX_HEAD_SIZE}")
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.scale = head_size**-0.5 if scale is None else scale
        self.window = window or 0
        self.cache_index = -1  # set when the model is built

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads, head_size] each, to [tokens, heads * head_size]."""
        cache = batch.caches[self.cache_index]
        return ops.attention(query, key, value, cache, batch, self.scale, self.window).flatten(1)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size))


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation {name!r} is not supported; known: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class CausalLM(nn.Module):
    """A decoder, built from a `ModelConfig`, whose modules have the checkpoint's names.

    `forward(tokens, batch)` returns hidden states [tokens, size], which `logits` projects.
    """

    lm_head: Linear

    checkpoint_prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    """Dropped, in this order, from the front of a checkpoint's names where they stand."""
    ignored_weights: ClassVar[tuple[str, ...]] = ()
    """Endings of names that some checkpoints hold and the model has no use for."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of `hidden` into `out` [rows, vocab_size]."""
        if self.lm_head.bias is None:
            torch.mm(hidden, self.lm_head.weight.t(), out=out)
        else:
            torch.addmm(self.lm_head.bias, hidden, self.lm_head.weight.t(), out=out)


def output_head(embedding: Embedding, tied: bool) -> Linear:
    vocab_size, size = embedding.weight.shape
    head = Linear(size, vocab_size)
    if tied:
        head.weight = embedding.weight
    return head
