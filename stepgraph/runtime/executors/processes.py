"""Starting workers, talking to them, and noticing when one dies or hangs."""

import math
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import cloudpickle

from stepgraph.runtime.executors.worker import ERROR, PULSE

_GRACE_SECONDS = 10
"""For the other ranks to fail too, once one has."""
_WAITING_IN = (
    "torch/distributed/",
    "torch/cuda/",
    "kernels/collectives.py",
    "distributed/pipeline.py",
)


@dataclass
class Worker:
    rank: int
    process: subprocess.Popen[bytes]
    connection: Connection
    asked_at: float | None = None
    """While it owes a reply."""
    heard_at: float = 0.0
    is_timed: bool = False
    place: tuple[str, int] = ("", 0)
    result: Any = None
    error: Exception | None = None


class Processes:
    def __init__(self, count: int, timeout: float) -> None:
        self._timeout, self._failure = timeout, ""
        self.workers: list[Worker] = []
        self._owner = os.getpid()
        self.folder = tempfile.TemporaryDirectory(prefix="stepgraph-", ignore_cleanup_errors=True)
        try:
            for rank in range(count):
                self.workers.append(self._start(rank, count))
        except BaseException:
            self.close()
            raise

    def ask(self, worker: Worker, command: bytes, is_timed: bool) -> None:
        """A command that may take any time, such as a download, needs only to show a pulse."""
        self.require_alive()
        worker.asked_at = worker.heard_at = time.monotonic()
        worker.is_timed, worker.error = is_timed, None
        try:
            worker.connection.send_bytes(command)
        except OSError:
            self._lost(worker)

    def ready(self, workers: Collection[Worker]) -> list[Worker]:
        """Wait a moment for any of them to speak. It can be interrupted."""
        self.require_alive()
        spoke = wait([worker.connection for worker in workers if worker.asked_at], 0.2)
        return [worker for worker in workers if worker.connection in spoke]

    def listen(self, worker: Worker) -> None:
        try:
            kind, content = pickle.loads(worker.connection.recv_bytes())
        except (EOFError, OSError):
            self._lost(worker)
        worker.heard_at = time.monotonic()
        if kind == PULSE:
            worker.place = content
            return
        worker.asked_at, worker.result = None, content
        if kind == ERROR:
            worker.error, trace = content
            content[0].add_note(f"In rank {worker.rank}:\n{trace}")

    def check(self, crew: Collection[Worker], may_refuse: bool) -> None:
        """`crew` wait for each other. With `may_refuse`, one's error does not hold up the rest."""
        for worker in self.workers:
            if worker.process.poll() is not None:
                self._lost(worker)
        now, owing = time.monotonic(), [worker for worker in crew if worker.asked_at]
        if not owing or any(worker.connection.poll() for worker in owing):
            return
        for worker in () if may_refuse else crew:
            if worker.error and now - worker.heard_at > _GRACE_SECONDS:
                self.fail_with(worker)
        late = any(x.is_timed and now - (x.asked_at or now) > self._timeout for x in owing)
        for worker in owing:
            if now - worker.heard_at > (self._timeout / 2 if late else self._timeout):
                self._fail(f"rank {worker.rank} hangs: it has stopped responding")
        if late:
            working = [x for x in owing if not any(name in x.place[0] for name in _WAITING_IN)]
            places = (f"rank {x.rank} hangs at {x.place[0]}:{x.place[1]}" for x in working or owing)
            self._fail(f"{'; '.join(places)} (distributed_timeout_seconds={self._timeout:g})")

    def fail_with(self, worker: Worker) -> NoReturn:
        time.sleep(0.1)  # a rank's error is often the echo of another's death
        for dead in (x for x in self.workers if x.process.poll() is not None):
            self._lost(dead)
        self._fail(f"rank {worker.rank} failed: {worker.error!r}", worker.error)

    def require_alive(self) -> None:
        if self._failure:
            raise RuntimeError(f"the workers have been stopped, because {self._failure}")

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child
            return
        for worker in self.workers:
            worker.connection.close()
        deadline = time.monotonic() + (0 if self._failure else 2)
        for worker in self.workers:
            try:
                worker.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                worker.process.kill()
                worker.process.wait()
        self.folder.cleanup()

    def _lost(self, worker: Worker) -> NoReturn:
        try:
            status = worker.process.wait(2)
        except subprocess.TimeoutExpired:
            self._fail(f"rank {worker.rank} hangs: it has stopped responding")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._fail(f"rank {worker.rank} died ({cause})")

    def _fail(self, failure: str, cause: Exception | None = None) -> NoReturn:
        self._failure = failure
        self.close()
        raise RuntimeError(failure) from cause

    def _start(self, rank: int, count: int) -> Worker:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        variables = {"OMP_NUM_THREADS": str(max(1, cores // count)), "PYTHONHASHSEED": "0"}
        variables |= {**os.environ, "TMPDIR": self.folder.name, "PYTHONUNBUFFERED": "1"}
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = socket.socketpair()
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(self._timeout), 0)
            )
        arguments = str(theirs.fileno()), str(self._owner)
        with theirs:
            # A module of its own, not a copy of the caller's script; and out of reach of Ctrl-C.
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", *arguments],
                env=variables, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()],
                start_new_session=True,
            )  # fmt: skip
        return Worker(rank, process, Connection(ours.detach()))


def command(method: str, *arguments: Any) -> bytes:
    """Classes from a script or a notebook travel by value."""
    try:
        return cloudpickle.dumps((method, arguments))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise ValueError(f"an argument cannot be sent to the workers: {error}") from error
