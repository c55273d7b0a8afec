"""Cutting a recording at quiet points, into clips that a model can hear whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

_FRAME_SECONDS = 0.01
_PAUSE_FRAMES = (7, 51)
"""Loudness is smoothed over both. The long window prefers a pause between sentences to the gap
before a consonant, and the short one finds a gap in speech that has no pause."""
_MIN_PAUSE_SECONDS = 0.15
"""Longer than the gap before a consonant."""
_MAX_PAUSE_POWER = 0.01
"""Of the clip's mean."""
SILENT_POWER = 1e-8
"""-80 dBFS, or three steps of 16-bit audio: dither, and no speech at any usual gain."""


@dataclass(frozen=True)
class Clip:
    """Consecutive samples of a recording."""

    samples: np.ndarray
    first_sample: int
    rate: int

    @property
    def start(self) -> float:
        return self.first_sample / self.rate

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def split(self, index: int) -> tuple["Clip", "Clip"]:
        return (
            Clip(self.samples[:index], self.first_sample, self.rate),
            Clip(self.samples[index:], self.first_sample + index, self.rate),
        )


def cut_into_clips(blocks: Iterable[np.ndarray], rate: int, max_samples: int) -> Iterator[Clip]:
    """Clips that cover `blocks` without gaps or overlaps. Audio that fits is not cut.

    A cut falls in the last third of what the model hears. It never leaves only a scrap for the last
    clip, in which a model would invent words.
    """
    min_last_samples = max_samples // 6
    rest = Clip(np.zeros(0, np.float32), 0, rate)
    for block in blocks:
        rest = Clip(np.concatenate([rest.samples, block]), rest.first_sample, rate)
        while len(rest.samples) >= max_samples + min_last_samples:
            clip, rest = split_at_pause(rest, max_samples * 2 // 3, max_samples)
            yield clip
    if len(rest.samples) > max_samples:
        latest = len(rest.samples) - min_last_samples
        clip, rest = split_at_pause(rest, max_samples * 2 // 3, latest)
        yield clip
    if len(rest.samples):
        yield rest


def split_at_pause(clip: Clip, earliest: int, latest: int) -> tuple[Clip, Clip]:
    """Split at the quietest point between two indices, or at the last of several as quiet."""
    frame = round(_FRAME_SECONDS * clip.rate)
    margin = max(_PAUSE_FRAMES) // 2 * frame  # the windows reach past the two indices
    begin = max(earliest - margin, 0)
    power = _frame_power(clip.samples[begin : latest + margin], frame)
    loudness = np.zeros(len(power))
    for width in _PAUSE_FRAMES:
        window = np.hanning(width + 2)[1:-1]
        smoothed = np.convolve(np.pad(power, width // 2, "edge"), window / window.sum(), "valid")
        loudness += np.log(np.maximum(smoothed, SILENT_POWER))
    centers = begin + frame * np.arange(len(power)) + frame // 2
    loudness[(centers < earliest) | (centers > latest)] = np.inf
    quietest = np.flatnonzero(loudness == loudness.min())[-1]
    return clip.split(int(centers[quietest]))


def is_at_pause(clip: Clip, index: int) -> bool:
    """Whether a pause begins, goes on or ends at `index`."""
    width = round(_MIN_PAUSE_SECONDS * clip.rate)
    sides = (clip.samples[max(index - width, 0) : index], clip.samples[index : index + width])
    return min(side.var() for side in sides) < _MAX_PAUSE_POWER * clip.samples.var()


def _frame_power(samples: np.ndarray, frame: int) -> np.ndarray:
    """Each whole frame's variance, so that a constant offset counts as silence."""
    frames = samples[: len(samples) // frame * frame].reshape(-1, frame)
    centered = frames - frames.mean(1, keepdims=True)
    return np.einsum("ij,ij->i", centered, centered) / frame
