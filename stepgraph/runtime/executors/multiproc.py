"""The multiprocess executor: a local worker process for each rank.

The caller's process runs no step. It hands out requests, and so decides for all ranks when each
has arrived. It asks for a few steps at a time and collects the outputs.
"""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stepgraph.config import EngineConfig
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.engine.closable_lock import ClosableLock
from stepgraph.runtime.engine.feature import EngineNotReadyError
from stepgraph.runtime.engine.leader import LeaderElection
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import EngineInfo, Executor, Method
from stepgraph.runtime.executors.load_estimate import estimate_load
from stepgraph.runtime.executors.processes import (
    Worker,
    WorkerProcesses,
    pickle_command,
    worker_environment,
)
from stepgraph.runtime.executors.worker_commands import WorkerOutputs
from stepgraph.runtime.executors.worker_setup import worker_setups
from stepgraph.runtime.interrupts import uninterrupted
from stepgraph.runtime.request import SequenceDelta
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.runtime.weights.updates import copied_to_host


@dataclass(eq=False)
class Replica:
    """The workers of one data-parallel replica, and the requests that they have."""

    workers: list[Worker]
    # Not yet submitted. A caller may just drop one, as with a stream that it never reads.
    prepared: weakref.WeakSet["RemoteRequest"] = field(default_factory=weakref.WeakSet)
    running_load: float = 0.0
    num_running: int = 0
    takes_requests: bool = True  # False while it finishes its own, and is about to be stopped
    # Request ids for its next `run` command.
    submitted: list[int] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)

    @property
    def load(self) -> float:
        return self.running_load + sum(request.load for request in self.prepared)

    @property
    def num_unfinished(self) -> int:
        """It needs no lock: a request is counted as running before it leaves `prepared`."""
        return len(self.prepared) + self.num_running


@dataclass(eq=False)
class WorkerGroup:
    """Replicas that step together: all of them if they share experts, and else one."""

    replicas: list[Replica]
    pending_command: str | None = None
    not_ready: str | None = None  # why its last `run` command took no step

    @property
    def workers(self) -> list[Worker]:
        return [worker for replica in self.replicas for worker in replica.workers]


@dataclass(eq=False)
class RemoteRequest:
    """What the caller's process knows of a request that a replica has."""

    id: int
    replica: Replica
    load: float
    output_queue: deque["RemoteRequest"] | None = None  # None until it is submitted
    output: RequestOutput | None = None
    # Only if it is streamed.
    delta_queue: deque[tuple["RemoteRequest", SequenceDelta]] | None = None
    prompt: str | None = None
    prompt_token_ids: Any = None


_CommandFor = Callable[[Replica, Worker], bytes]


