"""Where this process stands among the ranks, and the collectives that they run on the host."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stepgraph.config import EngineConfig
from stepgraph.kernels.collectives import ProcessGroups, process_groups
from stepgraph.models.sharding.tensor_parallel import RankGroup
from stepgraph.runtime.distributed.hosts import groups_across_hosts, reachable_gpus
from stepgraph.runtime.runner.memory_budget import device_memory

_MIN_GROUP_SIZE = 2


class Group(RankGroup):
    """Ranks that have process groups. Its collectives run on the host, through gloo."""

    @property
    def process_groups(self) -> ProcessGroups:
        return process_groups[self.ranks]

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.process_groups.gloo)
        return tensor.tolist()

    def broadcast(self, values: Sequence[int]) -> list[int]:
        """The first rank's values. Every rank passes as many."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.broadcast(tensor, self.ranks[0], self.process_groups.gloo)
        return tensor.tolist()

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.process_groups.gloo)
        return values

    def all_gather_beside_steps(self, value: Any) -> list[Any]:
        """`all_gather_object`, while another thread's steps may be using the group."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self.process_groups.control)
        return values

    def barrier(self) -> None:
        self.all_reduce_max([0])


@dataclass(frozen=True)
class Topology:
    """This rank's groups. A group of one is None.

    Ranks count through tensor-parallel shards, then pipeline stages, then data-parallel replicas.
    """

    world_group: Group | None = None
    """All ranks of all replicas."""
    tensor_group: Group | None = None
    pipeline_group: Group | None = None
    replica_group: Group | None = None
    """All ranks of this replica. They run the same scheduler on the same requests."""
    lockstep_group: Group | None = None
    """This rank and its peers in the other replicas, if the experts are spread over those."""
    cross_host_group: Group | None = None
    """Of those, one on each host. None if they can all map each other's memory."""
    expert_group: RankGroup | None = None
    eplb_group: Group | None = None
    """`expert_group`, if load balancing moves experts within it."""
    replica_index: int = 0
    free_bytes: int | None = None
    """This rank's part of the free memory, on a GPU that several ranks share."""
    max_replicas: int | None = None
    """With elastic scaling, how many there can come to be. Memory is set aside for them."""

    @property
    def rank(self) -> int:
        shards = self.replica_group
        return self.replica_index * shards.size + shards.index if shards else self.replica_index

    @property
    def is_first_rank(self) -> bool:
        return self.rank == 0

    @property
    def model_group(self) -> Group | None:
        """The ranks that hold one model between them: a replica's, or all if they share experts."""
        return self.world_group if self.lockstep_group else self.replica_group

    def require_same_settings(self, seed: int, **settings: Any) -> None:
        """Ranks whose settings differ would run different steps, or sample different tokens."""
        if self.replica_group:
            _require_same(self.replica_group, settings | {"seed": seed})
        if self.lockstep_group:
            _require_same(self.lockstep_group, settings)

    def raise_on_all_ranks(self) -> contextlib.AbstractContextManager[None]:
        """What one rank of a replica refuses, all must: a stage sees only its own layers."""
        return raise_on_all(self.replica_group)


def join_ranks(config: EngineConfig) -> Topology:
    """Make the process groups, under torchrun or in a worker. Every rank must call it."""
    if config.distributed_executor_backend != "external_launcher":
        return Topology()
    if not dist.is_initialized():
        _select_own_gpu(config)
    if config.world_size < _MIN_GROUP_SIZE:  # each process has an engine of its own
        return Topology()

    timeout = collective_timeout(config)
    if not dist.is_initialized():
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            raise ValueError('distributed_executor_backend="external_launcher" needs torchrun')
        dist.init_process_group("gloo", timeout=timeout)
    rank = dist.get_rank()
    grid = _rank_grid(config)  # [replicas, stages, shards]

    world = _make_groups(grid.reshape(1, -1), timeout, with_control=True)
    gpus = _gpu_of_each_rank(world)
    free_bytes = _own_part_of_free_memory(world, gpus) if world and gpus else None

    def group_along(axis: int) -> Group | None:
        members = np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
        return _make_groups(members, timeout, gpus)

    replica, stage, _ = map(int, np.unravel_index(rank, grid.shape))
    replicas_share_experts = config.replicas_share_experts
    cross_host_group = None
    if replicas_share_experts and world and gpus:
        reachable = world.all_gather_object(reachable_gpus())
        lockstep_ranks = np.moveaxis(grid, 0, -1).reshape(-1, len(grid))
        across_hosts = groups_across_hosts(lockstep_ranks, gpus, reachable)
        cross_host_group = _make_groups(across_hosts, timeout, gpus)
    expert_group = None
    if config.enable_expert_parallel:
        holders = grid[:, stage] if replicas_share_experts else grid[replica, stage]
        ranks = tuple(holders.flatten().tolist())
        expert_group = RankGroup(ranks, ranks.index(rank))
    eplb_group = None
    if config.enable_eplb:
        by_stage = np.moveaxis(grid, 1, 0) if replicas_share_experts else grid
        members = by_stage.reshape(-1, config.data_parallel_size * config.tensor_parallel_size)
        eplb_group = _make_groups(members, timeout, gpus, with_control=True)
    return Topology(
        world_group=world,
        tensor_group=group_along(2),
        pipeline_group=group_along(1),
        replica_group=_make_groups(grid.reshape(len(grid), -1), timeout, with_control=True),
        lockstep_group=group_along(0) if replicas_share_experts else None,
        cross_host_group=cross_host_group,
        expert_group=eplb_group or expert_group,
        eplb_group=eplb_group,
        replica_index=replica if config.data_parallel_size > 1 else 0,
        free_bytes=free_bytes,
    )


