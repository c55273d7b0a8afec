"""Converting an audio array or file to mono float32 at a model's sample rate."""

import io
from typing import Any

import numpy as np
import torch

from stepgraph.config import checks
from stepgraph.runtime.multimodal.sources import import_optional, is_encoded, read_encoded

MAX_CHANNELS = 8
MAX_RATE = 768000
_MAX_AMPLITUDE = 1e6
"""Full scale is 1. Far past this, a spectrum's power overflows."""


def read_audio(audio: Any, rate: int, max_samples: int) -> np.ndarray:
    """`audio` is (samples, their rate), samples at `rate`, or a file."""
    max_seconds = max_samples / rate
    if is_encoded(audio):
        audio = _decode_file(*read_encoded(audio), max_seconds)
    is_pair = isinstance(audio, tuple | list) and len(audio) == 2 and np.isscalar(audio[1])
    samples, source_rate = audio if is_pair else (audio, rate)
    source_rate = checks.number("the sample rate", source_rate, 1000, MAX_RATE)
    samples = _channels_last(samples)
    _check_length(len(samples) / source_rate, max_seconds)
    samples = _to_float32(samples)
    samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(1)
    if not np.abs(samples).max() <= _MAX_AMPLITUDE:
        raise ValueError("the audio holds NaN, infinity or values far past full scale, which is 1")
    if source_rate != rate:
        soxr = import_optional("soxr", "audio", f"converting {source_rate:g} Hz to {rate}")
        samples = soxr.resample(samples, source_rate, rate)[:max_samples]  # rounding may add one
    return np.ascontiguousarray(samples)


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise ValueError(
            f"the audio lasts {seconds:.7g} s, and the model hears {max_seconds:g} s; "
            "cut it into pieces"
        )


def _decode_file(data: bytes, name: str, max_seconds: float) -> tuple[np.ndarray, int]:
    soundfile = import_optional("soundfile", "audio", "reading an audio file")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            _check_length(file.frames / file.samplerate, max_seconds)
            checks.integer("the number of channels", file.channels, 1, MAX_CHANNELS)
            checks.integer("the sample rate", file.samplerate, 1000, MAX_RATE)
            return file.read(dtype="float32"), file.samplerate
    except soundfile.SoundFileError as error:
        raise ValueError(
            f"cannot read {name} as WAV, FLAC, Ogg or MP3: {getattr(error, 'error_string', error)}"
        ) from None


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
