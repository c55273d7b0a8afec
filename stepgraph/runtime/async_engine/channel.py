"""One end of the connection between `AsyncLLM` and its engine's process."""

import contextlib
import pickle
import queue
import socket
import threading
from collections.abc import Iterator
from typing import Any

import cloudpickle

_READ_BYTES = 2**20
"""Each read gives up the GIL, and so must take all that has arrived, or a backlog would grow."""


class Channel:
    """Owns a socket, and a thread that writes to it: a sender never waits for the other side."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb", _READ_BYTES)
        self._unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="stepgraph-send", daemon=True)
        self._writer.start()

    def send(self, message: object) -> None:
        """Safe from any thread, and from a finalizer. Code from a user must be `packed`."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent.put(len(data).to_bytes(8) + data)

    def receive(self) -> Iterator[Any]:
        """Yield each message, until either side closes."""
        with self._reader, contextlib.suppress(ConnectionError):
            while size := int.from_bytes(self._reader.read(8)):
                data = self._reader.read(size)
                if len(data) < size:
                    return
                yield pickle.loads(data)

    def close(self, timeout: float) -> None:
        """First wait so long for what is left to be sent."""
        self._unsent.put(None)
        self._writer.join(timeout)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # a forked child may hold it open
        self._connection.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # `receive` notices that the other side has gone
            while True:
                batch = [self._unsent.get()]
                batch += [self._unsent.get() for _ in range(self._unsent.qsize())]
                self._connection.sendall(b"".join(filter(None, batch)))
                if None in batch:
                    return


def packed(value: object) -> bytes:
    """A user's value, pickled on its own, so that failing to load it fails only its own call."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # a user's object can fail to travel in any way
        raise ValueError(f"a value cannot be sent to or from the engine: {error}") from error


def unpacked(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ValueError(f"a value cannot be sent to or from the engine: {error!r}") from error
