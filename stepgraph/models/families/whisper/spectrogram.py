"""What Whisper hears. transformers' extractor gives the same, but by way of the host."""

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.models.loading.checkpoint import Checkpoint

RATE, FFT_SIZE, HOP = 16000, 400, 160
_DECADES = 8.0
"""Kept below a clip's loudest point."""


class LogMel(nn.Module):
    filters: Tensor
    window: Tensor

    def __init__(self, bins: int) -> None:
        from transformers.audio_utils import mel_filter_bank  # takes seconds

        super().__init__()
        filters = mel_filter_bank(1 + FFT_SIZE // 2, bins, 0.0, RATE / 2, RATE, "slaney", "slaney")
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)
        window = torch.hann_window(FFT_SIZE, dtype=torch.float32)
        self.register_buffer("window", window, persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        """[clips, samples] to [clips, samples / HOP, bins], in float32."""
        spectra = torch.stft(clips, FFT_SIZE, HOP, window=self.window, return_complex=True)
        power = torch.view_as_real(spectra.mT[:, :-1]).square().sum(-1)
        levels = (power @ self.filters).clamp(min=1e-10).log10()
        return levels.maximum(levels.amax((1, 2), keepdim=True) - _DECADES) / 4 + 1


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
        "chunk_length": num_samples / RATE,
        "sampling_rate": RATE,
        "n_fft": FFT_SIZE,
        "hop_length": HOP,
        "dither": 0,
        "padding_value": 0,
        "padding_side": "right",
    }
    for name, value in supported.items():
        if stated.get(name, value) != value:
            checks.refuse(f"{name} in {filename}", repr(value), stated[name])
