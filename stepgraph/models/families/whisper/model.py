"""Whisper: an encoder of one window of sound, and a decoder of text that attends to it."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import CUTTING, PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.whisper.spectrogram import HOP, LogMel
from stepgraph.models.layers.attention import Attention, CrossAttention, FullAttention, split_heads
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.linear import Linear, MergedLinear


class SelfAttention(nn.Module):
    def __init__(self, size: int, attention: Attention | FullAttention) -> None:
        super().__init__()
        self.qkv_proj = MergedLinear(size, {"q_proj": size, "k_proj": size, "v_proj": size}, True)
        self.attention, self.out_proj = attention, Linear(size, size, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        return self.out_proj(self.attention(query, key, value, batch))


class SourceAttention(nn.Module):
    def __init__(self, size: int, heads: int, length: int) -> None:
        super().__init__()
        self.q_proj, self.out_proj = Linear(size, size, bias=True), Linear(size, size, bias=True)
        self.kv_proj = MergedLinear(size, {"k_proj": size, "v_proj": size}, bias=True)
        self.attention = CrossAttention(heads, size // heads, length)

    def store(self, encoded: Tensor, batch: Batch, blocks: Tensor) -> None:
        self.attention.store(Linear.forward(self.kv_proj, encoded), batch, blocks)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query = split_heads(self.q_proj(x), self.attention.head_size)
        return self.out_proj(self.attention(query, batch))


class Layer(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        inner: int,
        attention: Attention | FullAttention,
        source: SourceAttention | None = None,
    ) -> None:
        super().__init__()
        size = config.d_model
        self.self_attn_layer_norm, self.self_attn = LayerNorm(size), SelfAttention(size, attention)
        self.encoder_attn_layer_norm = LayerNorm(size) if source else nn.Identity()
        self.encoder_attn, self.final_layer_norm = source, LayerNorm(size)
        self.fc1, self.fc2 = Linear(size, inner, bias=True), Linear(inner, size, bias=True)
        self.activation = activation(config.activation_function, "activation_function")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), batch)
        if self.encoder_attn is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), batch)
        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    """It is compiled as a model of its own, whose tokens are frames, given in `batch.hidden`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size, self.frames = config.d_model, config.max_source_positions
        self.samples, self.spectrogram = 2 * HOP * self.frames, LogMel(config.num_mel_bins)
        self.conv1 = nn.Conv1d(config.num_mel_bins, size, 3, device="meta")
        self.conv2 = nn.Conv1d(size, size, 3, stride=2, device="meta")
        self.embed_positions = Embedding(self.frames, size)
        head_size = size // config.encoder_attention_heads
        self.layers = nn.ModuleList(
            Layer(config, config.encoder_ffn_dim, FullAttention(head_size))
            for _ in range(config.encoder_layers)
        )
        self.layer_norm = LayerNorm(size)

    def embed(self, clips: Tensor) -> Tensor:
        """[clips, samples] to [clips * frames, size]."""
        x = self.spectrogram(clips).to(self.conv1.weight.dtype)
        x = F.gelu(_convolve(self.conv2, F.gelu(_convolve(self.conv1, x))))
        return (x + self.embed_positions.weight).flatten(0, 1)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = batch.hidden
        for layer in self.layers:
            x = layer(x, batch)
        return self.layer_norm(x)


def _convolve(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """As a product, which needs no cuDNN and keeps the layout: [clips, time, channels]."""
    windows = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, layer.stride[0]).flatten(2)
    return F.linear(windows, layer.weight.flatten(1), layer.bias)


class Whisper(CausalLM):
    modality = "audio"
    lacks = (
        *CUTTING, "runner", "speculative_config", "enable_lora", "enable_prompt_embeds",
        "kv_transfer_config", "batch_invariant",
    )  # fmt: skip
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
        size, heads = config.d_model, config.decoder_attention_heads
        self.embed_tokens = Embedding(config.vocab_size, size)
        self.embed_positions = Embedding(config.max_target_positions, size)
        self.layers = nn.ModuleList(
            Layer(
                config,
                config.decoder_ffn_dim,
                Attention(heads, heads, size // heads),
                SourceAttention(size, heads, config.max_source_positions),
            )
            for _ in range(config.decoder_layers)
        )
        self.layer_norm, self.encoder = LayerNorm(size), Encoder(config)
        self.lm_head = output_head(self.embed_tokens, config.get("tie_word_embeddings", True))

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(config)
        return ModelConfig(config.fields | {"max_position_embeddings": config.max_target_positions})

    def own_tensors(self, stored: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, own in super().own_tensors(stored, tensor):
            yield name, own
            if name.endswith("v_proj.bias"):  # keys have none, but share the product
                yield name.replace("v_proj", "k_proj"), torch.zeros_like(own)

    def store_encoder_output(self, encoded: Tensor, batch: Batch, blocks: Tensor) -> None:
        """Put each clip's keys and values, for all layers, into its line of `blocks`."""
        for module in self.layers.modules():
            if isinstance(module, SourceAttention):
                module.store(encoded, batch, blocks)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens) + self.embed_positions(batch.positions)
        for layer in self.layers:
            x = layer(x, batch)
        return self.layer_norm(x)
