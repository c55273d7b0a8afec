"""From sound in any usual form to one channel of float32 at a model's rate."""

import io
from typing import Any

import numpy as np
import torch

from stepgraph.config import checks
from stepgraph.runtime.multimodal.sources import encoded, is_encoded, optional

MAX_CHANNELS = 8
MAX_RATE = 768000
_LOUDEST = 1e6
"""Full scale is 1. Far past this, a spectrum's power overflows."""


def read_audio(given: Any, rate: int, most_samples: int) -> np.ndarray:
    """`given` is (samples, their rate), samples at `rate`, or a file."""
    longest = most_samples / rate
    if is_encoded(given):
        given = _decoded(*encoded(given), longest)
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and np.isscalar(given[1])
    samples, own_rate = given if is_pair else (given, rate)
    own_rate = checks.number("the sample rate", own_rate, 1000, MAX_RATE)
    samples = _by_frame(samples)
    _check_length(len(samples) / own_rate, longest)
    samples = _scaled(samples)
    samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(1)
    if not np.abs(samples).max() <= _LOUDEST:
        raise ValueError("the audio holds NaN, infinity or values far past full scale, which is 1")
    if own_rate != rate:
        soxr = optional("soxr", "audio", f"converting {own_rate:g} Hz to {rate}")
        samples = soxr.resample(samples, own_rate, rate)[:most_samples]  # rounding may add one
    return np.ascontiguousarray(samples)


def _check_length(seconds: float, longest: float) -> None:
    if seconds > longest:
        raise ValueError(
            f"the audio lasts {seconds:.7g} s, and the model hears {longest:g} s; "
            "cut it into pieces"
        )


def _decoded(data: bytes, name: str, longest: float) -> tuple[np.ndarray, int]:
    soundfile = optional("soundfile", "audio", "reading an audio file")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            _check_length(file.frames / file.samplerate, longest)
            checks.integer("the number of channels", file.channels, 1, MAX_CHANNELS)
            checks.integer("the sample rate", file.samplerate, 1000, MAX_RATE)
            return file.read(dtype="float32"), file.samplerate
    except soundfile.SoundFileError as error:
        raise ValueError(
            f"cannot read {name} as WAV, FLAC, Ogg or MP3: {getattr(error, 'error_string', error)}"
        ) from None


def _by_frame(given: Any) -> np.ndarray:
    """[frames, channels]. Libraries differ in which comes first."""
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    try:
        samples = np.asarray(given)
    except ValueError:
        samples = np.asarray(None)
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        checks.refuse("the audio", "(samples, rate), samples or a file", given)
    if not samples.size:
        raise ValueError("the audio is empty")
    samples = samples.reshape(len(samples), -1)
    samples = samples.T if samples.shape[1] > len(samples) else samples
    checks.integer("the number of channels", samples.shape[1], 1, MAX_CHANNELS)
    return samples


def _scaled(samples: np.ndarray) -> np.ndarray:
    """A copy in float32. Integers are PCM, which fills its type."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    if samples.itemsize > 4:
        raise ValueError(f"the full scale of {samples.dtype} is unknown; pass floats or int16")
    half = np.float32(2 ** (8 * samples.itemsize - 1))
    return samples.astype(np.float32) / half - np.float32(samples.dtype.kind == "u")
