"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from stepgraph.outputs import RequestOutput
from stepgraph.request_ids import random_uuid
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.multimodal.audio.reader import AudioReader
from stepgraph.server import fields
from stepgraph.server.backend import Backend
from stepgraph.server.errors import ApiError, naming_field
from stepgraph.server.fields import Body, flag
from stepgraph.server.forms import read_form
from stepgraph.server.responses import EventStream, encode_events, json_response
from stepgraph.server.settings import MAX_AUDIO_HOURS, MAX_CLIPS_PER_REQUEST
from stepgraph.transcription.cutting import cut_into_clips
from stepgraph.transcription.decoding import ClipDecoder
from stepgraph.transcription.options import check_options, language_names, require_speech_model
from stepgraph.transcription.outputs import Segment, Transcription
from stepgraph.transcription.recording import AbortedError, Recording
from stepgraph.transcription.streaming import stream_segments

_SEEKS_PER_SECOND = 100
"""OpenAI's `seek` counts the frames of Whisper's spectrogram."""


class Audio:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Now, so that no request holds up the event loop with the import.
        self._language_names = language_names() if backend.info.speech else {}

    async def transcribe(self, request: Request) -> Response:
        """Transcribe an audio file of any length."""
        return await self._respond(request, "transcribe")

    async def translate(self, request: Request) -> Response:
        """Translate the speech in an audio file into English."""
        return await self._respond(request, "translate")

    async def _respond(self, request: Request, task: str) -> Response:
        with naming_field((), "model"):
            require_speech_model(self._backend.info)
        body = await read_form(request, fields.AUDIO, ["file"])
        with naming_field(body):
            self._backend.models.find(body.get("model"))
            response_format = _check_format(body)
            decoder = await asyncio.to_thread(self._decoder, body, task, response_format)
        recording = Recording(decoder)
        segments = await self._start(request, body, recording, decoder)
        if flag(body, "stream"):
            return EventStream(_events(segments, recording))
        async with contextlib.aclosing(segments):
            async for _ in segments:
                pass
        return await asyncio.to_thread(self._whole, recording, task, response_format)

    def _decoder(self, body: Body, task: str, response_format: str) -> ClipDecoder:
        backend = self._backend
        options = check_options(
            backend.info,
            backend.engine.client.config,
            backend.tokenizer,
            language=body.get("language"),
            task=task,
            prompt=body.get("prompt"),
            punctuation=flag(body, "punctuation", True),
            temperature=body.get("temperature") or None,  # for OpenAI, 0 rises as it is needed
            always_detects_speech=response_format == "verbose_json",
        )
        return ClipDecoder(options, backend.tokenizer)

    async def _start(
        self, request: Request, body: Body, recording: Recording, decoder: ClipDecoder
    ) -> AsyncGenerator[Segment, None]:
        """Refuses what the file's header shows to be wrong, before any stream begins."""
        model = decoder.options.model
        priority = body.get("priority", 0)

        async def run(raw: RawRequest) -> RequestOutput:
            stream = self._backend.engine.client.add(
                random_uuid(), [raw._replace(priority=priority)]
            )
            with contextlib.closing(stream):
                return (await anext(stream))[1]

        with naming_field((), "file"):
            # It holds only bytes, and is never closed: a thread may decode as the client leaves.
            reader = await asyncio.to_thread(AudioReader, body.pop("file"), model.sample_rate)
            blocks = reader.blocks(MAX_AUDIO_HOURS * 3600, f"the limit is {MAX_AUDIO_HOURS} hours")
        max_clips = min(MAX_CLIPS_PER_REQUEST, self._backend.settings.max_queued_seqs)
        if reader.seconds:
            num_windows = math.ceil(reader.seconds * model.sample_rate / model.max_samples)
            max_clips = min(max_clips, 2 * num_windows - 1)  # a clip may fill only half of one
        self._backend.admission.reserve(request, max_clips)
        clips = cut_into_clips(blocks, model.sample_rate, model.max_samples)
        return _with_api_errors(stream_segments(recording, clips, run, max_clips))

    def _whole(self, recording: Recording, task: str, response_format: str) -> Response:
        result = recording.transcription()
        if response_format == "text":
            return PlainTextResponse(result.text + "\n")
        if response_format == "srt":
            return PlainTextResponse(result.to_srt())
        if response_format == "vtt":
            return PlainTextResponse(result.to_vtt(), media_type="text/vtt")
        content: dict[str, Any] = {"text": result.text, "usage": _usage(result)}
        if response_format == "verbose_json":
            language = "en" if task == "translate" else result.language or ""
            content |= {
                "task": task,
                "language": self._language_names.get(language, language),
                "duration": result.duration,
                "segments": [
                    _describe(index, segment, recording.separator)
                    for index, segment in enumerate(result.segments)
                ],
            }
        return json_response(content)


def _check_format(body: Body) -> str:
    response_format = body.get("response_format", "json")
    if flag(body, "stream") and response_format not in ("json", "text"):
        raise ValueError('stream gives only text, so response_format must be "json" or "text"')
    if "word" in body.get("timestamp_granularities", ()):
        raise ValueError('timestamp_granularities can only be "segment": words get no times')
    if "timestamp_granularities" in body and response_format != "verbose_json":
        raise ValueError('timestamp_granularities needs the response_format "verbose_json"')
    return response_format


async def _with_api_errors(
    segments: AsyncGenerator[Segment, None],
) -> AsyncGenerator[Segment, None]:
    async with contextlib.aclosing(segments):
        with naming_field((), "file"):
            try:
                async for segment in segments:
                    yield segment
            except AbortedError:
                raise ApiError(503, "the server paused or stopped first; try later") from None


async def _events(
    segments: AsyncGenerator[Segment, None], recording: Recording
) -> AsyncIterator[bytes]:
    deltas: list[str] = []
    async with contextlib.aclosing(segments):
        async for segment in segments:
            deltas.append(recording.separator + segment.text if deltas else segment.text)
            yield encode_events([{"type": "transcript.text.delta", "delta": deltas[-1]}])
    yield encode_events([{"type": "transcript.text.done", "text": "".join(deltas)}])


def _usage(result: Transcription) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(result.duration)}


def _describe(index: int, segment: Segment, separator: str) -> dict[str, Any]:
    return {
        "id": index,
        "seek": round(segment.clip_start * _SEEKS_PER_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": separator + segment.text,  # as OpenAI's, which clients join as they are
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }
