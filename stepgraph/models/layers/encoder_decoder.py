"""The original Transformer's layers, with biases, and a LayerNorm before each sublayer."""

from collections.abc import Callable

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.layers.attention import (
    Attention,
    CrossAttention,
    EncoderAttention,
    split_heads,
)
from stepgraph.models.layers.basic import LayerNorm
from stepgraph.models.layers.linear import Linear, MergedLinear


class SelfAttention(nn.Module):
    def __init__(
        self, size: int, attention: Attention | EncoderAttention, bias: bool = True
    ) -> None:
        super().__init__()
        parts = {"q_proj": size, "k_proj": size, "v_proj": size}
        self.qkv_proj = MergedLinear(size, parts, bias=bias)
        self.attention = attention
        self.out_proj = Linear(size, size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        return self.out_proj(self.attention(query, key, value, batch))


class EncoderDecoderAttention(nn.Module):
    """Cross-attention and its projections. `store` computes keys and values once for each clip."""

    def __init__(self, size: int, attention: CrossAttention) -> None:
        super().__init__()
        self.q_proj = Linear(size, size, bias=True)
        self.out_proj = Linear(size, size, bias=True)
        self.kv_proj = MergedLinear(size, {"k_proj": size, "v_proj": size}, bias=True)
        self.attention = attention

    def store(self, encoded: Tensor, batch: Batch, blocks: Tensor, offsets: Tensor) -> None:
        """`encoded` may end with padding, which has no entry in `blocks`."""
        # `Linear.forward` leaves keys and values in one tensor, which `MergedLinear` would split.
        kv = Linear.forward(self.kv_proj, encoded)
        self.attention.store(kv[: len(blocks)], batch, blocks, offsets)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query = split_heads(self.q_proj(x), self.attention.head_size)
        return self.out_proj(self.attention(query, batch))


class TransformerLayer(nn.Module):
    """A layer of an encoder, or with `cross_attention` one of a decoder."""

    def __init__(
        self,
        size: int,
        ffn_dim: int,
        activation: Callable[[Tensor], Tensor],
        attention: Attention | EncoderAttention,
        cross_attention: CrossAttention | None = None,
    ) -> None:
        super().__init__()
        self.self_attn_layer_norm = LayerNorm(size)
        self.self_attn = SelfAttention(size, attention)
        self.encoder_attn_layer_norm = LayerNorm(size) if cross_attention else nn.Identity()
        self.encoder_attn = (
            EncoderDecoderAttention(size, cross_attention) if cross_attention else None
        )
        self.final_layer_norm = LayerNorm(size)
        self.fc1 = Linear(size, ffn_dim, bias=True)
        self.fc2 = Linear(ffn_dim, size, bias=True)
        self.activation = activation

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), batch)
        if self.encoder_attn is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), batch)
        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))
