"""Transcribing one file on an engine in another process, from an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

from stepgraph.outputs import RequestOutput
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.transcription.cutting import Clip
from stepgraph.transcription.outputs import Segment
from stepgraph.transcription.recording import ClipRequest, Recording


async def stream_segments(
    recording: Recording,
    clips: Iterator[Clip],
    run: Callable[[RawRequest], Awaitable[RequestOutput]],
    max_clips: int,
) -> AsyncGenerator[Segment, None]:
    """Yield the segments in order, as they finish. Closing it cancels the calls of `run`.

    `clips` are read in a thread, and at most `max_clips` of them are unfinished at a time.
    """
    running: dict[asyncio.Future[Any], ClipRequest] = {}
    read: asyncio.Future[Any] | None = None
    is_read = False
    num_sent = 0
    try:
        while running or not is_read:
            if not (read or is_read) and recording.num_unfinished_clips < max_clips:
                read = asyncio.ensure_future(asyncio.to_thread(next, clips, None))
            pending = [*running, read] if read else list(running)
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

            requests = []
            for task in [task for task in running if task.done()]:
                requests += recording.add_output(running.pop(task), task.result())
            if read and read.done():
                clip = read.result()
                read = None
                is_read = clip is None
                if not is_read:
                    requests += recording.add_clip(clip)
            for request in requests:
                running[asyncio.ensure_future(run(request.raw))] = request

            for segment in recording.segments[num_sent:]:
                num_sent += 1
                yield segment
    finally:
        unfinished = [*running, read] if read else list(running)
        for task in unfinished:
            task.cancel()
        # Their errors add nothing to the one on its way, but asyncio logs those that nobody reads.
        asyncio.gather(*unfinished, return_exceptions=True)
