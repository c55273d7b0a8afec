"""A fork server, for work that holds the GIL and leaves its result on the disk.

That of `multiprocessing` runs the user's script again, which would then need a main guard.
"""

import contextlib
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
from typing import Self


class ForkServer:
    """Owns a process that calls `prepare`, a "module:function", and then forks for each job."""

    def __init__(self, prepare: str) -> None:
        self._prepare = prepare
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": "1",  # a process that forks must have no other thread
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Returns at once. Jobs wait for `prepare`."""
        if self._process:
            return
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._prepare],
                env=self._environment,
                stdin=theirs.fileno(),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def run(self, job: bytes) -> bool:
        """Call a pickled function in a new process, from any thread. False if it did not return."""
        ours, theirs = socket.socketpair()
        with ours, contextlib.suppress(OSError):
            with theirs:
                socket.send_fds(self._socket, [b"."], [theirs.fileno()], socket.MSG_NOSIGNAL)
            ours.sendall(job, socket.MSG_NOSIGNAL)
            ours.shutdown(socket.SHUT_WR)
            return bool(ours.recv(1))
        return False

    def close(self) -> None:
        """Ends the running jobs too."""
        process = self._process
        self._process = None
        if process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(prepare: str) -> None:
    """Fork for each job, until the owner closes its end of the socket or dies."""
    pkgutil.resolve_name(prepare)()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that finished jobs leave no zombies
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    pickle.loads(connection.makefile("rb").read())()
                    connection.sendall(b".")
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
