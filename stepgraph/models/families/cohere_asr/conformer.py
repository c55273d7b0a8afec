"""Cohere ASR's encoder, a Fast Conformer. Its clips lie end to end, each with its own length."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels import depthwise_conv  # noqa: F401  (defines the operation)
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import cdiv, round_up
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.cohere_asr.config import max_samples
from stepgraph.models.families.cohere_asr.spectrogram import (
    SAMPLE_RATE,
    NormalizedLogMel,
    extractor_settings,
    num_mel_frames,
)
from stepgraph.models.families.cohere_asr.subsampling import (
    SUBSAMPLING_FACTOR,
    Subsampling,
    group_mel_frames,
)
from stepgraph.models.layers.attention import RelativeAttention, split_heads
from stepgraph.models.layers.basic import LayerNorm, activation
from stepgraph.models.layers.linear import Linear, MergedLinear, meta_float32, meta_parameter
from stepgraph.models.speech_seq2seq import AudioEncoder

_BATCH_NORM_EPS = 1e-5
_MAX_WAVELENGTH = 10000.0


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.linear1 = Linear(config.hidden_size, config.intermediate_size, config.attention_bias)
        self.linear2 = Linear(config.intermediate_size, config.hidden_size, config.attention_bias)
        self.activation = activation(config.hidden_act)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.activation(self.linear1(x)))


class RelativeSelfAttention(nn.Module):
    """Transformer-XL's attention: a score is one term for content, and one for distance."""

    def __init__(self, config: ModelConfig, max_frames: int) -> None:
        super().__init__()
        size = config.hidden_size
        num_heads = config.num_attention_heads
        parts = {"q_proj": size, "k_proj": size, "v_proj": size}
        self.qkv_proj = MergedLinear(size, parts, config.attention_bias)
        self.relative_k_proj = Linear(size, size, packable=False)
        self.bias_u = meta_parameter(num_heads, size // num_heads)
        self.bias_v = meta_parameter(num_heads, size // num_heads)
        self.attention = RelativeAttention(size // num_heads, max_frames)
        self.out_proj = Linear(size, size, config.attention_bias)

    def forward(self, x: Tensor, sinusoids: Tensor, batch: Batch) -> Tensor:
        head_dim = self.attention.head_size
        query, key, value = (split_heads(y, head_dim) for y in self.qkv_proj(x))
        relative_keys = split_heads(self.relative_k_proj(sinusoids), head_dim)
        position_query = (query + self.bias_v).transpose(0, 1)
        position_scores = torch.bmm(position_query, relative_keys.permute(1, 2, 0))
        attended = self.attention(query + self.bias_u, key, value, position_scores, batch)
        return self.out_proj(attended)


class BatchNorm(nn.Module):
    """Batch norm with the checkpoint's running statistics, which stay in float32."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = meta_parameter(size)
        self.bias = meta_parameter(size)
        self.register_buffer("running_mean", meta_float32(size))
        self.register_buffer("running_var", meta_float32(size))

    def forward(self, x: Tensor) -> Tensor:
        scale = self.weight * torch.rsqrt(self.running_var + _BATCH_NORM_EPS)
        return (x - self.running_mean) * scale + self.bias


class DepthwiseConv(nn.Module):
    """Its result is float32."""

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__()
        self.weight = meta_parameter(width, channels)
        self.bias = meta_parameter(channels) if bias else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = torch.ops.stepgraph.depthwise_conv(x, self.weight, batch.owners)
        return y if self.bias is None else y + self.bias


class Convolution(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        bias = config.convolution_bias
        self.pointwise_conv1 = Linear(size, 2 * size, bias)
        self.depthwise_conv = DepthwiseConv(size, config.conv_kernel_size, bias)
        self.norm = BatchNorm(size)
        self.activation = activation(config.hidden_act)
        self.pointwise_conv2 = Linear(size, size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.depthwise_conv(F.glu(self.pointwise_conv1(x)), batch)
        return self.pointwise_conv2(self.activation(self.norm(y)).to(x.dtype))


class ConformerLayer(nn.Module):
    def __init__(self, config: ModelConfig, max_frames: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.norm_feed_forward1 = LayerNorm(size)
        self.feed_forward1 = FeedForward(config)
        self.norm_self_att = LayerNorm(size)
        self.self_attn = RelativeSelfAttention(config, max_frames)
        self.norm_conv = LayerNorm(size)
        self.conv = Convolution(config)
        self.norm_feed_forward2 = LayerNorm(size)
        self.feed_forward2 = FeedForward(config)
        self.norm_out = LayerNorm(size)

    def forward(self, x: Tensor, sinusoids: Tensor, batch: Batch) -> Tensor:
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        x = x + self.self_attn(self.norm_self_att(x), sinusoids, batch)
        x = x + self.conv(self.norm_conv(x), batch)
        x = x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x))
        return self.norm_out(x)


class Conformer(AudioEncoder):
    """It ends with the projection to the decoder's width."""

    full_clips_per_batch = 16  # with fewer, the GPU waits for the host to launch 48 blocks
    sample_rate = SAMPLE_RATE
    sinusoids: Tensor  # [num_distances, hidden_size]

    def __init__(self, decoder_config: ModelConfig) -> None:
        super().__init__()
        config = ModelConfig(decoder_config.encoder_config)
        size = config.hidden_size
        num_mel_bins = config.num_mel_bins
        self.max_samples = max_samples(decoder_config)
        self.input_size = SUBSAMPLING_FACTOR * (num_mel_bins + 1)
        self.extractor_settings = extractor_settings(num_mel_bins, decoder_config.max_audio_clip_s)
        self.spectrogram = NormalizedLogMel(num_mel_bins)
        self.subsampling = Subsampling(num_mel_bins, config.subsampling_conv_channels, size)
        self.input_scale = size**0.5 if config.scale_input else 1.0
        self.register_buffer("sinusoids", _sinusoids(self.max_frames, size), persistent=False)
        self.layers = nn.ModuleList(
            ConformerLayer(config, self.max_frames) for _ in range(config.num_hidden_layers)
        )
        self.proj = Linear(size, decoder_config.hidden_size, bias=True)

    def num_frames(self, num_samples: int) -> int:
        return cdiv(num_mel_frames(num_samples), SUBSAMPLING_FACTOR)

    def embed(self, clips: list[np.ndarray]) -> Tensor:
        assert self.proj.bias is not None
        return group_mel_frames(self.spectrogram(clips)).to(self.proj.bias.dtype)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.subsampling(batch.hidden, batch.positions) * self.input_scale
        sinusoids = self.sinusoids.to(x.dtype)
        for layer in self.layers:
            x = layer(x, sinusoids, batch)
        return self.proj(x)


def _sinusoids(max_frames: int, size: int) -> Tensor:
    """A row for each distance, in the order of `RelativeAttention`'s position scores."""
    num_distances = round_up(2 * max_frames - 1, 16)  # aligned, for the GEMM
    distances = max_frames - 1 - torch.arange(num_distances, dtype=torch.float32)
    frequencies = 1 / _MAX_WAVELENGTH ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    angles = distances[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
