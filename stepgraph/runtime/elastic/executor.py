"""The parent's side of elastic scaling.

A rank keeps its number of slots for experts, so its weights' shapes, its compiled program and its
KV cache all stay. More replicas hold more copies of the experts.

To grow, new ranks are built while steps go on. To shrink, the last replicas finish their requests,
and the others take their experts. Then steps pause, and the ranks of the new size form groups and
warm up in them. Until all have, the old groups are kept to go back to.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stepgraph.config import EngineConfig, checks
from stepgraph.config.parallel import MAX_RANKS
from stepgraph.metrics import Metric, with_totals_of
from stepgraph.runtime.assembly.template import RankTemplate
from stepgraph.runtime.distributed.topology import collective_timeout
from stepgraph.runtime.elastic import worker as worker_main
from stepgraph.runtime.elastic.devices import RankDevices
from stepgraph.runtime.elastic.groups import Roster
from stepgraph.runtime.elastic.sizes import config_of_new_ranks, config_of_rank, require_slots
from stepgraph.runtime.executors.executor import EngineInfo, Method
from stepgraph.runtime.executors.multiproc import MultiprocExecutor, Replica
from stepgraph.runtime.executors.processes import Worker, WorkerProcesses, pickle_command
from stepgraph.runtime.executors.worker_setup import RegisteredCode, WorkerSetup
from stepgraph.runtime.interrupts import uninterrupted

_DRAIN_POLL_SECONDS = 0.02
_DYING_SECONDS = 5


class ElasticExecutor(MultiprocExecutor):
    """Its workers can be joined by more, and its last ones can leave."""

    def __init__(self, config: EngineConfig) -> None:
        self._devices = RankDevices(config)
        self._code = RegisteredCode.needed_by(config)
        self._scaling = threading.Lock()
        self._generations = itertools.count()
        self._stopped_totals: list[Metric] | None = None  # of the replicas that have left
        super().__init__(config)

    def scale(self, num_replicas: int, drain_timeout: float, takes_steps: bool) -> None:
        checks.integer("new_data_parallel_size", num_replicas, 1, MAX_RANKS)
        checks.number("drain_timeout", drain_timeout, 0, 1e9)
        if not self._scaling.acquire(blocking=False):
            raise RuntimeError("the engine is being scaled already; try when that has ended")
        try:
            if num_replicas == len(self._replicas):
                return
            self._devices.require_room(num_replicas)
            with self._before_the_leader():
                num_experts, num_slots = self._ask_all("expert_slots")[0]
            require_slots(self._config, num_replicas, num_experts, num_slots)
            if num_replicas > len(self._replicas):
                self._grow(num_replicas, num_experts, num_slots)
            else:
                self._shrink(num_replicas, drain_timeout, takes_steps)
        finally:
            self._scaling.release()

    def _start_processes(self) -> WorkerProcesses:
        return self._spawn(range(self._config.world_size))

    def _build_engines(self) -> EngineInfo:
        return self._build(self.processes, self._config, templates={})

    def _call(
        self, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Any]:
        results = super()._call(method, arguments, keywords)
        if method == "metrics" and self._stopped_totals:
            results[0] = with_totals_of(results[0], self._stopped_totals)
        return results

    def _grow(self, num_replicas: int, num_experts: int, num_slots: int) -> None:
        with self._before_the_leader():
            templates = self._ask_all("template")
        config = config_of_new_ranks(
            self._config, num_replicas, num_experts, num_slots, next(self._generations)
        )
        ranks = range(len(templates), config.world_size)
        joiners = self._spawn(ranks)
        try:
            with self._as_failed_change(num_replicas):
                self._build(joiners, config, {x: templates[x % len(templates)] for x in ranks})
            with self._before_the_leader():
                self._switch(num_replicas, joiners)
        finally:
            joiners.close(at_once=True)

    def _shrink(self, num_replicas: int, drain_timeout: float, takes_steps: bool) -> None:
        leaving = self._replicas[num_replicas:]
        try:
            with self._before_the_leader():
                for replica in leaving:
                    replica.takes_requests = False
            self._drain(leaving, drain_timeout, takes_steps)
            with self._before_the_leader():
                self._vacate(num_replicas * self._config.ranks_per_replica)
                self._switch(num_replicas, joiners=None)
        finally:
            for replica in leaving:
                replica.takes_requests = True

    def _drain(self, leaving: list[Replica], timeout: float, takes_steps: bool) -> None:
        deadline = time.monotonic() + timeout

        def count_requests() -> int:
            return sum(replica.num_unfinished for replica in leaving)

        def has_ended() -> bool:
            return not count_requests() or time.monotonic() > deadline

        while not has_ended():
            if takes_steps:
                self.run_until(has_ended)
            else:
                time.sleep(_DRAIN_POLL_SECONDS)
                with self._before_the_leader():  # it applies aborts
                    pass
        if count := count_requests():
            raise TimeoutError(
                f"after drain_timeout={timeout:g} seconds, the replicas that would leave have "
                f"{count} unfinished requests; the engine keeps its {len(self._replicas)} replicas"
            )

    def _vacate(self, num_ranks: int) -> None:
        self._ask_all("settle")
        with uninterrupted():
            try:
                self._ask_all("vacate", num_ranks)
            except Exception:
                # Some layers have moved and their tables have not, so no step may run again.
                for worker in self.processes.workers:
                    if worker.error:
                        self.processes.fail_with(worker)
                raise

    def _switch(self, num_replicas: int, joiners: WorkerProcesses | None) -> None:
        """Steps are paused."""
        ranks_per_replica = self._config.ranks_per_replica
        reports = super()._call("metrics", (), {})[::ranks_per_replica]
        placements = self._ask_all("settle")[0]
        states = self._ask_all("host_state") if joiners else []
        roster = self._roster(num_replicas, self.processes)
        staying = self.processes.workers[: len(roster.gpus)]

        def regroup(worker: Worker) -> bytes:
            is_new = worker.rank >= len(staying)
            state = states[worker.rank % len(states)] if is_new else None
            return pickle_command("regroup", roster, placements, state)

        commands = [regroup(x) for x in (*staying, *(joiners.workers if joiners else ()))]
        is_committed = False
        try:
            with uninterrupted():
                for worker in staying:
                    self.processes.send(worker, commands[worker.rank], is_timed=False)
            with self._as_failed_change(num_replicas):
                self._await_regroup(roster, staying, joiners, commands)
            with uninterrupted():
                is_committed = True
                self._commit(num_replicas, joiners, reports[num_replicas:])
        finally:
            if not is_committed:
                with uninterrupted():
                    self._roll_back(roster, placements, joiners)

    def _await_regroup(
        self,
        roster: Roster,
        staying: list[Worker],
        joiners: WorkerProcesses | None,
        commands: list[bytes],
    ) -> None:
        """Raise as soon as one rank has failed, since the others may be waiting for it."""
        parties = [(self.processes, staying)]
        if joiners:
            parties.insert(0, (joiners, joiners.workers))  # their death is the others' error
            for worker in joiners.workers:
                joiners.send(worker, commands[worker.rank], is_timed=True)
        workers = [worker for _, party in parties for worker in party]
        while any(worker.owes_reply for worker in workers):
            for processes, party in parties:
                self._listen(processes, party)
            failed = [x for x in workers if not x.owes_reply and (x.error or x.result)]
            if failed:
                first = min(failed, key=lambda worker: worker.heard_at)
                if joiners:
                    self._raise_if_one_is_dying(joiners, roster)
                raise RuntimeError(f"rank {first.rank} failed: {first.error or first.result}")
        if joiners:
            joiners.require_none_dead()

    def _raise_if_one_is_dying(self, joiners: WorkerProcesses, roster: Roster) -> None:
        """Its peers lose their connections well before a process has given up its GPU and ended."""
        roster.abandoned_file.touch()  # those that live now reply
        deadline = time.monotonic() + _DYING_SECONDS
        while any(x.owes_reply for x in joiners.workers) and time.monotonic() < deadline:
            self._listen(joiners, joiners.workers)

    def _commit(
        self, num_replicas: int, joiners: WorkerProcesses | None, stopped: list[list[Metric]]
    ) -> None:
        if joiners:
            self._replicas += self._as_replicas(joiners.workers)
            self.processes.adopt(joiners)
        del self._replicas[num_replicas:]
        self.processes.stop_from(num_replicas * self._config.ranks_per_replica)
        for report in stopped:
            earlier = self._stopped_totals
            self._stopped_totals = with_totals_of(report, earlier) if earlier else report
        max_num_seqs = self.info.max_num_seqs // self.info.num_replicas * num_replicas
        self.info = replace(self.info, num_replicas=num_replicas, max_num_seqs=max_num_seqs)
        self._ask_all("commit")

    def _roll_back(
        self, roster: Roster, placements: list[np.ndarray], joiners: WorkerProcesses | None
    ) -> None:
        if joiners:
            joiners.close(at_once=True)
        if self.processes.has_failed:
            return
        roster.abandoned_file.touch()
        while busy := [worker for worker in self.processes.workers if worker.owes_reply]:
            self._listen(self.processes, busy)
        self._ask_all("roll_back", placements)

    def _spawn(self, ranks: range) -> WorkerProcesses:
        variables = {rank: self._devices.environment(rank) for rank in ranks}
        timeout = self._config.distributed_timeout_seconds
        return WorkerProcesses(variables, timeout, worker_main.__name__)

    def _roster(self, num_replicas: int, processes: WorkerProcesses) -> Roster:
        size = self._config.ranks_per_replica
        return Roster(
            gpus=self._devices.gpus[: num_replicas * size],
            ranks_per_replica=size,
            timeout=collective_timeout(self._config),
            rendezvous_file=Path(processes.folder, f"ranks-{next(self._generations)}"),
        )

    def _build(
        self, processes: WorkerProcesses, config: EngineConfig, templates: dict[int, RankTemplate]
    ) -> EngineInfo:
        """Build the engines of workers that have just been started."""
        devices = self._devices
        roster = self._roster(config.data_parallel_size, processes)
        first_rank = processes.workers[0].rank

        def enter(worker: Worker) -> bytes:
            device = None if devices.gpus[worker.rank] is None else 0
            own_config = config_of_rank(config, worker.rank)
            setup = WorkerSetup(own_config, worker.rank, device, self._code)
            return pickle_command("enter", setup, roster)

        def build(worker: Worker) -> bytes:
            free_bytes = devices.share_of_free_memory(worker.rank, worker.result, first_rank)
            template = templates.get(worker.rank)
            return pickle_command("build", free_bytes, devices.max_replicas, template)

        # Ranks that join download nothing, and one that is stuck would block every later change.
        is_timed = bool(templates)
        self._run(processes, enter, is_timed)
        self._run(processes, lambda _: pickle_command("free_bytes"), is_timed)
        self._run(processes, build, is_timed)
        return processes.workers[0].result

    def _run(
        self, processes: WorkerProcesses, command_for: Callable[[Worker], bytes], is_timed: bool
    ) -> None:
        """`_execute`, also for workers that are in no replica yet."""
        workers = processes.workers
        for worker in workers:
            processes.send(worker, command_for(worker), is_timed)
        while any(worker.owes_reply for worker in workers):
            self._listen(processes, workers)
        for worker in workers:
            if worker.error:
                raise worker.error

    def _listen(self, processes: WorkerProcesses, workers: list[Worker]) -> None:
        self._lock.require_open()
        ready = processes.poll(workers) if any(x.owes_reply for x in workers) else []
        with uninterrupted():
            for worker in ready:
                processes.receive(worker)
            processes.check_health(workers, may_refuse=False)

    @contextlib.contextmanager
    def _as_failed_change(self, num_replicas: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.processes.has_failed or self._lock.closed:
                raise
            raise RuntimeError(
                f"the engine keeps its {len(self._replicas)} replicas, and was not scaled to "
                f"{num_replicas}: {error}"
            ) from error
