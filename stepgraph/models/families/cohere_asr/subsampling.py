"""The convolutions that turn 8 mel frames into one frame of the conformer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.models.layers.linear import Linear, meta_parameter

SUBSAMPLING_FACTOR = 8


def group_mel_frames(spectrograms: list[Tensor]) -> Tensor:
    """The input of `Subsampling`: [num_frames, SUBSAMPLING_FACTOR * (num_mel_bins + 1)].

    A clip's last frame is padded. Each mel frame has one more bin, which is 1 unless it is padding.
    """
    flagged = [F.pad(x, (0, 1), value=1) for x in spectrograms]
    padded = [F.pad(x, (0, 0, 0, -len(x) % SUBSAMPLING_FACTOR)) for x in flagged]
    return torch.cat(padded).unflatten(0, (-1, SUBSAMPLING_FACTOR)).flatten(1)


class StridedConv(nn.Module):
    """A depthwise 3x3 convolution with stride 2, as a sum that Inductor fuses.

    It takes [num_frames, time, frequency, channels or 1], where time is within a frame.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = meta_parameter(3 * 3, channels)
        self.bias = meta_parameter(channels)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        centers = x[:, ::2]
        later = x[:, 1::2]
        # The step before a frame's first center is the last of the frame before, if of that clip.
        carried = F.pad(later[:, -1:], (0, 0, 0, 0, 0, 0, 1, 0))[: x.shape[0]]
        carried = torch.where(positions[:, None, None, None] > 0, carried, 0)
        is_first = torch.arange(later.shape[1], device=x.device)[:, None, None] == 0
        earlier = torch.where(is_first, carried, F.pad(later, (0, 0, 0, 0, 1, 0))[:, :-1])

        y = self.bias.float()
        for row, step in enumerate((earlier, centers, later)):
            padded = F.pad(step, (0, 0, 1, 0))
            for column in range(3):
                inputs = padded[:, :, column : column + x.shape[2] - 1 : 2]
                y = torch.addcmul(y, inputs, self.weight[3 * row + column].float())
        return y.to(x.dtype)


class Subsampling(nn.Module):
    """Three convolutions that halve time and frequency. The last two are depthwise separable."""

    def __init__(self, num_mel_bins: int, channels: int, size: int) -> None:
        super().__init__()
        # The checkpoint's indices count the ReLUs too.
        self.layers = nn.ModuleDict(
            {
                "0": StridedConv(channels),
                "2": StridedConv(channels),
                "3": Linear(channels, channels, bias=True, packable=False),
                "5": StridedConv(channels),
                "6": Linear(channels, channels, bias=True, packable=False),
            }
        )
        num_bins = num_mel_bins // SUBSAMPLING_FACTOR
        self.linear = Linear(channels * num_bins, size, bias=True)

    def forward(self, grouped: Tensor, positions: Tensor) -> Tensor:
        """From the result of `group_mel_frames` to [num_frames, size]."""
        layers = self.layers
        x = torch.unflatten(grouped, 1, (SUBSAMPLING_FACTOR, -1, 1))
        is_audio = x[:, :, -1:] > 0
        x = F.relu(layers["0"](x[:, :, :-1], positions))
        x = torch.where(is_audio[:, ::2], x, 0)
        x = F.relu(layers["3"](layers["2"](x, positions)))
        x = torch.where(is_audio[:, ::4], x, 0)
        x = F.relu(layers["6"](layers["5"](x, positions)))
        return self.linear(x[:, 0].mT.flatten(1))