class MultiprocExecutor(Executor[RemoteRequest]):
    """Owns the worker processes, and the requests that are with them."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._lock = ClosableLock()
        self._turnstile = threading.Lock()
        self._election = LeaderElection()
        self._next_id = itertools.count()
        self._running: dict[int, RemoteRequest] = {}
        self._aborts: deque[RemoteRequest] = deque()

        self.processes = self._start_processes()
        self._replicas = self._as_replicas(self.processes.workers)
        self._groups = [WorkerGroup(self._replicas)]  # at start-up all ranks wait for each other
        try:
            info = self._build_engines()
        except BaseException:
            self.close()
            raise
        self.info = replace(info, max_num_seqs=info.max_num_seqs * len(self._replicas))
        if not config.enable_expert_parallel:
            self._groups = [WorkerGroup([replica]) for replica in self._replicas]

    def prepare(
        self, raw_requests: Sequence[RawRequest], streamed: bool = False
    ) -> list[RemoteRequest]:
        with self._before_the_leader():
            by_id = {next(self._next_id): raw for raw in raw_requests}
            requests = self._assign_to_replicas(by_id)
            assigned: dict[Replica, dict[int, RawRequest]] = {x: {} for x in self._replicas}
            for request_id, raw in by_id.items():
                assigned[requests[request_id].replica][request_id] = raw
            try:
                commands = {x: pickle_command("prepare", assigned[x], streamed) for x in assigned}
                groups = [x for x in self._groups if any(map(assigned.get, x.replicas))]
                self._execute("prepare", lambda replica, _: commands[replica], groups)
            except BaseException:
                self._aborts += requests.values()
                raise
            for replica in (replica for group in groups for replica in group.replicas):
                for request_id, prompt in replica.workers[-1].result.items():
                    request = requests[request_id]
                    request.prompt, request.prompt_token_ids = prompt
            return [requests[request_id] for request_id in by_id]

    def submit(
        self,
        requests: Sequence[RemoteRequest],
        output_queue: deque[RemoteRequest],
        delta_queue: deque[tuple[RemoteRequest, SequenceDelta]] | None = None,
    ) -> None:
        with self._before_the_leader(), uninterrupted():
            for request in requests:
                request.output_queue = output_queue
                request.delta_queue = delta_queue
                self._running[request.id] = request
                replica = request.replica
                replica.submitted.append(request.id)
                replica.num_running += 1
                replica.running_load += request.load
                replica.prepared.discard(request)

    def next_output(
        self, output_queue: deque[RemoteRequest]
    ) -> tuple[RemoteRequest, RequestOutput]:
        self.run_until(lambda: output_queue)
        request = output_queue.popleft()
        assert request.output
        return request, request.output

    def has_output(self, output_queue: deque[RemoteRequest]) -> bool:
        return bool(output_queue)

    def take_outputs(self, output_queue: deque[RemoteRequest]) -> list[tuple[RemoteRequest, Any]]:
        finished = [output_queue.popleft() for _ in range(len(output_queue))]
        return [(request, request.output) for request in finished]

    def run_until(self, done: Callable[[], object]) -> None:
        def lead() -> None:
            while not done():
                with self._turnstile:  # waits for other threads' commands
                    pass
                with self._exclusive():
                    if not done():
                        self._require_ready()
                        self._keep_running(self._groups)

        self._election.lead_or_follow(done, lead)

    def end_call(self, requests: Sequence[RemoteRequest]) -> None:
        self._aborts += [request for request in requests if not request.output]

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def collective_rpc(self, method: Method, /, *arguments: Any, **keywords: Any) -> list[Any]:
        if method == "load_weights":
            arguments = (copied_to_host(*arguments, **keywords),)
            keywords = {}
        with self._before_the_leader():
            return self._call(method, arguments, keywords)

    def check_health(self) -> None:
        with self._before_the_leader():
            self.processes.check_health([], may_refuse=False)

    def close(self) -> None:
        self._lock.close(self.processes.close)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.of_remote_engine(self._config, self.info.architecture)

    def _start_processes(self) -> WorkerProcesses:
        config = self._config
        self._setups = worker_setups(config)
        variables = dict.fromkeys(range(config.world_size), worker_environment(config.world_size))
        return WorkerProcesses(variables, config.distributed_timeout_seconds)

    def _build_engines(self) -> EngineInfo:
        """Returns the first rank's."""
        rendezvous_file = os.path.join(self.processes.folder, "ranks")

        def start(replica: Replica, worker: Worker) -> bytes:
            return pickle_command("start", self._setups[worker.rank], rendezvous_file)

        self._execute("start", start, self._groups)
        return self.processes.workers[0].result

    def _as_replicas(self, workers: list[Worker]) -> list[Replica]:
        size = self._config.ranks_per_replica
        return [Replica(workers[start : start + size]) for start in range(0, len(workers), size)]

    def _assign_to_replicas(self, raw_requests: dict[int, RawRequest]) -> dict[int, RemoteRequest]:
        """The largest request first, each to the replica with the least load."""
        loads = {x: estimate_load(raw, self.info.max_model_len) for x, raw in raw_requests.items()}
        planned = {replica: replica.load for replica in self._replicas if replica.takes_requests}
        requests = {}
        for request_id in sorted(loads, key=loads.__getitem__, reverse=True):
            replica = min(planned, key=planned.__getitem__)
            planned[replica] += loads[request_id]
            requests[request_id] = RemoteRequest(request_id, replica, loads[request_id])
            replica.prepared.add(requests[request_id])
        return requests

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock.held():
            with uninterrupted():
                while self._aborts:
                    request = self._aborts.popleft()
                    self._retire(request.id)
                    request.replica.prepared.discard(request)
                    request.replica.aborted.append(request.id)
            yield

    @contextlib.contextmanager
    def _before_the_leader(self) -> Iterator[None]:
        """Python's locks are not fair: without the turnstile, the leader would always win."""
        with self._turnstile, self._exclusive():
            yield

    def _retire(self, request_id: int) -> RemoteRequest | None:
        request = self._running.pop(request_id, None)
        if request:
            request.replica.running_load -= request.load
            request.replica.num_running -= 1
        return request

    def _call(
        self, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Any]:
        # Aborts go first, so that the method sees them done.
        self._execute("run", functools.partial(_run_command, take_steps=False), self._groups)
        return self._ask_all("call", method, arguments, keywords)

    def _ask_all(self, name: str, *arguments: Any) -> list[Any]:
        """Each rank's result of one command."""
        command = pickle_command(name, *arguments)
        self._execute(name, lambda *_: command, self._groups)
        return [worker.result for worker in self.processes.workers]

    def _require_ready(self) -> None:
        """Raise once for each refusal. The next call asks the workers again."""
        for group in self._groups:
            if reason := group.not_ready:
                group.not_ready = None
                raise EngineNotReadyError(reason)

    def _keep_running(self, groups: list[WorkerGroup]) -> None:
        """Ask the idle ones of `groups` for more steps, and listen to all for a moment."""
        for group in groups:
            has_work = any(replica.num_running for replica in group.replicas)
            if has_work and not group.pending_command:
                self._send("run", functools.partial(_run_command, take_steps=True), group)
        self._receive([group for group in self._groups if group.pending_command])

    def _execute(self, name: str, command_for: _CommandFor, groups: list[WorkerGroup]) -> None:
        """Have `groups` carry out a command, while the other groups keep stepping."""
        others = [group for group in self._groups if group not in groups]

        def wait_for_replies() -> None:
            while any(group.pending_command for group in groups):
                self._keep_running(others)

        wait_for_replies()
        for group in groups:
            self._send(name, command_for, group)
        wait_for_replies()

        errors = [worker.error for group in groups for worker in group.workers if worker.error]
        if errors:
            raise errors[0]

    def _send(self, name: str, command_for: _CommandFor, group: WorkerGroup) -> None:
        commands = [
            (worker, command_for(replica, worker))
            for replica in group.replicas
            for worker in replica.workers
        ]
        with uninterrupted():
            for worker, command in commands:
                self.processes.send(worker, command, is_timed=name == "run")
            group.pending_command = name
            if name == "run":
                for replica in group.replicas:
                    replica.submitted = []
                    replica.aborted = []

    def _receive(self, groups: list[WorkerGroup]) -> None:
        self._lock.require_open()
        ready = self.processes.poll([worker for group in groups for worker in group.workers])
        with uninterrupted():
            for worker in ready:
                self.processes.receive(worker)
            for group in groups:
                command = group.pending_command
                self.processes.check_health(group.workers, may_refuse=command == "prepare")
                if any(worker.owes_reply for worker in group.workers):
                    continue
                group.pending_command = None
                if command == "run":
                    self._take_outputs(group)
        self._election.wake_finished()

    def _take_outputs(self, group: WorkerGroup) -> None:
        if failed := [worker for worker in group.workers if worker.error]:
            first = min(failed, key=lambda worker: worker.heard_at)
            if len(group.workers) > 1:  # their steps no longer match
                self.processes.fail_with(first)
            assert first.error
            raise first.error

        reasons = [worker.result.not_ready for worker in group.workers]
        group.not_ready = next(filter(None, reasons), None)
        for replica in group.replicas:
            outputs: WorkerOutputs = replica.workers[-1].result
            for request_id, delta in outputs.deltas:
                request = self._running.get(request_id)
                if request and request.delta_queue is not None:
                    request.delta_queue.append((request, delta))
            for request_id, output in outputs.finished.items():
                request = self._retire(request_id)
                if request and request.output_queue is not None:
                    output.request_id = str(request_id)
                    request.output = output
                    request.output_queue.append(request)


def _run_command(replica: Replica, worker: Worker, take_steps: bool) -> bytes:
    return pickle_command("run", replica.submitted, replica.aborted, take_steps)
