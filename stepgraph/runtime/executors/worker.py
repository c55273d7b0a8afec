"""A worker's process: it answers its parent's commands, sends heartbeats, and dies with it.

python -m stepgraph.runtime.executors.worker FILE_DESCRIPTOR PARENT_PID
"""

import enum
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

_HEARTBEAT_SECONDS = 0.5


class Message(enum.IntEnum):
    RESULT = 0
    ERROR = 1
    HEARTBEAT = 2


class _Sender:
    """Owns the sending side of the connection, which two threads share."""

    def __init__(self, connection: Connection) -> None:
        self.is_busy = True
        self._connection = connection
        self._lock = threading.Lock()

    def send(self, kind: Message, content: Any) -> None:
        data = cloudpickle.dumps((int(kind), content))
        with self._lock:
            self._connection.send_bytes(data)

    def send_heartbeats(self) -> None:
        """Each says where the main thread is, so that the parent can name the line of a hang."""
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            if self.is_busy:
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                self.send(Message.HEARTBEAT, (frame.f_code.co_filename, frame.f_lineno))


def main(commands_class: str) -> None:
    """`commands_class` is `WorkerCommands` or a subclass, as "module:Class"."""
    connection = Connection(int(sys.argv[1]))
    sender = _Sender(connection)
    threading.Thread(target=exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    threading.Thread(target=sender.send_heartbeats, daemon=True).start()

    # Importing torch takes seconds, so the threads above start first.
    commands = pkgutil.resolve_name(commands_class)()
    while True:
        try:
            data = connection.recv_bytes()
        except (EOFError, OSError):
            os._exit(0)
        sender.is_busy = True
        try:
            method, arguments = pickle.loads(data)
            sender.send(Message.RESULT, getattr(commands, method)(*arguments))
        except Exception as error:
            sender.send(Message.ERROR, (picklable(error), traceback.format_exc()))
        sender.is_busy = False


def exit_with_parent(parent: int) -> None:
    """It works whatever the main thread is stuck in."""
    while os.getppid() == parent:
        time.sleep(_HEARTBEAT_SECONDS)
    os._exit(1)


def picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:  # a user's exception can fail to travel in any way
        return RuntimeError(repr(error))


if __name__ == "__main__":
    main("stepgraph.runtime.executors.worker_commands:WorkerCommands")
