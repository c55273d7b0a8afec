"""Finding an MP3's frames among its tags and padding, from their headers (ISO/IEC 11172-3)."""

import os
import re
from typing import BinaryIO

_NUM_CHECKED_FRAMES = 3
"""One header is easily matched by chance, as in a picture. So many in a row are not."""
_MAX_SEARCH_BYTES = 2**15
_ID3_HEADER_BYTES = 10
_SYNC = re.compile(rb"\xff(?=[\xe2\xe3\xf2\xf3\xfa\xfb])")  # layer III of MPEG 2.5, 2 and 1
_MPEG_1 = 3
_RATES = {0: (11025, 12000, 8000), 2: (22050, 24000, 16000), _MPEG_1: (44100, 48000, 32000)}
_MPEG_1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)

MAX_BITRATE_RATIO = _MPEG_1_KBPS[-1] // _MPEG_2_KBPS[0]


def audio_start(stream: BinaryIO) -> int | None:
    """The offset of the first whole frame. None if there is none soon after the ID3 tags."""
    start = stream.seek(0)
    while (header := stream.read(_ID3_HEADER_BYTES)).startswith(b"ID3"):
        size = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
        start = stream.seek(start + _ID3_HEADER_BYTES + size)
    stream.seek(start)
    offset = find_frames(stream.read(_MAX_SEARCH_BYTES))
    return None if offset is None else start + offset


def audio_end(stream: BinaryIO) -> int:
    """The offset after the last whole frame, if that is near the stream's end. Else that end."""
    end = stream.seek(0, os.SEEK_END)
    start = stream.seek(max(end - _MAX_SEARCH_BYTES, 0))
    data = stream.read()
    offset = 0
    while (skipped := find_frames(data[offset:])) is not None:
        offset += skipped
        while (size := _frame_bytes(data, offset)) and offset + size <= len(data):
            offset += size
        end = start + offset
    return end


def states_length(stream: BinaryIO, start: int) -> bool:
    """Whether the frame at `start` is a Xing header, which counts the frames."""
    stream.seek(start)
    return re.search(b"Xing|Info", stream.read(42)) is not None  # after the side information


def find_frames(data: bytes) -> int | None:
    """The first offset at which several frames follow each other."""
    for match in _SYNC.finditer(data):
        offset = match.start()
        for _ in range(_NUM_CHECKED_FRAMES):
            size = _frame_bytes(data, offset)
            if size is None:
                break
            offset += size
        else:
            return match.start()
    return None


def _frame_bytes(data: bytes, offset: int) -> int | None:
    """None if there is no header at `offset`."""
    header = data[offset : offset + 3]
    if len(header) < 3 or not _SYNC.match(header):
        return None
    version = header[1] >> 3 & 3
    bitrate_index = header[2] >> 4
    rate_index = header[2] >> 2 & 3
    padding = header[2] >> 1 & 1
    if bitrate_index in (0, 15) or rate_index == 3:
        return None
    kbps = (_MPEG_1_KBPS if version == _MPEG_1 else _MPEG_2_KBPS)[bitrate_index - 1]
    num_samples = 1152 if version == _MPEG_1 else 576
    return num_samples * kbps * 1000 // 8 // _RATES[version][rate_index] + padding
