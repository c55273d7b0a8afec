"""Whisper's log-mel spectrogram: what transformers' feature extractor computes, on the device."""

from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.models.layers.mel import mel_filters

SAMPLE_RATE = 16000
FFT_SIZE = 400
HOP_LENGTH = 160
_DYNAMIC_RANGE = 8.0
"""In log10 of power. Anything further below a clip's loudest point is clamped."""


class LogMel(nn.Module):
    """Owns the mel filter bank and the STFT window."""

    filters: Tensor  # [1 + FFT_SIZE // 2, num_mel_bins]
    window: Tensor  # [FFT_SIZE]

    def __init__(self, num_mel_bins: int) -> None:
        super().__init__()
        filters = mel_filters(SAMPLE_RATE, FFT_SIZE, num_mel_bins)
        self.register_buffer("filters", filters, persistent=False)
        window = torch.hann_window(FFT_SIZE, dtype=torch.float32)
        self.register_buffer("window", window, persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        """[num_clips, num_samples] to float32 [num_clips, num_frames, num_mel_bins]."""
        spectra = torch.stft(clips, FFT_SIZE, HOP_LENGTH, window=self.window, return_complex=True)
        power = torch.view_as_real(spectra.mT[:, :-1]).square().sum(-1)
        levels = (power @ self.filters).clamp(min=1e-10).log10()
        return levels.maximum(levels.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE) / 4 + 1


def extractor_settings(num_mel_bins: int, num_samples: int) -> dict[str, Any]:
    """Those with which transformers' extractor gives what `LogMel` gives."""
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": num_mel_bins,
        "chunk_length": num_samples / SAMPLE_RATE,
        "sampling_rate": SAMPLE_RATE,
        "n_fft": FFT_SIZE,
        "hop_length": HOP_LENGTH,
        "dither": 0,
        "padding_value": 0,
        "padding_side": "right",
    }
