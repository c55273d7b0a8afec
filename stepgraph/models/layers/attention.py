"""Attention layers: causal, MLA, cross-attention and non-causal."""

import math

import torch
from torch import Tensor, nn

from stepgraph.kernels.attention import ops  # noqa: F401  (registers the operations)
from stepgraph.kernels.attention.cache_spec import (
    CacheSpec,
    CrossAttentionSpec,
    FullAttentionSpec,
    MLASpec,
    SlidingWindowSpec,
)
from stepgraph.kernels.attention.calls import (
    AttentionCall,
    CrossAttentionCall,
    EncoderAttentionCall,
    MLACall,
    RelativeAttentionCall,
    layer_batch,
)
from stepgraph.kernels.attention.cross_reference import store_encoder_kv
from stepgraph.kernels.attention.kv_scales_reference import multiply, scale_mla_inputs
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.non_causal_reference import NO_MASK, EncoderMask
from stepgraph.kernels.attention.paged_reference import NO_ROPE
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.linear.quantize_reference import NO_QUANT
from stepgraph.kernels.op_arguments import pack

MAX_HEAD_DIM = 512


class CachedLayer(nn.Module):
    """A layer that uses the KV cache, and declares in `cache_spec` what it keeps there."""

    kv_scales: Tensor | None
    """[2] float32, from the checkpoint: an FP8 cache holds keys and values divided by these."""

    def __init__(self) -> None:
        super().__init__()
        # Both are set when the engine is built.
        self.cache_index = -1
        self.group = -1
        self.register_buffer("kv_scales", None, persistent=False)

    @property
    def cache_spec(self) -> CacheSpec:
        raise NotImplementedError


class Attention(CachedLayer):
    """Causal attention over the paged KV cache.

    `heads`, `kv_heads` and `head_size` are num_heads, num_kv_heads and head_dim. `window` is a
    sliding window. With `softcap`, an attention score becomes softcap * tanh(score / softcap).
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
        if head_size > MAX_HEAD_DIM:
            raise ValueError(f"head size {head_size} is above the limit of {MAX_HEAD_DIM}")
        self.num_heads = heads
        self.num_kv_heads = kv_heads
        self.head_size = head_size
        self.scale = float(head_size**-0.5 if scale is None else scale)
        self.softcap = 0.0 if softcap is None or softcap == math.inf else float(softcap)
        self.window = window or 0

    @property
    def cache_spec(self) -> CacheSpec:
        if self.window:
            return SlidingWindowSpec(self.num_kv_heads, self.head_size, self.window)
        return FullAttentionSpec(self.num_kv_heads, self.head_size)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, sinks: Tensor | None = None
    ) -> Tensor:
        """From [num_tokens, num_(kv_)heads, head_dim] to [num_tokens, num_heads * head_dim].

        `sinks` is [num_heads]: attention sinks, whose exp is added to each softmax's denominator.
        """
        if sinks is not None and sinks.shape != (query.shape[1],):
            raise ValueError(
                f"attention has {query.shape[1]} heads, and sinks of shape {list(sinks.shape)}"
            )
        return self.attend(query, key, value, batch, sinks)

    def attend(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Without a key and a value, it reads those that an earlier call in the step has stored."""
        call = AttentionCall(
            query=query,
            key=key,
            value=value,
            rope=NO_ROPE,
            layer=layer_batch(batch, self.cache_index, self.group),
            scoring=ScoreParams(self.scale, self.window, self.softcap),
            kv_scales=self.kv_scales,
            output_quant=NO_QUANT,
            gate=None,
            sinks=sinks,
        )
        return torch.ops.stepgraph.attention(*pack(call)).flatten(1)


class SharedKVAttention(nn.Module):
    """Attention that stores nothing, and reads the KV cache of `source`, an earlier layer.

    It has that layer's heads, scale, window and soft cap, and only its queries are its own.
    """

    source: Attention

    def __init__(self, source: Attention) -> None:
        super().__init__()
        vars(self)["source"] = source  # as a child, it would be listed under two names
        self.head_size = source.head_size

    def forward(self, query: Tensor, batch: Batch) -> Tensor:
        """From [num_tokens, num_heads, head_dim] to [num_tokens, num_heads * head_dim]."""
        source = self.source
        if source.cache_index < 0:
            raise ValueError("a layer reads the KV cache of a layer that this rank does not hold")
        if query.shape[1:] != (source.num_heads, source.head_size):
            raise ValueError(
                f"a layer that shares a KV cache needs {source.num_heads} heads of "
                f"{source.head_size}, as its source has, and not {list(query.shape[1:])}"
            )
        return source.attend(query, None, None, batch)


