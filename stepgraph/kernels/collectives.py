"""Collectives, as operations that compiled code can call and CUDA graphs can hold.

Compiled code can pass only tensors and constants, so it names a process group by its ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.eager import outside_graphs


class ProcessGroups(NamedTuple):
    """The process groups of one set of ranks."""

    world: Any
    """The default group. The others last only as long as it does."""
    gloo: Any
    nccl: Any
    """None if two of the ranks share a GPU. Tensors then go through the host."""
    control: Any = None
    """A second gloo group, for checking a call while another thread's steps use the first."""


process_groups: dict[tuple[int, ...], ProcessGroups] = {}
"""By their ranks. Like torch.distributed's own table, it belongs to the process."""


class CollectiveGroup(Protocol):
    """Ranks that have process groups. runtime/distributed/topology.py implements it."""

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> int: ...

    @property
    def process_groups(self) -> ProcessGroups: ...

    def all_gather_object(self, value: Any) -> list[Any]: ...

    def barrier(self) -> None: ...


@dataclass(frozen=True)
class Peers:
    """`size` consecutive ranks of a group, from its `first` on. This rank is one of them."""

    group: CollectiveGroup
    first: int
    size: int

    @property
    def index(self) -> int:
        return self.group.index - self.first


def all_reduce(x: Tensor, ranks: list[int]) -> Tensor:
    def run(own: Tensor, group: Any) -> Tensor:
        total = own.clone()
        dist.all_reduce(total, group=group)
        return total

    return _communicate(run, x, process_groups[tuple(ranks)])


def all_gather_rows(x: Tensor, groups: ProcessGroups) -> Tensor:
    def run(own: Tensor, group: Any) -> Tensor:
        whole = own.new_empty((group.size(), *own.shape))
        dist.all_gather(list(whole), own, group)
        return whole.flatten(0, 1)

    return _communicate(run, x, groups)


def all_gather_columns(x: Tensor, ranks: list[int]) -> Tensor:
    return torch.cat(all_gather_rows(x, process_groups[tuple(ranks)]).chunk(len(ranks)), 1)


def reduce_scatter_rows(x: Tensor, groups: ProcessGroups) -> Tensor:
    def run(whole: Tensor, group: Any) -> Tensor:
        parts = list(whole.chunk(group.size()))
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=group)
        return own

    return _communicate(run, x, groups)


def all_to_all_rows(
    x: Tensor, send_counts: list[int], receive_counts: list[int], peers: Peers
) -> Tensor:
    """Send each peer its count of rows. All ranks of their group must call it together."""
    before = [0] * peers.first
    after = [0] * (peers.group.size - peers.first - peers.size)

    def run(own: Tensor, group: Any) -> Tensor:
        received = own.new_empty((sum(receive_counts), own.shape[1]))
        receive_splits = before + receive_counts + after
        send_splits = before + send_counts + after
        dist.all_to_all_single(received, own, receive_splits, send_splits, group)
        return received

    return _communicate(run, x, peers.group.process_groups)


def _communicate(run: Callable[[Tensor, Any], Tensor], x: Tensor, groups: ProcessGroups) -> Tensor:
    x = x.contiguous()
    if x.is_cuda and groups.nccl:
        return run(x, groups.nccl)

    def through_host(x: Tensor) -> Tensor:
        return run(x.cpu(), groups.gloo).to(x.device)

    return outside_graphs(through_host)(x)


def _send_to_next_stage(x: Tensor, send_buffer: Tensor) -> None:
    """`PipelineStage` sends the buffer after the step."""
    send_buffer[: len(x)] = x


def _recv_from_previous_stage(like: Tensor, recv_buffer: Tensor) -> Tensor:
    """`PipelineStage` has filled the buffer before the step."""
    return recv_buffer[: len(like)].to(like.dtype, copy=True)


def _like_input(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _like_gathered(x: Tensor, ranks: list[int]) -> Tensor:
    return x.new_empty((x.shape[0], len(ranks) * x.shape[1]))


define_op("stepgraph::all_reduce", all_reduce, _like_input)
define_op("stepgraph::all_gather_columns", all_gather_columns, _like_gathered)
define_op("stepgraph::send_to_next_stage", _send_to_next_stage, lambda *_: None, ("send_buffer",))
define_op("stepgraph::recv_from_previous_stage", _recv_from_previous_stage, _like_input)
