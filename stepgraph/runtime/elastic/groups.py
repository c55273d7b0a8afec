"""Process groups for one number of replicas, made beside those in use and swapped in.

They stand alone, because torch's default group cannot change its size. That one has only a
replica's ranks. A tensor group is named by ranks within its replica, so that all replicas can run
one compiled program.
"""

import contextlib
import datetime
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stepgraph import torch_private
from stepgraph.kernels.collectives import ProcessGroups
from stepgraph.runtime.distributed.topology import Group, Topology

_UNUSED_TAG = 2**31 - 1

GroupTable = dict[tuple[int, ...], ProcessGroups]


class ResizableGroup(Group):
    """Replicas come and go at the end, so a rank's index stays."""

    def resize(self, like: Group) -> None:
        object.__setattr__(self, "ranks", like.ranks)


@dataclass(frozen=True)
class Roster:
    """The ranks that are to form groups, and where they meet."""

    gpus: list[int | None]
    """Of each rank."""
    ranks_per_replica: int
    timeout: datetime.timedelta
    rendezvous_file: Path

    @property
    def abandoned_file(self) -> Path:
        """The parent makes it to call the change off, since ranks that wait read no commands."""
        return self.rendezvous_file.with_suffix(".abandoned")

    def topology(self, rank: int) -> Topology:
        size = self.ranks_per_replica
        replica, shard = divmod(rank, size)
        shards = Group(tuple(range(size)), shard) if size > 1 else None
        everyone = ResizableGroup(tuple(range(len(self.gpus))), rank)
        return Topology(
            world_group=everyone,
            tensor_group=shards,
            replica_group=shards,
            lockstep_group=ResizableGroup(everyone.ranks[shard::size], replica),
            expert_group=everyone,
            eplb_group=everyone,
            replica_index=replica,
        )

    def connect(self, rank: int, table: GroupTable, across_replicas: bool = True) -> None:
        """Add this rank's groups to `table`. It waits for their other ranks."""
        topology = self.topology(rank)
        first = topology.replica_index * self.ranks_per_replica
        wanted = [(topology.replica_group, first)]
        if across_replicas:
            wanted += [(topology.lockstep_group, 0), (topology.eplb_group, 0)]
        for group, offset in wanted:
            if group and group.ranks not in table:
                members = [offset + member for member in group.ranks]
                table[group.ranks] = self._connect_group(group, members)

    def _connect_group(self, group: Group, members: list[int]) -> ProcessGroups:
        files = dist.FileStore(str(self.rendezvous_file), -1)
        files.set_timeout(self.timeout)

        def gloo(name: str) -> Any:
            store = dist.PrefixStore(f"{members} {name}", files)
            backend = dist.ProcessGroupGloo(store, group.index, group.size, self.timeout)
            device = torch.device("cpu")
            return torch_private.standalone_process_group(backend, store, group.ranks, device)

        def nccl() -> Any:
            store = dist.PrefixStore(f"{members} nccl", files)
            options = dist.ProcessGroupNCCL.Options()
            backend = dist.ProcessGroupNCCL(store, group.index, group.size, options)
            device = torch.device("cuda", 0)
            backend.eager_connect_single_device(device)
            return torch_private.standalone_process_group(backend, store, group.ranks, device)

        gpus = {self.gpus[member] for member in members}
        has_distinct_gpus = None not in gpus and len(gpus) == len(members)
        return ProcessGroups(
            world=dist.group.WORLD,
            gloo=gloo("steps"),
            control=gloo("control"),
            nccl=nccl() if has_distinct_gpus else None,
        )


def resize_groups(topology: Topology, like: Topology) -> None:
    """In place, so that all who hold one of its groups follow."""
    for name in ("lockstep_group", "expert_group"):
        getattr(topology, name).resize(getattr(like, name))


def abort_groups(table: GroupTable) -> None:
    """Make their collectives raise, also those that other threads and ranks are waiting in."""
    for groups in list(table.values()):
        for gloo in (groups.gloo, groups.control):
            _close_connections(gloo)
        if groups.nccl:
            groups.nccl.abort()


def release_groups(table: GroupTable) -> None:
    """No CUDA graph may hold them any longer."""
    abort_groups(table)
    for group in itertools.chain.from_iterable(table.values()):
        if group is not None and group is not dist.group.WORLD:
            torch_private.forget_process_group(group)
    table.clear()


def _close_connections(gloo: Any) -> None:
    """Gloo's `abort` does nothing, but a receive that times out closes all of its connections."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                work = gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(datetime.timedelta(milliseconds=1))
