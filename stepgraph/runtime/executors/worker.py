"""A worker's process: it answers its parent's commands, says that it lives, and dies with it.

python -m stepgraph.runtime.executors.worker FILE_DESCRIPTOR PARENT_PID
"""

import os
import pickle
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

RESULT, ERROR, PULSE = range(3)
_PULSE_SECONDS = 0.5


class _Line:
    def __init__(self, connection: Connection, parent: int) -> None:
        self._connection, self._parent, self._lock = connection, parent, threading.Lock()
        self.is_busy = True

    def send(self, kind: int, content: Any) -> None:
        data = cloudpickle.dumps((kind, content))
        with self._lock:
            self._connection.send_bytes(data)

    def watch_parent(self) -> None:
        """Whatever the main thread is stuck in."""
        while os.getppid() == self._parent:
            time.sleep(_PULSE_SECONDS)
        os._exit(1)

    def beat(self) -> None:
        while True:
            time.sleep(_PULSE_SECONDS)
            if self.is_busy:
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                self.send(PULSE, (frame.f_code.co_filename, frame.f_lineno))


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    line = _Line(connection, int(sys.argv[2]))
    for watch in (line.watch_parent, line.beat):
        threading.Thread(target=watch, daemon=True).start()
    from stepgraph.runtime.executors.service import (
        Service,  # torch takes seconds, with the watch on
    )

    service = Service()
    while True:
        try:
            data = connection.recv_bytes()
        except (EOFError, OSError):
            os._exit(0)
        line.is_busy = True
        try:
            method, arguments = pickle.loads(data)
            line.send(RESULT, getattr(service, method)(*arguments))
        except Exception as error:
            line.send(ERROR, (_portable(error), traceback.format_exc()))
        line.is_busy = False


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:  # a user's exception can fail to travel in any way
        return RuntimeError(repr(error))


if __name__ == "__main__":
    main()