class MLAAttention(CachedLayer):
    """MLA: causal attention that caches one compressed KV vector and one RoPE key per token."""

    def __init__(self, num_heads: int, kv_lora_rank: int, rope_dim: int, scale: float) -> None:
        super().__init__()
        if kv_lora_rank > MAX_HEAD_DIM:
            raise ValueError(f"kv_lora_rank {kv_lora_rank} is above the limit of {MAX_HEAD_DIM}")
        self.num_heads = num_heads
        self.latent_dim = kv_lora_rank + rope_dim
        self.scale = scale

    @property
    def cache_spec(self) -> CacheSpec:
        return MLASpec(self.latent_dim)

    def forward(self, query: Tensor, compressed: Tensor, latent: MLAParams, batch: Batch) -> Tensor:
        if self.kv_scales is not None:
            query, compressed, latent = scale_mla_inputs(
                query, compressed, latent, self.kv_scales[0]
            )
        call = MLACall(
            query=query,
            compressed=compressed,
            mla=latent,
            layer=layer_batch(batch, self.cache_index, self.group),
            scale=self.scale,
        )
        output = torch.ops.stepgraph.latent_attention(*pack(call)).flatten(1)
        return output if self.kv_scales is None else multiply(output, self.kv_scales[0])


class CrossAttention(CachedLayer):
    """Attends to a request's encoder tokens, which are in the cross-attention cache.

    Every request has `length` of them or, if `is_varlen`, at most so many.
    """

    def __init__(self, num_heads: int, head_dim: int, length: int, is_varlen: bool = False) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.head_size = head_dim
        self.length = length
        self.is_varlen = is_varlen
        self.scale = head_dim**-0.5

    @property
    def cache_spec(self) -> CacheSpec:
        return CrossAttentionSpec(self.num_heads, self.head_size, self.length)

    def store(self, kv: Tensor, batch: Batch, blocks: Tensor, offsets: Tensor) -> None:
        """Write `kv` [num_tokens, 2 * hidden_size] to each token's offset in its block."""
        kv = kv.view(len(blocks), *self.cache_spec.token_shape)
        if self.kv_scales is not None:
            kv = multiply(kv, self.kv_scales.reciprocal()[:, None, None])
        store_encoder_kv(kv, batch.caches[self.cache_index], blocks, offsets)

    def forward(self, query: Tensor, batch: Batch) -> Tensor:
        if self.kv_scales is not None:
            query = multiply(query, self.kv_scales[0])
        call = CrossAttentionCall(
            query=query,
            cache=batch.caches[self.cache_index],
            rows=batch.rows,
            block_table=batch.block_tables[self.group],
            platform=batch.platform,
            num_encoder_tokens=self.length,
            scale=self.scale,
            encoder_lens=batch.encoder_lens if self.is_varlen else None,
        )
        output = torch.ops.stepgraph.cross_attention(*call).flatten(1)
        return output if self.kv_scales is None else multiply(output, self.kv_scales[1])


class RelativeAttention(nn.Module):
    """An encoder's attention with relative positions, over rows of at most `max_len` tokens."""

    def __init__(self, head_dim: int, max_len: int) -> None:
        super().__init__()
        self.head_size = head_dim
        self.max_len = max_len
        self.scale = head_dim**-0.5

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, position_scores: Tensor, batch: Batch
    ) -> Tensor:
        """Query i's product with key j gains `position_scores[head, i, max_len - 1 + j - i]`."""
        call = RelativeAttentionCall(
            query=query,
            key=key,
            value=value,
            position_scores=position_scores,
            rows=batch.rows,
            platform=batch.platform,
            max_len=self.max_len,
            scale=self.scale,
        )
        return torch.ops.stepgraph.relative_attention(*call).flatten(1)


class EncoderAttention(nn.Module):
    """Non-causal attention, for encoders. A sequence runs in one step, so nothing is cached."""

    def __init__(self, head_dim: int, rows_are_images: bool = False) -> None:
        super().__init__()
        self.rows_are_images = rows_are_images
        self.head_size = head_dim
        self.scale = head_dim**-0.5

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, mask: EncoderMask = NO_MASK
    ) -> Tensor:
        call = EncoderAttentionCall(
            query=query,
            key=key,
            value=value,
            positions=batch.positions,
            owners=batch.owners,
            platform=batch.platform,
            scale=self.scale,
            mask=mask,
            rows_are_images=self.rows_are_images,
        )
        return torch.ops.stepgraph.full_attention(*pack(call)).flatten(1)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    """From [..., num_heads * head_dim] to [..., num_heads, head_dim]. `head_size` is head_dim."""
    # Dynamo cannot trace the `unflatten` method under a torch function mode.
    return torch.unflatten(x, -1, (-1, head_size))
