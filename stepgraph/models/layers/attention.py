"""The kinds of attention, and what each keeps in the paged cache."""

import math

import torch
from torch import Tensor, nn

from stepgraph.kernels.attention import ops
from stepgraph.kernels.attention.mla_reference import Latent
from stepgraph.kernels.attention.non_causal_reference import store_encoder_kv
from stepgraph.kernels.attention.paged_reference import NO_ROTATION
from stepgraph.kernels.batch import Batch, Scoring

MAX_HEAD_SIZE = 512


class CachedLayer(nn.Module):
    """Tells the engine what cache it needs: `cached_shape` a token, for `window` tokens or all."""

    def __init__(self, planes: int, heads: int, size: int, window: int = 0) -> None:
        super().__init__()
        self.cached_shape, self.window = (planes, heads, size), window
        self.cache_index = self.group = -1  # set when the engine is built


class Attention(CachedLayer):
    """Causal attention. With `softcap`, a score is softcap * tanh(score / softcap)."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> None:
        super().__init__(2, kv_heads, head_size, window or 0)
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
        if head_size > MAX_HEAD_SIZE:
            raise ValueError(f"head size {head_size} is above the limit of {MAX_HEAD_SIZE}")
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.scale = float(head_size**-0.5 if scale is None else scale)
        self.softcap = 0.0 if softcap in (None, math.inf) else float(softcap or 0)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads, head_size] each, to [tokens, heads * head_size]."""
        step = ops.layer_arguments(batch, self.cache_index, self.group)
        scoring = Scoring(self.scale, self.window, self.softcap)
        attend = torch.ops.stepgraph.attention  # a compiler pass may move a rotation into it
        return attend(query, key, value, *NO_ROTATION, *step, *scoring).flatten(1)


class LatentAttention(CachedLayer):
    """Causal attention whose cache holds one compressed vector a token, and its rotated end."""

    def __init__(self, rank: int, rotated_size: int, scale: float) -> None:
        super().__init__(1, 1, rank + rotated_size)
        if rank > MAX_HEAD_SIZE:
            raise ValueError(f"kv_lora_rank {rank} is above the limit of {MAX_HEAD_SIZE}")
        self.scale = scale

    def forward(self, query: Tensor, compressed: Tensor, latent: Latent, batch: Batch) -> Tensor:
        step = ops.layer_arguments(batch, self.cache_index, self.group)
        attend = torch.ops.stepgraph.latent_attention
        return attend(query, compressed, *latent, *step, self.scale).flatten(1)


class CrossAttention(CachedLayer):
    """From a decoder to the `length` entries that `store` has kept for its request."""

    def __init__(self, heads: int, head_size: int, length: int) -> None:
        super().__init__(2, heads, head_size)
        self.head_size, self.length, self.scale = head_size, length, head_size**-0.5

    def store(self, entries: Tensor, batch: Batch, blocks: Tensor) -> None:
        """`entries` has a line of keys and values for each token of each line of `blocks`."""
        entries = entries.view(len(blocks), self.length, *self.cached_shape)
        store_encoder_kv(entries, batch.caches[self.cache_index], blocks)

    def forward(self, query: Tensor, batch: Batch) -> Tensor:
        step = batch.caches[self.cache_index], batch.rows, batch.block_tables[self.group]
        attend = torch.ops.stepgraph.cross_attention
        return attend(query, *step, batch.platform, self.length, self.scale).flatten(1)


class FullAttention(nn.Module):
    """An encoder's: each token sees all of its row, which is whole in one step."""

    def __init__(self, head_size: int) -> None:
        super().__init__()
        self.head_size, self.scale = head_size, head_size**-0.5

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        step = batch.positions, batch.owners, batch.platform
        return torch.ops.stepgraph.full_attention(query, key, value, *step, self.scale).flatten(1)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, head_size))  # the method cannot be traced in a function mode
