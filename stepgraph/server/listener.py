"""The socket that the server listens on."""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator

from stepgraph.server.settings import ServerSettings


@contextlib.contextmanager
def bound_socket(settings: ServerSettings) -> Iterator[socket.socket]:
    """Bound before the model loads, so that a mistake shows at once. It does not listen yet."""
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
        except OSError as error:
            raise ValueError(f"cannot use --ssl-certfile and --ssl-keyfile: {error}") from None
    with contextlib.ExitStack() as cleanup:
        try:
            if settings.uds:
                listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(settings.uds)
                cleanup.callback(_remove, settings.uds)
            else:
                found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
                family, kind, protocol, _, address = min(found)  # IPv4, if the name has both
                listener = cleanup.enter_context(socket.socket(family, kind, protocol))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(address)
        except (OSError, OverflowError) as error:
            place = settings.uds or f"{settings.host} port {settings.port}"
            raise ValueError(f"cannot listen on {place}: {error}") from None
        yield listener


def describe_address(listener: socket.socket, settings: ServerSettings) -> str:
    if settings.uds:
        return f"unix:{settings.uds}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # closing the event loop's server may have
        os.unlink(path)
