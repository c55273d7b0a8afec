"""The socket that the server listens on."""

import contextlib
import errno
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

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
        with _naming_address(settings):
            if settings.uds:
                _remove_if_stale(settings.uds)
                listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(settings.uds)
                cleanup.callback(_remove, settings.uds)
            else:
                found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
                family, kind, protocol, _, address = min(found)  # IPv4, if the name has both
                listener = cleanup.enter_context(socket.socket(family, kind, protocol))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(address)
        yield listener


def listen(listener: socket.socket, settings: ServerSettings) -> None:
    """Two servers that load at once can bind one port, and uvloop hides the second one's error."""
    with _naming_address(settings):
        listener.listen()


def describe_address(listener: socket.socket, settings: ServerSettings) -> str:
    if settings.uds:
        return f"unix:{settings.uds}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@contextlib.contextmanager
def _naming_address(settings: ServerSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        address = settings.uds or f"{settings.host} port {settings.port}"
        raise ValueError(f"cannot listen on {address}: {error}") from None


def _remove_if_stale(path: str) -> None:
    """A killed server leaves its file. A live one, listening or not, is of the wrong type here."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
            _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # closing the event loop's server may have
        os.unlink(path)
