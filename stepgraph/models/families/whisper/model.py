"""Whisper: an encoder for one window of audio, and a text decoder with cross-attention to it."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.whisper import init_tokens
from stepgraph.models.families.whisper.spectrogram import (
    HOP_LENGTH,
    SAMPLE_RATE,
    LogMel,
    extractor_settings,
)
from stepgraph.models.layers.attention import Attention, CrossAttention, EncoderAttention
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.encoder_decoder import TransformerLayer
from stepgraph.models.layers.mel import host_silence
from stepgraph.models.speech_seq2seq import AudioEncoder, SpeechSeq2Seq


class Encoder(AudioEncoder):
    """It pads every clip with silence to the whole window."""

    sample_rate = SAMPLE_RATE

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.d_model
        self.input_size = size
        self.max_samples = 2 * HOP_LENGTH * config.max_source_positions  # conv2 has a stride of 2
        self.extractor_settings = extractor_settings(config.num_mel_bins, self.max_samples)
        self.spectrogram = LogMel(config.num_mel_bins)
        self.conv1 = nn.Conv1d(config.num_mel_bins, size, 3, device="meta")
        self.conv2 = nn.Conv1d(size, size, 3, stride=2, device="meta")
        self.embed_positions = Embedding(config.max_source_positions, size)
        head_dim = size // config.encoder_attention_heads
        ffn_activation = activation(config.activation_function, "activation_function")
        self.layers = nn.ModuleList(
            TransformerLayer(
                size, config.encoder_ffn_dim, ffn_activation, EncoderAttention(head_dim)
            )
            for _ in range(config.encoder_layers)
        )
        self.layer_norm = LayerNorm(size)

    def num_frames(self, num_samples: int) -> int:
        return self.embed_positions.num_embeddings

    def embed(self, clips: list[np.ndarray]) -> Tensor:
        weight = self.conv1.weight
        padded = host_silence((len(clips), self.max_samples), weight.device)
        for row, clip in zip(padded.numpy(), clips, strict=True):
            row[: len(clip)] = clip
        x = self.spectrogram(padded.to(weight.device, non_blocking=True)).to(weight.dtype)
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


class Whisper(SpeechSeq2Seq):
    """Its cross-attention always has a whole window of keys."""

    prefers_float16 = True
    context_precedes_start = True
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
            TransformerLayer(
                size,
                config.decoder_ffn_dim,
                activation(config.activation_function, "activation_function"),
                Attention(num_heads, num_heads, size // num_heads),
                CrossAttention(num_heads, size // num_heads, config.max_source_positions),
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

    @staticmethod
    def start_token(generation: dict[str, Any], config: ModelConfig) -> int:
        return init_tokens.start_token(generation, config)

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, weight in super().map_weights(checkpoint_name, tensor):
            yield name, weight
            if name.endswith("v_proj.bias"):
                # k_proj has no bias, but is merged with v_proj, so it gets one of zeros.
                yield name.replace("v_proj", "k_proj"), torch.zeros_like(weight)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens) + self.embed_positions(batch.positions)
        for layer in self.layers:
            x = layer(x, batch)
        return self.layer_norm(x)
