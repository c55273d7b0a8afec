"""Converting an audio array or file to mono float32 at a model's sample rate."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stepgraph.config import checks
from stepgraph.runtime.multimodal.audio.sound_file import SoundFile
from stepgraph.runtime.multimodal.sources import (
    MAX_FILE_BYTES,
    import_optional,
    is_encoded,
    open_encoded,
)

MAX_CHANNELS = 8
MAX_RATE = 768000
_MAX_AMPLITUDE = 1e6
"""Full scale is 1. Far past this, a spectrum's power overflows."""
_BLOCK_FRAMES = 2**19


class AudioReader:
    """Converts audio a block at a time, so that a file of any length takes little memory.

    It owns the file, if there is one, until `close`. Bad audio is a `ValueError`.
    """

    seconds: float | None
    """The length, as far as it is known without decoding."""

    def __init__(self, audio: Any, rate: int, max_file_bytes: int | None = None) -> None:
        """`audio` is (samples, their rate), samples at `rate`, or a file."""
        self._rate = rate
        with contextlib.ExitStack() as cleanup:
            if is_encoded(audio):
                stream, name = open_encoded(audio, max_file_bytes)
                file = SoundFile(cleanup.enter_context(stream), name)
                cleanup.callback(file.close)
                checks.integer("the number of channels", file.num_channels, 1, MAX_CHANNELS)
                source_rate = file.rate
                num_frames = file.num_frames
                self._source_blocks = file.blocks(_BLOCK_FRAMES)
            else:
                samples, source_rate = audio if is_pair(audio) else (audio, rate)
                samples = _channels_last(samples)
                num_frames = len(samples)
                starts = range(0, num_frames, _BLOCK_FRAMES)
                self._source_blocks = (samples[x : x + _BLOCK_FRAMES] for x in starts)
            self._source_rate = checks.number("the sample rate", source_rate, 1000, MAX_RATE)
            self.seconds = None if num_frames is None else num_frames / self._source_rate
            self._cleanup = cleanup.pop_all()

    def blocks(self, max_seconds: float = math.inf, advice: str = "") -> Iterator[np.ndarray]:
        """The converted samples, once. `advice` ends the error for audio that is too long."""
        if self.seconds is not None and self.seconds > max_seconds:
            raise ValueError(f"the audio lasts {self.seconds:.7g} s, and {advice}")
        return self._converted(max_seconds, advice)

    def close(self) -> None:
        self._cleanup.close()

    def _converted(self, max_seconds: float, advice: str) -> Iterator[np.ndarray]:
        resampler = self._resampler()
        num_frames = 0
        for block in self._source_blocks:
            num_frames += len(block)
            if num_frames / self._source_rate > max_seconds:
                raise ValueError(f"the audio lasts over {max_seconds:g} s, and {advice}")
            mono = _to_mono(block)
            yield resampler.resample_chunk(mono) if resampler else mono
        if not num_frames:
            raise ValueError("the audio is empty")
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _resampler(self) -> Any:
        if self._source_rate == self._rate:
            return None
        purpose = f"converting {self._source_rate:g} Hz to {self._rate}"
        soxr = import_optional("soxr", "audio", purpose)
        return soxr.ResampleStream(self._source_rate, self._rate, 1)


def read_audio(audio: Any, rate: int, max_samples: int) -> np.ndarray:
    """One clip, whole. `audio` is as for `AudioReader`."""
    max_seconds = max_samples / rate
    advice = f"the model hears {max_seconds:g} s; transcribe takes any length"
    with contextlib.closing(AudioReader(audio, rate, MAX_FILE_BYTES)) as reader:
        blocks = list(reader.blocks(max_seconds, advice))
    samples = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return np.ascontiguousarray(samples[:max_samples])  # resampling may round up


def is_pair(audio: Any) -> bool:
    """Whether it has the form (samples, rate)."""
    if not (isinstance(audio, tuple | list) and len(audio) == 2):
        return False
    return np.isscalar(audio[1]) and not is_encoded(audio[1])


def _to_mono(block: np.ndarray) -> np.ndarray:
    samples = _to_float32(block)
    num_channels = samples.shape[1]
    # NumPy's mean over a short last axis is many times slower than adding columns.
    mono = samples[:, 0] if num_channels == 1 else sum(samples.T) / np.float32(num_channels)
    if not np.abs(mono).max() <= _MAX_AMPLITUDE:
        raise ValueError("the audio holds NaN, infinity or values far past full scale, which is 1")
    return np.ascontiguousarray(mono)


def _channels_last(audio: Any) -> np.ndarray:
    """The samples as [num_samples, num_channels]. Libraries differ in which comes first."""
    if isinstance(audio, torch.Tensor):
        if audio.is_floating_point():
            audio = audio.float()  # NumPy has no bfloat16
        audio = audio.numpy(force=True)
    try:
        samples = np.asarray(audio)
    except ValueError:
        samples = np.asarray(None)  # a ragged list, which the next check refuses
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        checks.refuse("the audio", "(samples, rate), samples or a file", audio)
    if not samples.size:
        raise ValueError("the audio is empty")
    samples = samples.reshape(len(samples), -1)
    if samples.shape[1] > len(samples):
        samples = samples.T
    checks.integer("the number of channels", samples.shape[1], 1, MAX_CHANNELS)
    return samples


def _to_float32(samples: np.ndarray) -> np.ndarray:
    """A copy in float32. Integers are PCM, whose full scale is their dtype's range."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    if samples.itemsize > 4:
        raise ValueError(f"the full scale of {samples.dtype} is unknown; pass floats or int16")
    full_scale = np.float32(2 ** (8 * samples.itemsize - 1))
    offset = np.float32(1 if samples.dtype.kind == "u" else 0)
    return samples.astype(np.float32) / full_scale - offset
