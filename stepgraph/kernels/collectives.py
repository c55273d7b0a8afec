"""Collectives, as operations that compiled code can call and CUDA graphs can hold.

Compiled code can pass nothing but constants, so a group goes by its members' ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.kernels.attention.ops import define_op
from stepgraph.kernels.eager import outside_graphs


class ProcessGroups(NamedTuple):
    world: Any
    """They last only as long as this default group."""
    host: Any
    """A gloo group."""
    card: Any
    """An NCCL group. Without one, as for ranks that share a card, tensors go through the host."""


open_channels: dict[tuple[int, ...], ProcessGroups] = {}


def all_reduce(x: Tensor, ranks: list[int]) -> Tensor:
    def run(own: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := own.clone(), group=group)
        return total

    return _communicate(run, x, ranks)


def all_gather_rows(x: Tensor, ranks: list[int]) -> Tensor:
    def run(own: Tensor, group: Any) -> Tensor:
        whole = own.new_empty((len(ranks), *own.shape))
        dist.all_gather(list(whole), own, group)
        return whole.flatten(0, 1)

    return _communicate(run, x, ranks)


def all_gather_columns(x: Tensor, ranks: list[int]) -> Tensor:
    return torch.cat(all_gather_rows(x, ranks).chunk(len(ranks)), 1)


def reduce_scatter_rows(x: Tensor, ranks: list[int]) -> Tensor:
    """The opposite of `all_gather_rows`."""

    def run(whole: Tensor, group: Any) -> Tensor:
        parts = list(whole.chunk(len(ranks)))
        dist.reduce_scatter(own := torch.empty_like(parts[0]), parts, group=group)
        return own

    return _communicate(run, x, ranks)


def _communicate(run: Callable[[Tensor, Any], Tensor], x: Tensor, ranks: Sequence[int]) -> Tensor:
    channels, x = open_channels[tuple(ranks)], x.contiguous()
    if x.is_cuda and channels.card:
        return run(x, channels.card)
    return outside_graphs(lambda x: run(x.cpu(), channels.host).to(x.device))(x)


def _send_to_next_stage(x: Tensor, send_buffer: Tensor) -> None:
    send_buffer[: len(x)] = x


def _recv_from_previous_stage(like: Tensor, recv_buffer: Tensor) -> Tensor:
    return recv_buffer[: len(like)].clone()


def _like_gathered(x: Tensor, ranks: list[int]) -> Tensor:
    return x.new_empty((x.shape[0], len(ranks) * x.shape[1]))


define_op("stepgraph::all_reduce", all_reduce, lambda x, _: x.new_empty(x.shape))
define_op("stepgraph::all_gather_columns", all_gather_columns, _like_gathered)
define_op("stepgraph::send_to_next_stage", _send_to_next_stage, lambda *_: None, ("send_buffer",))
define_op(
    "stepgraph::recv_from_previous_stage",
    _recv_from_previous_stage,
    lambda x, _: x.new_empty(x.shape),
)
