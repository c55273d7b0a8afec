"""What `transcribe` returns, and its formats."""

import html
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

_WRITTEN_WITHOUT_SPACES = ("bo", "ja", "km", "lo", "my", "th", "yue", "zh")


@dataclass(frozen=True)
class Segment:
    """A phrase or a sentence, or without timestamps a whole clip. Times are in seconds."""

    start: float
    end: float
    text: str
    token_ids: list[int]
    """Without timestamps or other special tokens."""

    # These describe the clip that it was in.
    clip_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    """High for text that repeats itself."""
    no_speech_prob: float | None
    """None if it was not needed, and so not computed."""


class Transcription:
    """One file's result. If the file failed, `error` says why, and reading its text raises that."""

    def __init__(
        self,
        segments: list[Segment],
        language: str | None,
        duration: float,
        separator: str = " ",
        error: str | None = None,
    ) -> None:
        self.language = language
        """The code of the spoken language. None if it was to be detected, and nobody speaks."""
        self.duration = duration
        """In seconds."""
        self.error = error
        self._segments = segments
        self._separator = separator

    @classmethod
    def failed(cls, error: ValueError) -> "Transcription":
        return cls([], None, 0.0, error=str(error))

    @property
    def segments(self) -> list[Segment]:
        if self.error is not None:
            raise ValueError(self.error)
        return self._segments

    @property
    def text(self) -> str:
        return self._separator.join(segment.text for segment in self.segments)

    def to_srt(self) -> str:
        """SubRip subtitles. The format has no escapes, so an arrow in the text is shortened."""
        return "".join(
            f"{number}\n{times}\n{re.sub('--+>', '->', text)}\n\n"
            for number, (times, text) in enumerate(self._cues(","), 1)
        )

    def to_vtt(self) -> str:
        """WebVTT subtitles."""
        cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in self._cues("."))
        return "WEBVTT\n\n" + "".join(cues)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for JSON. A failed file has only "error"."""
        if self.error is not None:
            return {"error": self.error}
        return {
            "text": self.text,
            "language": self.language,
            "duration": self.duration,
            "segments": [asdict(segment) for segment in self.segments],
        }

    def __repr__(self) -> str:
        if self.error is not None:
            return f"Transcription(error={self.error!r})"
        return f"Transcription(text={self.text!r}, language={self.language!r})"

    def _cues(self, decimal_mark: str) -> Iterator[tuple[str, str]]:
        """Each segment's times and its text, in one line, since a blank line would end the cue."""
        for segment in self.segments:
            times = f"{_clock_time(segment.start)} --> {_clock_time(segment.end)}"
            yield times.replace(".", decimal_mark), " ".join(segment.text.split())


def segment_separator(language: str | None) -> str:
    """What stands between two segments of a text in `language`."""
    return "" if language in _WRITTEN_WITHOUT_SPACES else " "


def _clock_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{milliseconds / 1000:06.3f}"