@contextlib.contextmanager
def raise_on_all(group: Group | None) -> Iterator[None]:
    """If the block raises on one rank, it does on all. All ranks must enter it."""
    if group is None:
        yield
        return
    try:
        yield
    except Exception as error:
        is_refusal = isinstance(error, ValueError | RuntimeError)  # others may not be picklable
        sent = error if is_refusal else RuntimeError(f"another rank failed: {error!r}")
        group.all_gather_beside_steps(sent)
        raise
    if errors := [error for error in group.all_gather_beside_steps(None) if error]:
        raise errors[0]


def collective_timeout(config: EngineConfig) -> datetime.timedelta:
    """Longer than the parent's, whose error can name the rank that is stuck."""
    return datetime.timedelta(seconds=2 * config.distributed_timeout_seconds)


def _require_same(group: Group, settings: dict[str, Any]) -> None:
    of_each_rank = group.all_gather_object(settings)
    for name, own in settings.items():
        values = [theirs[name] for theirs in of_each_rank]
        if any(value != own for value in values):
            raise ValueError(f"ranks that step together differ in their {name}: {values}")


def _rank_grid(config: EngineConfig) -> np.ndarray:
    world_size = dist.get_world_size()
    num_replicas, rest = divmod(world_size, config.ranks_per_replica)
    if rest or config.data_parallel_size not in (1, num_replicas):
        raise ValueError(
            f"{world_size} processes were launched, and the parallel sizes come to "
            f"{config.world_size}"
        )
    shape = (num_replicas, config.pipeline_parallel_size, config.tensor_parallel_size)
    return np.arange(world_size).reshape(shape)


def _select_own_gpu(config: EngineConfig) -> None:
    if not torch.cuda.is_available() or "LOCAL_RANK" not in os.environ:
        return
    device = int(os.environ["LOCAL_RANK"])
    if config.devices:
        device = config.devices[int(os.environ.get("RANK", 0)) % len(config.devices)]
    num_gpus = torch.cuda.device_count()
    if device >= num_gpus:
        raise ValueError(f"this rank needs GPU {device}, and the host has {num_gpus}")
    torch.cuda.set_device(device)


def _gpu_of_each_rank(world: Group | None) -> list[str] | None:
    """Their UUIDs. None if this rank has no GPU."""
    own = ""
    if torch.cuda.is_available():
        own = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    gpus = world.all_gather_object(own) if world else [own]
    return gpus if own else None


def _own_part_of_free_memory(world: Group, gpus: list[str]) -> int | None:
    """None if each rank has a GPU of its own."""
    if len(set(gpus)) == len(gpus):
        return None
    torch.cuda.synchronize()  # creates this rank's CUDA context, which takes memory
    world.barrier()
    free_bytes, _ = device_memory(torch.device("cuda", torch.cuda.current_device()))
    world.barrier()
    return free_bytes // gpus.count(gpus[world.index])


def _make_groups(
    members: np.ndarray,
    timeout: datetime.timedelta,
    gpus: list[str] | None = None,
    with_control: bool = False,
) -> Group | None:
    """Make a group of each row of `members`, and return this rank's. `gpus` asks for NCCL too."""
    if members.shape[1] < _MIN_GROUP_SIZE:
        return None
    if not process_groups:
        atexit.register(_destroy_gloo_groups)

    own = None
    for ranks in map(tuple, members.tolist()):
        groups = process_groups.get(ranks)
        if groups is None or groups.world is not dist.group.WORLD:
            groups = ProcessGroups(dist.group.WORLD, dist.new_group(ranks, timeout, "gloo"), None)
        has_distinct_gpus = gpus and len({gpus[rank] for rank in ranks}) == len(ranks)
        if has_distinct_gpus and not groups.nccl:
            groups = groups._replace(nccl=dist.new_group(ranks, timeout, "nccl"))
        if with_control and not groups.control:
            groups = groups._replace(control=dist.new_group(ranks, timeout, "gloo"))
        process_groups[ranks] = groups
        if dist.get_rank() in ranks:
            own = Group(ranks, ranks.index(dist.get_rank()))
    return own


def _destroy_gloo_groups() -> None:
    """Gloo's threads abort the process if they free a tensor while Python shuts down.

    Dropping the last reference to a group joins its threads. NCCL groups are left to torch,
    because destroying one can hang while a CUDA graph still uses it.
    """
    while process_groups:
        _, groups = process_groups.popitem()
        if groups.world is dist.group.WORLD:  # or the user has destroyed every group
            dist.destroy_process_group(groups.gloo)
            if groups.control:
                dist.destroy_process_group(groups.control)
