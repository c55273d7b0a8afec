"""Cohere ASR's log-mel spectrogram: what transformers' feature extractor computes."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.models.layers.mel import host_silence, mel_filters

SAMPLE_RATE = 16000
_FFT_SIZE = 512
_WINDOW_LENGTH = 400
_HOP_LENGTH = 160
_DITHER = 1e-5
_PREEMPHASIS = 0.97
_MIN_POWER = 2**-24
_STD_EPS = 1e-5
_MIN_SAMPLES = 2 * _HOP_LENGTH
"""A standard deviation needs two frames, so a shorter clip is extended with silence."""
_GAP = cdiv(_FFT_SIZE // 2, _HOP_LENGTH)
"""Hops of silence between two clips, so that no window covers both."""
_MAX_THREADS = 8


def num_mel_frames(num_samples: int) -> int:
    return max(num_samples, _MIN_SAMPLES) // _HOP_LENGTH


def extractor_settings(num_mel_bins: int, max_seconds: float) -> dict[str, Any]:
    """Those with which transformers' extractor gives what `NormalizedLogMel` gives."""
    return {
        "feature_extractor_type": "CohereAsrFeatureExtractor",
        "feature_size": num_mel_bins,
        "max_audio_clip_s": max_seconds,
        "sampling_rate": SAMPLE_RATE,
        "n_fft": _FFT_SIZE,
        "win_length": _WINDOW_LENGTH,
        "hop_length": _HOP_LENGTH,
        "dither": _DITHER,
        "preemphasis": _PREEMPHASIS,
        "padding_side": "right",
        # NeMo's names, which the published checkpoint has.
        "n_window_size": _WINDOW_LENGTH,
        "n_window_stride": _HOP_LENGTH,
        "normalize": "per_feature",
    }


class NormalizedLogMel(nn.Module):
    """Owns the mel filter bank and the STFT window."""

    filters: Tensor  # [1 + _FFT_SIZE // 2, num_mel_bins]
    window: Tensor  # [_WINDOW_LENGTH]

    def __init__(self, num_mel_bins: int) -> None:
        super().__init__()
        filters = mel_filters(SAMPLE_RATE, _FFT_SIZE, num_mel_bins)
        self.register_buffer("filters", filters, persistent=False)
        window = torch.hann_window(_WINDOW_LENGTH, periodic=False, dtype=torch.float32)
        self.register_buffer("window", window, persistent=False)

    def forward(self, clips: list[np.ndarray]) -> list[Tensor]:
        """For each clip float32 [num_mel_frames, num_mel_bins]. Each bin has mean 0 and std 1."""
        samples, first_frames = self._join(clips)
        spectra = torch.stft(
            samples,
            _FFT_SIZE,
            _HOP_LENGTH,
            _WINDOW_LENGTH,
            self.window,
            pad_mode="constant",
            return_complex=True,
        )
        power = torch.view_as_real(spectra.mT).square().sum(-1)
        all_levels = (power @ self.filters + _MIN_POWER).log()

        normalized = []
        for clip, first in zip(clips, first_frames, strict=True):
            levels = all_levels[first : first + num_mel_frames(len(clip))]
            std, mean = torch.std_mean(levels, 0)
            normalized.append((levels - mean) / (std + _STD_EPS))
        return normalized

    def _join(self, clips: list[np.ndarray]) -> tuple[Tensor, list[int]]:
        """One signal on the device, and the frame at which each clip starts in it."""
        spans = [num_mel_frames(len(clip)) + 1 + _GAP for clip in clips]
        *first_frames, num_frames = itertools.accumulate(spans, initial=0)
        # cuFFT makes a plan for each length.
        signal = host_silence((next_power_of_2(num_frames) * _HOP_LENGTH,), self.window.device)
        outs = [signal.numpy()[first * _HOP_LENGTH :] for first in first_frames]
        # On one core, a clip's noise takes as long as its encoding does on a GPU.
        with ThreadPoolExecutor(_MAX_THREADS) as pool:
            list(pool.map(_dither_and_preemphasize, clips, outs))
        return signal.to(self.window.device, non_blocking=True), first_frames


def _dither_and_preemphasize(clip: np.ndarray, out: np.ndarray) -> None:
    """transformers samples the noise on the CPU, seeded by the clip's length."""
    length = max(len(clip), _MIN_SAMPLES)
    generator = torch.Generator("cpu").manual_seed(length)
    samples = torch.randn(length, generator=generator, dtype=torch.float32, device="cpu").numpy()
    samples *= _DITHER
    samples[: len(clip)] += clip
    out[0] = samples[0]
    np.subtract(samples[1:], _PREEMPHASIS * samples[:-1], out=out[1:length])
