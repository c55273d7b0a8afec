"""The requests that turn one clip into segments.

Each method that needs the engine is a generator, which yields a request and is sent its output.
So the same code serves a caller that blocks and one that awaits. The thresholds are those of the
Whisper paper (arXiv 2212.04356, section 4.5).
"""

import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from stepgraph.models.speech import PromptOptions
from stepgraph.outputs import CompletionOutput
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import RequestOutputKind, SamplingParams
from stepgraph.transcription.cutting import Clip, is_at_pause, split_at_pause
from stepgraph.transcription.options import Options
from stepgraph.transcription.outputs import Segment
from stepgraph.transcription.silence import without_leading_silence
from stepgraph.transcription.spans import Span, join_spans_after, split_at_timestamps

_Result = TypeVar("_Result")
Requests = Generator[RawRequest, CompletionOutput, _Result]

_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6
_MIN_WORD_SECONDS = 0.2
_MIN_PART = 1 / 16
"""Of the longest clip. A clip that gets less far is halved, which bounds the work."""


@dataclass(frozen=True)
class Detected:
    language: str | None
    no_speech_prob: float

    @property
    def has_speech(self) -> bool:
        return self.no_speech_prob <= _MAX_NO_SPEECH_PROB


@dataclass(frozen=True)
class _Attempt:
    """One decoding of a clip."""

    spans: list[Span]
    is_cut_short: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float

    @property
    def repeats_itself(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION_RATIO

    @property
    def is_unlikely(self) -> bool:
        return self.avg_logprob < _MIN_AVG_LOGPROB


class ClipDecoder:
    """Holds what all of a call's clips share: its options and the tokenizer."""

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self.options = options
        self._model = options.model
        self._tokenizer = tokenizer
        self._min_samples = round(_MIN_PART * self._model.max_samples)
        self._prompt(options.language or self._model.languages[0])  # so a bad one fails the call

    def detect(self, clip: Clip) -> Requests[Detected]:
        """It takes one token. Through the prefix cache it shares the encoder's run."""
        detection = self._model.detection
        assert detection is not None
        languages = {token: code for code, token in detection.language_tokens.items()}
        completion = yield _request(
            clip,
            [detection.start_token],
            temperature=0,
            max_tokens=1,
            allowed_token_ids=list(languages) or None,
            logprob_token_ids=[detection.no_speech_token],
        )
        assert completion.logprobs is not None
        no_speech_prob = math.exp(completion.logprobs.logprobs[0, 1])
        return Detected(languages.get(completion.token_ids[0]), no_speech_prob)

    def transcribe(
        self, clip: Clip, language: str, detected: Detected | None = None
    ) -> Requests[list[Segment]]:
        """`clip` is not silent. `detected` is the result of `detect`, if that has run."""
        attempts: list[_Attempt] = []
        for temperature in self.options.temperatures:
            attempt = yield from self._attempt(clip, language, temperature, seed=len(attempts))
            attempts.append(attempt)
            is_doubtful = attempt.is_unlikely or attempt.repeats_itself
            wants_detection = is_doubtful or self.options.always_detects_speech
            if wants_detection and self._model.detection and not detected:
                detected = yield from self.detect(clip)
            if not is_doubtful:
                break
            if detected and not detected.has_speech:
                return []
        best = max(attempts, key=lambda x: (not x.repeats_itself, x.avg_logprob))

        spans, parts = self._unfinished_parts(clip, best)
        segments = self._segments(clip, spans, best, detected)
        for part in filter(None, map(without_leading_silence, parts)):
            segments += yield from self.transcribe(part, language)
        return segments

    def _attempt(
        self, clip: Clip, language: str, temperature: float, seed: int
    ) -> Requests[_Attempt]:
        completion = yield _request(
            clip,
            self._prompt(language),
            temperature=temperature,
            seed=seed,
            max_tokens=None,
            logprobs=0,
            extra_args={"return_timestamps": self.options.timestamps},
        )
        assert completion.cumulative_logprob is not None
        is_cut_short = completion.finish_reason == "length"
        token_ids = completion.token_ids if is_cut_short else completion.token_ids[:-1]
        spans = split_at_timestamps(token_ids, self._model.timestamps)
        text = self._text([token for span in spans for token in span.token_ids])
        return _Attempt(
            spans=spans,
            is_cut_short=is_cut_short,
            temperature=temperature,
            avg_logprob=completion.cumulative_logprob / len(completion.token_ids),
            compression_ratio=_compression_ratio(text),
        )

    def _unfinished_parts(self, clip: Clip, attempt: _Attempt) -> tuple[list[Span], list[Clip]]:
        """The spans to keep, and the parts of the clip that they do not cover."""
        spans = attempt.spans
        num_samples = len(clip.samples)
        can_halve = num_samples >= 3 * self._min_samples
        is_incomplete = attempt.is_cut_short and not attempt.repeats_itself
        if self.options.timestamps and len(spans) > 1 and spans[-1].end is None:
            # Whisper opens a last segment, and leaves it out, if it may run past the window.
            resume = round((spans[-2].end or 0) * clip.rate)
            word_samples = _MIN_WORD_SECONDS * clip.rate
            if resume <= num_samples - word_samples:
                # A timestamp can be off by a syllable, so it is a safe cut only at a pause.
                is_good_cut = resume >= self._min_samples and is_at_pause(clip, resume)
                if is_good_cut or (not can_halve and resume >= word_samples):
                    return spans[:-1], [clip.split(resume)[1]]
                is_incomplete = True
        if is_incomplete and can_halve:
            return [], list(split_at_pause(clip, num_samples // 3, num_samples * 2 // 3))
        return spans, []

    def _segments(
        self, clip: Clip, spans: list[Span], attempt: _Attempt, detected: Detected | None
    ) -> list[Segment]:
        segments = []
        for span in join_spans_after(spans, clip.seconds):
            text = self._text(span.token_ids)
            if not text:
                continue
            # The model also hears the padding, and may name a time in it.
            end = clip.seconds if span.end is None else min(span.end, clip.seconds)
            segment = Segment(
                start=round(clip.start + min(span.start, end), 3),
                end=round(clip.start + end, 3),
                text=text,
                token_ids=self._tokenizer.with_text(span.token_ids, skip_special_tokens=True),
                clip_start=clip.start,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=detected.no_speech_prob if detected else None,
            )
            segments.append(segment)
        return segments

    def _text(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=True).strip()

    def _prompt(self, language: str) -> list[int]:
        options = self.options
        prompt_options = PromptOptions(
            language, options.task, options.timestamps, options.punctuation, options.context
        )
        return self._model.prompt(prompt_options, self._token_id)

    def _token_id(self, name: str) -> int:
        token = self._tokenizer.wrapped.backend_tokenizer.token_to_id(name)
        if token is None:
            raise ValueError(
                f"the model's prompt needs the token {name}, which its tokenizer lacks"
            )
        return token


def _compression_ratio(text: str) -> float:
    """Of one byte a character. In UTF-8, ordinary Hindi or Thai would pass for a repetition."""
    data = bytes(ord(character) % 256 for character in text)
    return len(data) / len(zlib.compress(data))


def _request(clip: Clip, prompt: list[int], **sampling: Any) -> RawRequest:
    params = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
    data = {"audio": clip.samples}
    return RawRequest({"prompt_token_ids": prompt, "multi_modal_data": data}, params)
