"""What the speech models' spectrograms share."""

import torch
from torch import Tensor


def mel_filters(sample_rate: int, fft_size: int, num_mel_bins: int) -> Tensor:
    """Slaney's filter bank, [1 + fft_size // 2, num_mel_bins] in float32."""
    from transformers.audio_utils import mel_filter_bank  # takes seconds

    filters = mel_filter_bank(
        num_frequency_bins=1 + fft_size // 2,
        num_mel_filters=num_mel_bins,
        min_frequency=0.0,
        max_frequency=sample_rate / 2,
        sampling_rate=sample_rate,
        norm="slaney",
        mel_scale="slaney",
    )
    return torch.from_numpy(filters).float()


def host_silence(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Samples to fill on the host, pinned if they will be copied to a GPU."""
    samples = torch.empty(
        shape, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda"
    )
    samples.numpy().fill(0)  # torch would wake its thread pool
    return samples
