"""Starting workers, talking to them, and noticing when one dies or hangs."""

import contextlib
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
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import cloudpickle

from stepgraph.runtime.executors import worker as worker_main
from stepgraph.runtime.executors.worker import Message

_GRACE_SECONDS = 10
"""For the other ranks to fail too, once one has."""
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 2
_WAITING_FILES = (
    "torch/distributed/",
    "torch/cuda/",
    "kernels/collectives.py",
    "distributed/pipeline.py",
)
"""A rank that is stuck in one of these waits for another rank, and is not the cause of a hang."""


@dataclass
class Worker:
    """One worker process, and the state of its latest command."""

    rank: int
    process: subprocess.Popen[bytes]
    connection: Connection
    owes_reply: bool = False
    asked_at: float = 0.0
    heard_at: float = 0.0
    is_timed: bool = False
    location: tuple[str, int] = ("", 0)  # the file and line in its last heartbeat
    result: Any = None
    error: Exception | None = None


class WorkerProcesses:
    """Owns the workers and their temporary folder. If one fails, it stops them all."""

    def __init__(
        self,
        variables: Mapping[int, Mapping[str, str]],
        timeout_seconds: float,
        module: str = worker_main.__name__,
    ) -> None:
        """`variables` has the environment of each rank that is to run `module`."""
        self.workers: list[Worker] = []
        self.timeout_seconds = timeout_seconds
        self._failure = ""
        self._owner = os.getpid()
        self._folders = contextlib.ExitStack()
        self.folder = self._folders.enter_context(
            tempfile.TemporaryDirectory(prefix="stepgraph-", ignore_cleanup_errors=True)
        )
        """The ranks meet through files in it, so that no port has to listen for them."""
        try:
            for rank, own in variables.items():
                self.workers.append(self._start(rank, module, {**own, "TMPDIR": self.folder}))
        except BaseException:
            self.close()
            raise

    def send(self, worker: Worker, command: bytes, is_timed: bool) -> None:
        """A command that is not timed, such as one that downloads, needs only heartbeats."""
        self._require_alive()
        worker.owes_reply = True
        worker.asked_at = worker.heard_at = time.monotonic()
        worker.is_timed = is_timed
        worker.error = None
        try:
            worker.connection.send_bytes(command)
        except OSError:
            self._fail_lost(worker)

    def poll(self, workers: Collection[Worker]) -> list[Worker]:
        """Those that have a message, after a short wait for any. It can be interrupted."""
        self._require_alive()
        ready = wait([worker.connection for worker in workers if worker.owes_reply], _POLL_SECONDS)
        return [worker for worker in workers if worker.connection in ready]

    def receive(self, worker: Worker) -> None:
        try:
            kind, content = pickle.loads(worker.connection.recv_bytes())
        except (EOFError, OSError):
            self._fail_lost(worker)
        worker.heard_at = time.monotonic()
        if kind == Message.HEARTBEAT:
            worker.location = content
            return
        worker.owes_reply = False
        worker.result = content
        if kind == Message.ERROR:
            error, trace = content
            error.add_note(f"In rank {worker.rank}:\n{trace}")
            worker.error = error

    def check_health(self, group: Collection[Worker], may_refuse: bool) -> None:
        """Raise if a worker has died, or if `group`, whose ranks wait for each other, hangs.

        With `may_refuse`, one rank's error does not hold up the others.
        """
        self.require_none_dead()
        busy = [worker for worker in group if worker.owes_reply]
        if not busy or any(worker.connection.poll() for worker in busy):
            return

        now = time.monotonic()
        if not may_refuse:
            for worker in group:
                if worker.error and now - worker.heard_at > _GRACE_SECONDS:
                    self.fail_with(worker)

        timeout = self.timeout_seconds
        is_late = any(worker.is_timed and now - worker.asked_at > timeout for worker in busy)
        for worker in busy:
            if now - worker.heard_at > (timeout / 2 if is_late else timeout):
                self._fail(f"rank {worker.rank} hangs: it has stopped responding")
        if is_late:
            self._fail(f"{_describe_hang(busy)} (distributed_timeout_seconds={timeout:g})")

    @property
    def has_failed(self) -> bool:
        return bool(self._failure)

    def require_none_dead(self) -> None:
        for worker in self.workers:
            if worker.process.poll() is not None:
                self._fail_lost(worker)

    def fail_with(self, worker: Worker) -> NoReturn:
        time.sleep(0.1)  # a rank's error is often the result of another's death
        self.require_none_dead()
        self._fail(f"rank {worker.rank} failed: {worker.error!r}", worker.error)

    def adopt(self, other: "WorkerProcesses") -> None:
        """Take over its workers and its folder. Closing it then does nothing."""
        self.workers += other.workers
        other.workers = []
        self._folders.enter_context(other._folders.pop_all())

    def stop_from(self, rank: int) -> None:
        """Stop the last workers, which are idle."""
        leaving = self.workers[rank:]
        del self.workers[rank:]
        _stop(leaving, _EXIT_SECONDS)

    def close(self, at_once: bool = False) -> None:
        if os.getpid() != self._owner:  # a forked child
            return
        _stop(self.workers, 0 if at_once or self._failure else _EXIT_SECONDS)
        self._folders.close()

    def _require_alive(self) -> None:
        if self._failure:
            raise RuntimeError(f"the workers have been stopped, because {self._failure}")

    def _fail_lost(self, worker: Worker) -> NoReturn:
        try:
            status = worker.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._fail(f"rank {worker.rank} hangs: it has stopped responding")
        self._fail(f"rank {worker.rank} died ({describe_exit(status)})")

    def _fail(self, failure: str, cause: Exception | None = None) -> NoReturn:
        self._failure = failure
        self.close()
        raise RuntimeError(failure) from cause

    def _start(self, rank: int, module: str, variables: dict[str, str]) -> Worker:
        ours, theirs = socket.socketpair()
        timeval = struct.pack("ll", math.ceil(self.timeout_seconds), 0)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        process = start_module(module, theirs, variables)
        return Worker(rank, process, Connection(ours.detach()))


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def worker_environment(num_workers: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    num_threads = max(1, count_cores() // num_workers)
    defaults = {"OMP_NUM_THREADS": str(num_threads), "PYTHONHASHSEED": "0"}
    forced = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return defaults | dict(os.environ) | forced


def start_module(
    module: str, connection: socket.socket, variables: dict[str, str]
) -> subprocess.Popen[bytes]:
    """Run a module of ours, and hand `connection` over to it. The caller needs no main guard."""
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with connection:
        return subprocess.Popen(
            [sys.executable, "-m", module, str(connection.fileno()), str(os.getpid())],
            env=os.environ | variables | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            pass_fds=[connection.fileno()],
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )


def describe_exit(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def pickle_command(method: str, *arguments: Any) -> bytes:
    """A call of a method of `WorkerCommands`. Classes from a script or notebook travel by value."""
    try:
        return cloudpickle.dumps((method, arguments))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise ValueError(f"an argument cannot be sent to the workers: {error}") from error


def _stop(workers: Collection[Worker], grace_seconds: float) -> None:
    for worker in workers:
        worker.connection.close()
    deadline = time.monotonic() + grace_seconds
    for worker in workers:
        try:
            worker.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            worker.process.kill()
            worker.process.wait()


def _describe_hang(busy: list[Worker]) -> str:
    stuck = [x for x in busy if not any(name in x.location[0] for name in _WAITING_FILES)]
    return "; ".join(
        f"rank {worker.rank} hangs at {worker.location[0]}:{worker.location[1]}"
        for worker in stuck or busy
    )
