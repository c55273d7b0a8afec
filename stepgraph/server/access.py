"""Who may use the server: the API key, and the origins of web pages."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stepgraph.server.errors import ApiError
from stepgraph.server.responses import error_response, json_response
from stepgraph.server.settings import ServerSettings

_PATHS_WITHOUT_KEY = ("/health", "/metrics")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._keys = [key.encode() for key in settings.api_key]
        self._origins = settings.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        # CORS only keeps a page from reading the answer, and any page can post to loopback.
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            message = f"the origin {origin[:200]!r} is not in the server's --allowed-origins"
            return error_response(ApiError(403, message))

        path = scope["path"].removeprefix(scope["root_path"])
        if self._keys and path not in _PATHS_WITHOUT_KEY:
            scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
            is_known = any(secrets.compare_digest(key, known) for known in self._keys)
            if scheme.lower() != b"bearer" or not is_known:
                return json_response({"error": "Unauthorized"}, 401)
        return None
