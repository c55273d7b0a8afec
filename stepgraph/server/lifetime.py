"""A request's lifetime: reading its body, and noticing that its client has left."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from stepgraph.server.errors import ApiError
from stepgraph.server.responses import error_response
from stepgraph.server.settings import MAX_BODY_BYTES, MAX_TOTAL_BODY_BYTES


class LifetimeMiddleware:
    """Owns the count of bytes in the bodies of unfinished requests.

    A route finds its body in `request.state.body`. It is cancelled if its client leaves, and
    `request.state.cleanup` is an `ExitStack` that closes however it ends.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._total_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release, body)
            try:
                await self._read(scope, receive, body)
            except ApiError as error:
                await error_response(error)(scope, receive, send)
            except ClientDisconnect:
                pass
            else:
                scope.setdefault("state", {}).update(body=body, cleanup=cleanup)
                await self._run_until_disconnect(scope, receive, send)

    async def _read(self, scope: Scope, receive: Receive, body: bytearray) -> None:
        _check_size(int(Headers(scope=scope).get("content-length", 0)))
        async for chunk in Request(scope, receive).stream():
            body += chunk
            self._total_bytes += len(chunk)
            _check_size(len(body))
            if chunk and self._total_bytes > MAX_TOTAL_BODY_BYTES:
                limit = f"{MAX_TOTAL_BODY_BYTES >> 20} MiB"
                raise ApiError(503, f"the unfinished requests' bodies exceed {limit}; try later")

    def _release(self, body: bytearray) -> None:
        self._total_bytes -= len(body)
        body.clear()  # an idle connection keeps its last request's scope

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = asyncio.ensure_future(self._app(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await route


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
