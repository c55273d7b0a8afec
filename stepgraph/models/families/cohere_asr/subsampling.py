"""The convolutions that turn 8 mel frames into one frame of the conformer."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.models.layers.linear import Linear

SUBSAMPLING_FACTOR = 8


def group_mel_frames(spectrograms: list[Tensor]) -> Tensor:
    """The input of `Subsampling`: [num_frames, SUBSAMPLING_FACTOR * (num_mel_bins + 1)].

    A clip's last frame is padded. Each mel frame has one more bin, which is 1 unless it is padding.
    """
    flagged = [F.pad(x, (0, 1), value=1) for x in spectrograms]
    padded = [F.pad(x, (0, 0, 0, -len(x) % SUBSAMPLING_FACTOR)) for x in flagged]
    return torch.cat(padded).unflatten(0, (-1, SUBSAMPLING_FACTOR)).flatten(1)


class Subsampling(nn.Module):
    """Three convolutions that halve time and frequency. The last two are depthwise separable."""

    def __init__(self, num_mel_bins: int, channels: int, size: int) -> None:
        super().__init__()
        # The checkpoint's indices count the ReLUs too.
        self.layers = nn.ModuleDict(
            {
                "0": nn.Conv2d(1, channels, 3, device="meta"),
                "2": nn.Conv2d(channels, channels, 3, groups=channels, device="meta"),
                "3": Linear(channels, channels, bias=True, packable=False),
                "5": nn.Conv2d(channels, channels, 3, groups=channels, device="meta"),
                "6": Linear(channels, channels, bias=True, packable=False),
            }
        )
        num_bins = num_mel_bins // SUBSAMPLING_FACTOR
        self.linear = Linear(channels * num_bins, size, bias=True)

    def forward(self, grouped: Tensor, positions: Tensor) -> Tensor:
        """From the result of `group_mel_frames` to [num_frames, size]."""
        layers = self.layers
        # [num_frames, time, frequency, channels], where time is within a frame.
        x = torch.unflatten(grouped, 1, (SUBSAMPLING_FACTOR, -1, 1))
        is_audio = x[:, :, -1:] > 0
        x = F.relu(_convolve(layers["0"], x[:, :, :-1], positions))
        x = torch.where(is_audio[:, ::2], x, 0)
        x = F.relu(layers["3"](_convolve(layers["2"], x, positions)))
        x = torch.where(is_audio[:, ::4], x, 0)
        x = F.relu(layers["6"](_convolve(layers["5"], x, positions)))
        return self.linear(x[:, 0].mT.flatten(1))


def _convolve(layer: Any, x: Tensor, positions: Tensor) -> Tensor:
    """A 3x3 convolution with stride 2, of each channel by itself, as a sum that Inductor fuses.

    A frame also reads the last time step of the frame before it, if that is of the same clip.
    """
    num_frames, time, frequency, _ = x.shape
    previous = F.pad(x[:, -1:], (0, 0, 0, 0, 0, 0, 1, 0))[:num_frames]
    previous = torch.where(positions[:, None, None, None] > 0, previous, 0)
    padded = F.pad(torch.cat([previous, x], 1), (0, 0, 1, 0))
    y = layer.bias.float()
    for row, column in itertools.product(range(3), range(3)):
        inputs = padded[:, row : row + time - 1 : 2, column : column + frequency - 1 : 2]
        y = torch.addcmul(y, inputs, layer.weight[:, 0, row, column].float())
    return y.to(x.dtype)
