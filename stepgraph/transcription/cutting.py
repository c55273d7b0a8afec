"""Cutting a recording at quiet points, into clips that a model can hear whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

_FRAME_SECONDS = 0.01
_PAUSE_FRAMES = (7, 51, 151)
"""Loudness is smoothed over each. The short window finds a gap in speech that has no pause, and the
middle one prefers a pause to the gap before a consonant. The long one prefers the longer of two
pauses, where the others would compare only the noise in them."""
_SENTENCE_PAUSE_SECONDS = 0.5
"""Longer than most pauses at a comma."""
_LEAD_IN_FRAMES = 5
"""Of a pause stay with the next clip, for a word that begins softly."""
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

    A cut never leaves only a scrap for the last clip, in which a model would invent words.
    """
    min_last_samples = max_samples // 6
    rest = Clip(np.zeros(0, np.float32), 0, rate)
    for block in blocks:
        rest = Clip(np.concatenate([rest.samples, block]), rest.first_sample, rate)
        while len(rest.samples) >= max_samples + min_last_samples:
            clip, rest = _split_off_clip(rest, max_samples, max_samples)
            yield clip
    if len(rest.samples) > max_samples:
        latest = len(rest.samples) - min_last_samples
        clip, rest = _split_off_clip(rest, max_samples, latest)
        yield clip
    if len(rest.samples):
        yield rest


def _split_off_clip(audio: Clip, max_samples: int, latest: int) -> tuple[Clip, Clip]:
    """Split in the window's last third, or as early as its middle if that keeps a sentence whole.

    A model ends a clip with a full stop, and mishears the words whose context is in another clip.
    """
    last_third = max_samples * 2 // 3
    late = split_at_pause(audio, last_third, latest)
    if _is_between_sentences(*late):
        return late
    early = split_at_pause(audio, max_samples // 2, last_third)
    return early if _is_between_sentences(*early) else late


def _is_between_sentences(before: Clip, after: Clip) -> bool:
    """Whether a long pause spans the cut."""
    frame = round(_FRAME_SECONDS * before.rate)
    width = round(_SENTENCE_PAUSE_SECONDS / _FRAME_SECONDS)
    around = np.concatenate([before.samples[-width * frame :], after.samples[: width * frame]])
    is_quiet = _frame_power(around, frame) <= _MAX_PAUSE_POWER * before.samples.var()
    return bool((np.convolve(is_quiet, np.ones(width), "valid") == width).any())


def split_at_pause(clip: Clip, earliest: int, latest: int) -> tuple[Clip, Clip]:
    """Split in the quietest pause between two indices, or in the last of several as quiet."""
    frame = round(_FRAME_SECONDS * clip.rate)
    margin = max(_PAUSE_FRAMES) // 2 * frame  # the windows reach past the two indices
    begin = max(earliest - margin, 0)
    power = _frame_power(clip.samples[begin : latest + margin], frame)
    smoothed = [_smoothed(power, width) for width in _PAUSE_FRAMES]
    loudness = np.log(smoothed).sum(0)
    centers = begin + frame * np.arange(len(power)) + frame // 2
    loudness[(centers < earliest) | (centers > latest)] = np.inf
    quietest = np.flatnonzero(loudness == loudness.min())[-1]
    cut = quietest + _frames_to_pause_end(smoothed[0][quietest:])
    return clip.split(min(int(centers[cut]), latest))


def _smoothed(power: np.ndarray, width: int) -> np.ndarray:
    window = np.hanning(width + 2)[1:-1]
    smoothed = np.convolve(np.pad(power, width // 2, "edge"), window / window.sum(), "valid")
    return np.maximum(smoothed, SILENT_POWER)


def _frames_to_pause_end(power: np.ndarray) -> int:
    """How far to move a cut, so that the earlier clip gets most of the pause.

    Audio that stops just after a word sounds broken off, and Whisper invents the phrase's end.
    """
    power = power[: round(_SENTENCE_PAUSE_SECONDS / _FRAME_SECONDS)]
    (louder,) = (power > 2 * power[0]).nonzero()
    end = int(louder[0]) if len(louder) else len(power)
    return max(end - _LEAD_IN_FRAMES, 0)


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
