"""The server's process: starting the engine and uvicorn, and stopping them."""

import asyncio
import math
import resource
import signal
import socket
import sys

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stepgraph.async_llm import AsyncLLM, EngineDeadError
from stepgraph.config import EngineConfig
from stepgraph.runtime.async_engine.process import tune_interpreter
from stepgraph.server.app import build_app
from stepgraph.server.backend import Backend
from stepgraph.server.listener import bound_socket, describe_address, listen
from stepgraph.server.settings import MAX_HEADER_BYTES, ServerSettings

_KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep an idle connection, so that none sends on one that is closing."""
_LAST_WRITE_SECONDS = 2
_MAX_OPEN_FILES = 65536


def serve(config: EngineConfig, settings: ServerSettings) -> int:
    """Returns the exit status, once the engine has died. SIGTERM exits with 0."""
    # uvicorn raises the signal again once it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _allow_many_connections()
    with bound_socket(settings) as listener:
        engine = AsyncLLM(config)
        try:
            uvloop.run(_serve(Backend(engine, settings), listener))
        except EngineDeadError as error:
            print(f"stepgraph: {error}", file=sys.stderr)
            print(*getattr(error.__cause__, "__notes__", ()), sep="\n", end="", file=sys.stderr)
            return 1
        finally:
            engine.shutdown()
    return 0


async def _serve(backend: Backend, listener: socket.socket) -> None:
    for name, path in backend.settings.lora_modules:
        await backend.models.load(name, path)
    server = _Server(backend)
    tune_interpreter()
    listen(listener, backend.settings)
    await server.serve([listener])
    await backend.engine.check_health()


class _Server(uvicorn.Server):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        settings = backend.settings
        config = uvicorn.Config(
            build_app(backend),
            http=_HttpProtocol,
            ws="none",
            lifespan="off",
            log_level=settings.uvicorn_log_level,
            access_log=not settings.disable_uvicorn_access_log,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + _LAST_WRITE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        address = describe_address(sockets[0], self._backend.settings)
        print(f"Serving {self._backend.models.names[0]} at {address}", file=sys.stderr, flush=True)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._backend.engine.errored

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the timeout get the tokens that they have, as aborted."""
        client = self._backend.engine.client
        timeout = self._backend.settings.shutdown_timeout
        asyncio.get_running_loop().call_later(timeout, client.abort, client.streams)
        await super().shutdown(sockets)


class _HttpProtocol(HttpToolsProtocol):
    """httptools has no limit of its own on a request's line and headers."""

    _header_bytes: int | None = None

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES >> 20} MiB.")


def _allow_many_connections() -> None:
    """Each takes a file descriptor, of which a shell often allows 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
