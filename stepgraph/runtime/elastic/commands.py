"""The commands with which a worker starts, and takes part in a change of size."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import replace

import numpy as np
import torch

from stepgraph.kernels.collectives import process_groups
from stepgraph.kernels.moe.expert_parallel import ExpertExchange
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.assembly.memory_profile import largest_step
from stepgraph.runtime.assembly.template import RankTemplate
from stepgraph.runtime.distributed.hosts import all_gpus_are_peers
from stepgraph.runtime.elastic.groups import (
    GroupTable,
    Roster,
    abort_groups,
    release_groups,
    resize_groups,
)
from stepgraph.runtime.elastic.state import HostState, copy_weights
from stepgraph.runtime.eplb.balancer import ExpertBalancer
from stepgraph.runtime.eplb.policy import place_experts
from stepgraph.runtime.executors.executor import EngineInfo
from stepgraph.runtime.executors.worker_commands import WorkerCommands
from stepgraph.runtime.executors.worker_setup import WorkerSetup
from stepgraph.runtime.runner.memory_budget import device_memory
from stepgraph.runtime.weights.updates import WeightUpdater

_POLL_SECONDS = 0.02


class ElasticCommands(WorkerCommands):
    """Owns a rank's process groups. From `regroup` to `commit` or `roll_back` it has two sets."""

    _setup: WorkerSetup
    _roster: Roster
    _new_roster: Roster

    def __init__(self) -> None:
        super().__init__()
        self._groups: GroupTable = {}
        self._new_groups: GroupTable = {}

    # The start, in three commands. Between them, all ranks that start together wait for each other.

    def enter(self, setup: WorkerSetup, roster: Roster) -> None:
        self._setup = setup
        self._roster = roster
        replica, shard = divmod(setup.rank, roster.ranks_per_replica)
        rendezvous_file = f"{roster.rendezvous_file}-replica-{replica}"
        self._enter_process(setup, rendezvous_file, shard, roster.ranks_per_replica)
        if setup.device is not None:
            torch.cuda.synchronize()  # creates this rank's CUDA context, which takes memory

    def free_bytes(self) -> int:
        device = self._setup.device
        return 0 if device is None else device_memory(torch.device("cuda", device))[0]

    def build(
        self, free_bytes: int | None, max_replicas: int, template: RankTemplate | None
    ) -> EngineInfo:
        """With a `template`, the other replicas are running, and this one meets them later."""
        setup = self._setup
        self._roster.connect(setup.rank, self._groups, across_replicas=template is None)
        process_groups.update(self._groups)
        topology = self._roster.topology(setup.rank)
        topology = replace(topology, free_bytes=free_bytes, max_replicas=max_replicas)
        if not all_gpus_are_peers():  # then each replica counts as a host, at any size
            topology = replace(topology, cross_host_group=topology.lockstep_group)
        return self._build(setup, topology, template)

    # What the parent asks of live ranks.

    def expert_slots(self) -> tuple[int, int]:
        """A layer's experts, and a rank's slots for them. It raises if no step may run."""
        self._engine.core.require_ready()
        layer = self._balancer.layers[0]
        return layer.experts.num_experts, layer.placement.shape[1]

    def template(self) -> RankTemplate:
        return RankTemplate.of(self._engine)

    def settle(self) -> list[np.ndarray]:
        """Finish what uses the present groups. Returns each layer's placement."""
        self._engine.core.require_ready()
        with self._engine.driver.exclusive():
            self._engine.core.drain()
            self._balancer.settle()
        return [layer.placement for layer in self._balancer.layers]

    def host_state(self) -> HostState:
        return HostState.of(self._engine)

    def vacate(self, num_ranks: int) -> None:
        """Move experts so that the first ranks have them all. The others keep theirs too."""
        (updater,) = self._engine.features_of(WeightUpdater)
        updater.agree_on_pushed(self._engine.topology.world_group)  # while all ranks are here
        balancer = self._balancer
        placements = []
        with self._engine.driver.exclusive():
            for layer, load in zip(balancer.layers, balancer.total_load(), strict=True):
                old = layer.placement
                kept = place_experts(load, old, (num_ranks, old.shape[1]))
                placements.append(np.concatenate([kept, old[num_ranks:]]))
                balancer.move(layer, old, placements[-1])
            balancer.install(placements)

    # The change.

    def regroup(
        self, roster: Roster, placements: Sequence[np.ndarray], state: HostState | None
    ) -> str | None:
        """Switch to new groups, and run every kind of step in them. Returns why that failed.

        `placements` are those of the old ranks. Only a new rank is given a `state`.
        """
        self._new_roster = roster
        self._all_are_ready = False  # old and new ranks must check that at the same step
        # Nothing here touches the KV cache. An exception in the block would have the driver
        # requeue the requests, and perhaps on only some ranks of the replica.
        with self._engine.driver.exclusive():
            try:
                self._regroup(roster, placements, state)
            except Exception as error:
                return f"{type(error).__name__}: {error}"
        return None

    def commit(self) -> None:
        release_groups(self._groups)
        self._roster = self._new_roster
        self._groups = self._new_groups
        self._new_groups = {}

    def roll_back(self, placements: Sequence[np.ndarray]) -> None:
        """The old groups were not used meanwhile, and no weight of an old rank was written."""
        with self._engine.driver.exclusive():
            self._abort_new_groups()
            self._use(self._roster, self._groups)
            self._balancer.install(placements)
            release_groups(self._new_groups)
            self._new_groups = {}  # a thread that was left behind may still add to the last one
            self._engine.core.warm_up()

    @property
    def _engine(self) -> Engine:
        return self._executor.engine

    @property
    def _balancer(self) -> ExpertBalancer:
        (balancer,) = self._engine.features_of(ExpertBalancer)
        return balancer

    @property
    def _exchange(self) -> ExpertExchange:
        exchange = self._engine.task.context.wiring.expert_exchange
        assert exchange
        return exchange

    def _regroup(
        self, roster: Roster, placements: Sequence[np.ndarray], state: HostState | None
    ) -> None:
        engine = self._engine
        if state:
            state.give_to(engine)
        self._connect(roster)
        self._use(roster, self._new_groups)

        # A new rank is a copy of an old one, experts included.
        num_old_ranks = len(placements[0])
        sources = np.arange(len(roster.gpus)) % num_old_ranks
        self._balancer.install([placement[sources] for placement in placements])
        peers = engine.topology.lockstep_group
        assert peers
        with _if_abandoned(roster, self._abort_new_groups):
            copy_weights(engine.model, peers, num_old_ranks // roster.ranks_per_replica)
            engine.core.runner.dummy_run(largest_step(engine.plan, engine.core.runner))
            engine.core.warm_up()
            if engine.plan.device.type == "cuda":
                torch.cuda.synchronize()

    def _connect(self, roster: Roster) -> None:
        """In a thread that is left behind if a peer dies, since nothing can interrupt it."""
        groups = self._new_groups
        connected: futures.Future[None] = futures.Future()

        def connect() -> None:
            try:
                roster.connect(self._setup.rank, groups)
                connected.set_result(None)
            except Exception as error:
                connected.set_exception(error)

        threading.Thread(target=connect, name="stepgraph-connect", daemon=True).start()
        while not futures.wait([connected], _POLL_SECONDS).done:
            if roster.abandoned_file.exists():
                raise RuntimeError("the change was called off")
        connected.result()

    def _use(self, roster: Roster, groups: GroupTable) -> None:
        engine = self._engine
        engine.core.runner.graphs.clear()
        self._exchange.disconnect()
        if engine.plan.device.type == "cuda":
            torch.cuda.empty_cache()
        process_groups.clear()
        process_groups.update(groups)
        resize_groups(engine.topology, roster.topology(self._setup.rank))

    def _abort_new_groups(self) -> None:
        self._exchange.abort()
        abort_groups(self._new_groups)


@contextlib.contextmanager
def _if_abandoned(roster: Roster, abort: Callable[[], None]) -> Iterator[None]:
    """Call `abort`, in another thread, if the parent calls the change off during the block."""
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            if roster.abandoned_file.exists():
                abort()
                return

    watcher = threading.Thread(target=watch, name="stepgraph-watch", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
