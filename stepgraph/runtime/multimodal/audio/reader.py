"""Converting an audio array or file to mono float32 at a model's sample rate."""

import contextlib
import math
import os
from collections.abc import Generator, Iterator
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch

from stepgraph.config import checks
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
_MAX_TAG_BYTES = 4096
"""Of the metadata after a file's audio."""
_UNKNOWN_FRAMES = 2**63 - 1
"""libsndfile's length for a file whose header has none."""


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
                file = cleanup.enter_context(_open_sound(cleanup.enter_context(stream), name))
                checks.integer("the number of channels", file.channels, 1, MAX_CHANNELS)
                source_rate = file.samplerate
                num_frames = file.frames
                self._source_blocks = _decode(file, stream, name)
            else:
                samples, source_rate = audio if is_pair(audio) else (audio, rate)
                samples = _channels_last(samples)
                num_frames = len(samples)
                starts = range(0, num_frames, _BLOCK_FRAMES)
                self._source_blocks = (samples[x : x + _BLOCK_FRAMES] for x in starts)
            self._source_rate = checks.number("the sample rate", source_rate, 1000, MAX_RATE)
            self.seconds = None if num_frames == _UNKNOWN_FRAMES else num_frames / self._source_rate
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


def _open_sound(stream: BinaryIO, name: str) -> Any:
    soundfile = import_optional("soundfile", "audio", "reading an audio file")
    if not stream.read(1):
        raise ValueError(f"cannot read {name}: the file is empty")
    stream.seek(0)
    try:
        file = soundfile.SoundFile(_without_name(stream))
    except soundfile.LibsndfileError as error:
        reason = error.error_string
        raise ValueError(f"cannot read {name} as WAV, FLAC, Ogg or MP3: {reason}") from None
    # soundfile would seek after each read, and in an MP3 that garbles the samples that follow.
    file.seekable = lambda: False
    return file


def _without_name(stream: BinaryIO) -> Any:
    """soundfile takes a name that ends in .raw for a format, and then wants a rate."""
    return SimpleNamespace(read=stream.read, seek=stream.seek, tell=stream.tell)


def _decode(file: Any, stream: BinaryIO, name: str) -> Generator[np.ndarray, None, None]:
    """Blocks of [frames, channels]. It raises where libsndfile would skip a part in silence."""
    soundfile = import_optional("soundfile", "audio", "reading an audio file")
    num_frames = 0
    try:
        while len(block := file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
            num_frames += len(block)
            yield block
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot read {name}, which is damaged: {error.error_string}") from None

    seconds = num_frames / file.samplerate
    has_exact_length = file.format != "MP3" and file.frames != _UNKNOWN_FRAMES
    if has_exact_length and file.frames - num_frames > file.samplerate // 10:
        raise ValueError(
            f"cannot read {name}, which is damaged: "
            f"only {seconds:.1f} of its {file.frames / file.samplerate:.1f} s can be decoded"
        )
    # The decoder stops at an MP3's estimated length, and at the end of an Ogg's first stream.
    num_read = stream.tell()
    num_unread = stream.seek(0, os.SEEK_END) - num_read
    if file.format in ("MP3", "OGG") and num_unread > max(_MAX_TAG_BYTES, num_read // 500):
        raise ValueError(
            f"cannot read {name} past {seconds:.1f} s, with {num_unread} bytes left; its header "
            "lacks its length, or it is several files joined. Convert it to WAV or FLAC"
        )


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
