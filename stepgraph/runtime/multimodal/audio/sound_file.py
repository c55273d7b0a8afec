"""Decoding a file with libsndfile, which by itself drops audio that a header does not announce."""

import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from stepgraph.runtime.multimodal.audio import mp3
from stepgraph.runtime.multimodal.sources import import_optional

_UNKNOWN_FRAMES = 2**63 - 1
"""libsndfile's length for a file whose header has none."""
_MAX_UNREAD_BYTES = 4096
"""A decoder may leave so many at the end of its own stream."""
_MAX_TAG_BYTES = 2**24
"""Of the metadata after a file's audio, which may hold pictures."""
_SAMPLE_BYTES = {
    "PCM_U8": 1,
    "ULAW": 1,
    "ALAW": 1,
    "PCM_16": 2,
    "PCM_24": 3,
    "PCM_32": 4,
    "FLOAT": 4,
    "DOUBLE": 8,
}
_WAV_TAG = re.compile(rb"\0?(?:ID3|APETAGEX|[ -~]{4}(?P<size>.{4}))", re.DOTALL)
"""A tag, or a chunk's name and size. A byte may pad the chunk before."""


class SoundFile:
    """Owns a decoder of `stream`, until `close`. Bad audio is a `ValueError` that has `name`."""

    num_frames: int | None
    """None if only decoding tells."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._soundfile = import_optional("soundfile", "audio", "reading an audio file")
        self._stream = stream
        self._name = name
        self._size = stream.seek(0, os.SEEK_END)
        if not self._size:
            raise ValueError(f"cannot read {name}: the file is empty")
        try:
            self._open_any_format()
        except self._soundfile.LibsndfileError as error:
            raise ValueError(
                f"cannot read {name} as WAV, FLAC, Ogg or MP3: {error.error_string} "
                "Convert other formats first, as with ffmpeg -i talk.m4a talk.flac"
            ) from None
        self.rate: int = self._file.samplerate
        self.num_channels: int = self._file.channels

    def blocks(self, block_frames: int) -> Iterator[np.ndarray]:
        """Blocks of [frames, channels], once. It raises where libsndfile would skip a part."""
        num_read = 0
        # Never past the last frame, where the FLAC decoder takes a tag for damage.
        while len(block := self._read(min(block_frames, self._file.frames - num_read))):
            num_read += len(block)
            yield block

        seconds = num_read / self.rate
        stated_seconds = (self.num_frames or 0) / self.rate
        if self._file.format != "MP3" and stated_seconds - seconds > 0.1:
            raise ValueError(
                f"cannot read {self._name}, which is damaged: "
                f"only {seconds:.1f} of its {stated_seconds:.1f} s can be decoded"
            )
        if self._file.format in ("MP3", "OGG") and self._has_unread_audio():
            raise ValueError(
                f"cannot read {self._name} past {seconds:.1f} s: it is damaged there, "
                "or it is several files joined. Convert it to WAV or FLAC"
            )

    def close(self) -> None:
        self._file.close()

    def _open_any_format(self) -> None:
        try:
            self._open(_View(self._stream, 0, self._size))
        except self._soundfile.LibsndfileError:
            # An MP3 may start with padding, or inside a frame if it was cut from a stream.
            start = mp3.audio_start(self._stream)
            if start is None:
                raise
            self._open_mp3(start)
            return
        position = self._stream.tell()
        start = mp3.audio_start(self._stream) if self._file.format == "MP3" else None
        if start is not None and not mp3.states_length(self._stream, start):
            self.close()
            self._open_mp3(start)
        elif self._file.format in ("WAV", "WAVEX") and self._has_stale_length(position):
            self._reopen_without_header(position)
        else:
            self._stream.seek(position)

    def _open(self, view: "_View", **layout: Any) -> None:
        self._file = self._soundfile.SoundFile(view, **layout)
        # soundfile would seek after each read, and in an MP3 that garbles the samples that follow.
        self._file.seekable = lambda: False
        self.num_frames = None if self._file.frames == _UNKNOWN_FRAMES else self._file.frames

    def _open_mp3(self, start: int) -> None:
        if mp3.states_length(self._stream, start):
            self._open(_View(self._stream, start, self._size))
        else:
            # libsndfile stops at the length that the size and the first frame's bitrate suggest.
            end = mp3.audio_end(self._stream)
            self._open(_View(self._stream, start, end, size_factor=mp3.MAX_BITRATE_RATIO))
            self.num_frames = None

    def _has_stale_length(self, start: int) -> bool:
        """Whether a WAV's samples go on past its length, as after a recorder's crash or 4 GiB."""
        file = self._file
        if file.subtype not in _SAMPLE_BYTES:
            return False
        end = self._stream.seek(start + file.frames * file.channels * _SAMPLE_BYTES[file.subtype])
        if self._size - end <= _MAX_UNREAD_BYTES:
            return False
        tag = _WAV_TAG.match(self._stream.read(9))
        return tag is None or int.from_bytes(tag["size"] or b"", "little") > self._size - end

    def _reopen_without_header(self, start: int) -> None:
        file = self._file
        layout = {
            "samplerate": file.samplerate,
            "channels": file.channels,
            "subtype": file.subtype,
            "endian": "BIG" if file.endian == "BIG" else "LITTLE",
        }
        self.close()
        self._open(_View(self._stream, start, self._size), format="RAW", **layout)

    def _read(self, num_frames: int) -> np.ndarray:
        try:
            return self._file.read(num_frames, dtype="float32", always_2d=True)
        except self._soundfile.LibsndfileError as error:
            reason = error.error_string
            raise ValueError(f"cannot read {self._name}, which is damaged: {reason}") from None

    def _has_unread_audio(self) -> bool:
        """The decoder stops at an MP3's stated length, and at the end of an Ogg's first stream."""
        rest = self._stream.read(_MAX_TAG_BYTES)
        if len(rest) <= _MAX_UNREAD_BYTES:
            return False
        if len(rest) == _MAX_TAG_BYTES:
            return True
        if self._file.format == "OGG":
            return b"OggS\0" in rest
        return self._file.subtype != "MPEG_LAYER_III" or mp3.find_frames(rest) is not None


class _View:
    """A part of `stream` as a file. Without a name, which soundfile would take for the format."""

    def __init__(self, stream: BinaryIO, start: int, end: int, size_factor: int = 1) -> None:
        """A caller that seeks the end, to measure the file, finds it `size_factor` times larger."""
        self._stream = stream
        self._start = start
        self._end = end
        self._size_factor = size_factor
        stream.seek(start)

    def read(self, num_bytes: int) -> bytes:
        return self._stream.read(max(min(num_bytes, self._end - self._stream.tell()), 0))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        if whence == os.SEEK_CUR:
            offset += self.tell()
        elif whence == os.SEEK_END:
            offset += (self._end - self._start) * (1 if offset else self._size_factor)
        self._stream.seek(self._start + max(offset, 0))

    def tell(self) -> int:
        return self._stream.tell() - self._start
