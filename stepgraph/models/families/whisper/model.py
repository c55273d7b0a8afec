"""Whisper: an encoder for one window of audio, and a text decoder with cross-attention to it."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.backbone import MODEL_PARALLEL_ARGUMENTS
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.whisper.spectrogram import HOP_LENGTH, LogMel
from stepgraph.models.layers.attention import (
    Attention,
    CrossAttention,
    EncoderAttention,
    split_heads,
)
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.linear import Linear, MergedLinear


class SelfAttention(nn.Module):
    def __init__(self, size: int, attention: Attention | EncoderAttention) -> None:
        super().__init__()
        parts = {"q_proj": size, "k_proj": size, "v_proj": size}
        self.qkv_proj = MergedLinear(size, parts, bias=True)
        self.attention = attention
        self.out_proj = Linear(size, size, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        return self.out_proj(self.attention(query, key, value, batch))


class EncoderDecoderAttention(nn.Module):
    """Cross-attention and its projections. `store` computes keys and values once for each clip."""

    def __init__(self, size: int, num_heads: int, encoder_length: int) -> None:
        super().__init__()
        self.q_proj = Linear(size, size, bias=True)
        self.out_proj = Linear(size, size, bias=True)
        self.kv_proj = MergedLinear(size, {"k_proj": size, "v_proj": size}, bias=True)
        self.attention = CrossAttention(num_heads, size // num_heads, encoder_length)

    def store(self, encoded: Tensor, batch: Batch, blocks: Tensor) -> None:
        # `Linear.forward` leaves keys and values in one tensor, which `MergedLinear` would split.
        self.attention.store(Linear.forward(self.kv_proj, encoded), batch, blocks)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query = split_heads(self.q_proj(x), self.attention.head_size)
        return self.out_proj(self.attention(query, batch))


class Layer(nn.Module):
    """A layer of the encoder, or with `encoder_attn` one of the decoder."""

    def __init__(
        self,
        config: ModelConfig,
        ffn_dim: int,
        attention: Attention | EncoderAttention,
        encoder_attn: EncoderDecoderAttention | None = None,
    ) -> None:
        super().__init__()
        size = config.d_model
        self.self_attn_layer_norm = LayerNorm(size)
        self.self_attn = SelfAttention(size, attention)
        self.encoder_attn_layer_norm = LayerNorm(size) if encoder_attn else nn.Identity()
        self.encoder_attn = encoder_attn
        self.final_layer_norm = LayerNorm(size)
        self.fc1 = Linear(size, ffn_dim, bias=True)
        self.fc2 = Linear(ffn_dim, size, bias=True)
        self.activation = activation(config.activation_function, "activation_function")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), batch)
        if self.encoder_attn is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), batch)
        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    """The audio encoder. It is compiled as a model of its own, whose tokens are frames.

    `forward` reads the result of `embed` from `batch.hidden`.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.d_model
        self.num_frames = config.max_source_positions
        self.num_samples = 2 * HOP_LENGTH * self.num_frames  # conv2 has a stride of 2
        self.spectrogram = LogMel(config.num_mel_bins)
        self.conv1 = nn.Conv1d(config.num_mel_bins, size, 3, device="meta")
        self.conv2 = nn.Conv1d(size, size, 3, stride=2, device="meta")
        self.embed_positions = Embedding(self.num_frames, size)
        head_dim = size // config.encoder_attention_heads
        self.layers = nn.ModuleList(
            Layer(config, config.encoder_ffn_dim, EncoderAttention(head_dim))
            for _ in range(config.encoder_layers)
        )
        self.layer_norm = LayerNorm(size)

    def embed(self, clips: Tensor) -> Tensor:
        """[num_clips, num_samples] to [num_clips * num_frames, d_model]."""
        x = self.spectrogram(clips).to(self.conv1.weight.dtype)
        x = F.gelu(_convolve(self.conv2, F.gelu(_convolve(self.conv1, x))))
        return (x + self.embed_positions.weight).flatten(0, 1)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = batch.hidden
        for layer in self.layers:
            x = layer(x, batch)
        return self.layer_norm(x)


def _convolve(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """Conv1d as a GEMM, which needs no cuDNN and keeps the layout [num_clips, time, channels]."""
    windows = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, layer.stride[0]).flatten(2)
    return F.linear(windows, layer.weight.flatten(1), layer.bias)


class Whisper(CausalLM):
    """The decoder. It also owns `encoder`, which runs before a request's first step."""

    modality = "audio"
    unsupported_arguments = (
        *MODEL_PARALLEL_ARGUMENTS,
        "runner",
        "speculative_config",
        "enable_lora",
        "enable_prompt_embeds",
        "kv_transfer_config",
        "batch_invariant",
    )
    defaults: ClassVar = {
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "encoder_layers": 4,
        "encoder_attention_heads": 6,
        "encoder_ffn_dim": 1536,
        "decoder_layers": 4,
        "decoder_attention_heads": 6,
        "decoder_ffn_dim": 1536,
        "activation_function": "gelu",
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "decoder_start_token_id": 50257,
        "suppress_tokens": None,
        "begin_suppress_tokens": None,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar = {
        "hidden_size": "d_model",
        "num_hidden_layers": "encoder_layers",
        "num_attention_heads": "encoder_attention_heads",
        "num_key_value_heads": "encoder_attention_heads",
    }
    # transformers never applies `scale_embedding`, so any value will do.
    supported: ClassVar = PLAIN_DECODER
    checkpoint_prefixes = ("model.", "decoder.")
    renames: ClassVar = {"proj_out.": "lm_head."}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.d_model
        num_heads = config.decoder_attention_heads
        self.embed_tokens = Embedding(config.vocab_size, size)
        self.embed_positions = Embedding(config.max_target_positions, size)
        self.layers = nn.ModuleList(
            Layer(
                config,
                config.decoder_ffn_dim,
                Attention(num_heads, num_heads, size // num_heads),
                EncoderDecoderAttention(size, num_heads, config.max_source_positions),
            )
            for _ in range(config.decoder_layers)
        )
        self.layer_norm = LayerNorm(size)
        self.encoder = Encoder(config)
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", True))

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(config)
        return ModelConfig(config.fields | {"max_position_embeddings": config.max_target_positions})

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, weight in super().map_weights(checkpoint_name, tensor):
            yield name, weight
            if name.endswith("v_proj.bias"):
                # k_proj has no bias, but is merged with v_proj, so it gets one of zeros.
                yield name.replace("v_proj", "k_proj"), torch.zeros_like(weight)

    def store_encoder_output(self, encoded: Tensor, batch: Batch, blocks: Tensor) -> None:
        """Fill every layer's cross-attention cache. `blocks` has a row of block ids per clip."""
        for module in self.layers.modules():
            if isinstance(module, EncoderDecoderAttention):
                module.store(encoded, batch, blocks)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens) + self.embed_positions(batch.positions)
        for layer in self.layers:
            x = layer(x, batch)
        return self.layer_norm(x)
