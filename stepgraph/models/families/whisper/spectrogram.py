"""Whisper's log-mel spectrogram: what transformers' feature extractor computes, on the device."""

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.models.loading.checkpoint import Checkpoint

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
        from transformers.audio_utils import mel_filter_bank  # takes seconds

        super().__init__()
        filters = mel_filter_bank(
            num_frequency_bins=1 + FFT_SIZE // 2,
            num_mel_filters=num_mel_bins,
            min_frequency=0.0,
            max_frequency=SAMPLE_RATE / 2,
            sampling_rate=SAMPLE_RATE,
            norm="slaney",
            mel_scale="slaney",
        )
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)
        window = torch.hann_window(FFT_SIZE, dtype=torch.float32)
        self.register_buffer("window", window, persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        """[num_clips, num_samples] to float32 [num_clips, num_frames, num_mel_bins]."""
        spectra = torch.stft(clips, FFT_SIZE, HOP_LENGTH, window=self.window, return_complex=True)
        power = torch.view_as_real(spectra.mT[:, :-1]).square().sum(-1)
        levels = (power @ self.filters).clamp(min=1e-10).log10()
        return levels.maximum(levels.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE) / 4 + 1


def check_feature_extractor(checkpoint: Checkpoint, num_mel_bins: int, num_samples: int) -> None:
    """Refuse settings with which transformers' extractor would not give what `LogMel` gives."""
    # transformers 5 nests them in the processor's file, and reads that first.
    filename = "processor_config.json"
    has_processor = checkpoint.find(filename, required_offline=False)
    processor = checkpoint.read_json(filename) if has_processor else {}
    stated = processor.get("feature_extractor", processor.get("audio_processor"))
    if stated is None:
        filename = "preprocessor_config.json"
        stated = checkpoint.read_json(filename) or {}
    stated = checks.mapping(f"the feature extractor in {filename}", stated)
    supported = {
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
    for name, value in supported.items():
        if stated.get(name, value) != value:
            checks.refuse(f"{name} in {filename}", repr(value), stated[name])
