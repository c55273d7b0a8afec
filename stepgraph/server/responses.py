"""Responses of JSON, whole or as server-sent events."""

from collections.abc import AsyncIterable, Iterable
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stepgraph.async_llm import EngineDeadError
from stepgraph.server.errors import ApiError

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body(), error.status)
    if error.status == 503:
        response.headers["retry-after"] = "1"
    return response


class EventStream(Response):
    """Each item of `batches` is from `encode_events`, and leaves in one write.

    A write waits while the client is behind, and its tokens meanwhile gather into larger events.
    """

    def __init__(self, batches: AsyncIterable[bytes]) -> None:
        self._batches = batches
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        last = b""
        try:
            async for body in self._batches:
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except ApiError as error:
            last = _event(error.body())
        except EngineDeadError as error:
            last = _event(ApiError(503, str(error)).body())
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})


def encode_events(events: Iterable[Any]) -> bytes:
    return b"".join(map(_event, events))


def _event(content: Any) -> bytes:
    return b"data: %b\n\n" % to_json(content, inf_nan_mode="null")
