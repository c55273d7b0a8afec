"""One file's progress, from its clips to its `Transcription`."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from stepgraph.outputs import RequestOutput
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.transcription.cutting import Clip
from stepgraph.transcription.decoding import ClipDecoder, Requests
from stepgraph.transcription.outputs import Segment, Transcription, segment_separator
from stepgraph.transcription.silence import without_leading_silence


class AbortedError(ValueError):
    """The engine dropped one of a file's requests, as it does when it pauses or stops."""


@dataclass(frozen=True)
class ClipRequest:
    """A request that a driver must run, and whose output it passes to `Recording.add_output`."""

    raw: RawRequest
    clip_index: int
    requests: Requests[list[Segment]]


class Recording:
    """Owns a file's unfinished clips and finished segments.

    Clips are decoded side by side, except that they wait in turn for the language: it is that of
    the first clip with speech. A `ValueError` from any method ends the file.
    """

    def __init__(self, decoder: ClipDecoder) -> None:
        self._decoder = decoder
        self._language = decoder.options.language
        self._guessed_language: str | None = None  # from a clip that may have no speech
        self._is_detecting = False
        self._waiting: deque[tuple[int, Clip]] = deque()
        self._num_clips = 0
        self._num_collected = 0
        self._finished: dict[int, list[Segment]] = {}  # by clip, while an earlier one is not
        self._seconds = 0.0
        self.segments: list[Segment] = []
        """The transcript's beginning, which only grows."""

    @property
    def num_unfinished_clips(self) -> int:
        return self._num_clips - self._num_collected - len(self._finished)

    @property
    def separator(self) -> str:
        is_translated = self._decoder.options.task == "translate"
        return segment_separator("en" if is_translated else self._spoken_language)

    def add_clip(self, clip: Clip) -> list[ClipRequest]:
        self._waiting.append((self._num_clips, clip))
        self._num_clips += 1
        self._seconds = clip.start + clip.seconds
        return self._start_waiting_clips()

    def add_output(self, request: ClipRequest, output: RequestOutput) -> list[ClipRequest]:
        (completion,) = output.outputs
        if completion.finish_reason == "abort":
            raise AbortedError("the engine paused or stopped first")
        if completion.finish_reason == "error":
            raise ValueError(f"a clip cannot be decoded: {completion.stop_reason}")
        following = self._advance(request.clip_index, request.requests, completion)
        return following + self._start_waiting_clips()

    def transcription(self) -> Transcription:
        """Once all clips have been added, and have finished."""
        return Transcription(self.segments, self._spoken_language, self._seconds, self.separator)

    @property
    def _spoken_language(self) -> str | None:
        return self._language or self._guessed_language

    def _start_waiting_clips(self) -> list[ClipRequest]:
        started = []
        while self._waiting and not self._is_detecting:
            index, clip = self._waiting.popleft()
            started += self._advance(index, self._transcribe(clip), None)
        return started

    def _advance(
        self, index: int, requests: Requests[list[Segment]], completion: Any
    ) -> list[ClipRequest]:
        """The clip's next request, or none if it has finished."""
        try:
            return [ClipRequest(requests.send(completion), index, requests)]
        except StopIteration as stop:
            self._finished[index] = stop.value
        while self._num_collected in self._finished:
            self.segments += self._finished.pop(self._num_collected)
            self._num_collected += 1
        return []

    def _transcribe(self, whole: Clip) -> Requests[list[Segment]]:
        clip = without_leading_silence(whole)
        if clip is None:
            return []
        if self._language:
            return (yield from self._decoder.transcribe(clip, self._language))

        self._is_detecting = True
        detected = yield from self._decoder.detect(clip)
        self._is_detecting = False
        assert detected.language is not None
        if detected.has_speech:
            self._language = detected.language
        segments = yield from self._decoder.transcribe(clip, detected.language, detected)
        if segments:
            self._guessed_language = detected.language
        return segments
