"""Where this process stands among the ranks, and what they settle together on the host."""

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
from stepgraph.kernels.collectives import ProcessGroups, open_channels
from stepgraph.models.sharding.tensor_parallel import RankGroup

_LEAST_MEMBERS = 2


class Group(RankGroup):
    @property
    def channels(self) -> ProcessGroups:
        return open_channels[self.ranks]

    def largest(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.channels.host)
        return tensor.tolist()

    def everyones(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.channels.host)
        return values


@dataclass(frozen=True)
class Topology:
    """A group of one is None. Ranks count through tensor shards, then stages, then replicas."""

    tensor: Group | None = None
    stages: Group | None = None
    model: Group | None = None
    """All ranks of this replica. They run the same scheduler on the same requests."""
    lockstep: Group | None = None
    """This rank's peers in other replicas, if experts are spread over them."""
    experts: RankGroup | None = None
    replica: int = 0
    free_bytes: int | None = None
    """This rank's part of what was free on a card that several share."""

    def require_alike(self, seed: int, **settings: Any) -> None:
        """Or their steps, or their tokens, would part without a word."""
        for group, own in ((self.model, settings | {"seed": seed}), (self.lockstep, settings)):
            everyones = group.everyones(own) if group else []
            for name in (name for name in own if any(x[name] != own[name] for x in everyones)):
                values = [theirs[name] for theirs in everyones]
                raise ValueError(f"ranks that step together differ in their {name}: {values}")

    @contextlib.contextmanager
    def refusing_together(self) -> Iterator[None]:
        """What one rank of a replica refuses, all must: a stage sees only its own layers."""
        refusal = None
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if self.model is None:
                raise
            refusal = error
        for cause in self.model.everyones(refusal) if self.model else ():
            if cause:
                raise refusal or cause


def join_ranks(config: EngineConfig) -> Topology:
    """Under torchrun, or in a worker. Every rank must call it."""
    shards, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    if config.distributed_executor_backend != "external_launcher":
        return Topology()
    timeout = datetime.timedelta(seconds=2 * config.distributed_timeout_seconds)
    if not dist.is_initialized():
        _take_own_card(config)
    if config.world_size < _LEAST_MEMBERS:  # each process for itself
        return Topology()
    if not dist.is_initialized():
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            raise ValueError('distributed_executor_backend="external_launcher" needs torchrun')
        dist.init_process_group("gloo", timeout=timeout)
    world, rank = dist.get_world_size(), dist.get_rank()
    if world % (shards * stages) or config.data_parallel_size not in (
        1,
        world // (shards * stages),
    ):
        raise ValueError(
            f"{world} processes were launched, and the parallel sizes come to {config.world_size}"
        )
    grid = np.arange(world).reshape(-1, stages, shards)
    has_card = torch.cuda.is_available()
    card = (
        str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid) if has_card else ""
    )
    everyone = _group(grid.reshape(1, -1), rank, timeout, None)
    cards = everyone.everyones(card) if everyone else [card]
    free_bytes = None
    if has_card and everyone and len(set(cards)) < world:
        torch.cuda.synchronize()  # takes this rank's context
        everyone.largest([0])
        free_bytes = torch.cuda.mem_get_info()[0] // cards.count(card)
        everyone.largest([0])

    def along(axis: int) -> Group | None:
        lines = np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
        return _group(lines, rank, timeout, cards if has_card else None)

    replica, stage, _ = map(int, np.unravel_index(rank, grid.shape))
    spreads = config.enable_expert_parallel and config.data_parallel_size > 1
    owners = (grid[:, stage] if spreads else grid[replica, stage]).flatten().tolist()
    return Topology(
        along(2),
        along(1) if stages > 1 else None,
        _group(grid.reshape(len(grid), -1), rank, timeout, None),
        along(0) if spreads else None,
        RankGroup(tuple(owners), owners.index(rank)) if config.enable_expert_parallel else None,
        replica if config.data_parallel_size > 1 else 0,
        free_bytes,
    )


def _take_own_card(config: EngineConfig) -> None:
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        device, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if config.devices:
            device = config.devices[int(os.environ.get("RANK", 0)) % len(config.devices)]
        if device >= count:
            raise ValueError(f"this rank needs GPU {device}, and the host has {count}")
        torch.cuda.set_device(device)


def _group(
    lines: np.ndarray, rank: int, timeout: datetime.timedelta, cards: list[str] | None
) -> Group | None:
    """Each line is a group. With `cards`, it is for the model's tensors too."""
    own = None
    for ranks in map(tuple, lines.tolist()) if lines.shape[1] >= _LEAST_MEMBERS else ():
        if not open_channels:
            atexit.register(_destroy_gloo_groups)
        known = open_channels.get(ranks)
        _, host, card = known if known and known.world is dist.group.WORLD else (None,) * 3
        host = host or dist.new_group(ranks, timeout, "gloo")
        if cards and len({cards[member] for member in ranks}) == len(ranks):
            card = card or dist.new_group(ranks, timeout, "nccl")
        open_channels[ranks] = ProcessGroups(dist.group.WORLD, host, card)
        own = Group(ranks, ranks.index(rank)) if rank in ranks else own
    return own


def _destroy_gloo_groups() -> None:
    """Gloo's threads abort the process if they free a tensor while Python shuts down.

    Dropping the last reference to a group joins its threads. NCCL groups are left to torch,
    because destroying one can hang while a CUDA graph still uses it.
    """
    while open_channels:
        _, channels = open_channels.popitem()
        if channels.world is dist.group.WORLD:  # or the user has destroyed every group
            dist.destroy_process_group(channels.host)
