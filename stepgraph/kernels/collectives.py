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


class Channels(NamedTuple):
    world: Any
    """They last only as long as this default group."""
    host: Any
    """A gloo group."""
    card: Any
    """An NCCL group. Without one, as for ranks that share a card, tensors go through the host."""


open_channels: dict[tuple[int, ...], Channels] = {}


def sum_over(x: Tensor, ranks: list[int]) -> Tensor:
    def run(own: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := own.clone(), group=group)
        return total

    return _communicate(run, x, ranks)


def gather_rows(x: Tensor, ranks: list[int]) -> Tensor:
    def run(own: Tensor, group: Any) -> Tensor:
        whole = own.new_empty((len(ranks), *own.shape))
        dist.all_gather(list(whole), own, group)
        return whole.flatten(0, 1)

    return _communicate(run, x, ranks)


def gather_columns(x: Tensor, ranks: list[int]) -> Tensor:
    return torch.cat(gather_rows(x, ranks).chunk(len(ranks)), 1)


def sum_own_rows(x: Tensor, ranks: list[int]) -> Tensor:
    """The opposite of `gather_rows`."""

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


def _hand_on(x: Tensor, outbox: Tensor) -> None:
    outbox[: len(x)] = x


def _take_over(like: Tensor, inbox: Tensor) -> Tensor:
    return inbox[: len(like)].clone()


def _like_gathered(x: Tensor, ranks: list[int]) -> Tensor:
    return x.new_empty((x.shape[0], len(ranks) * x.shape[1]))


define_op("stepgraph::sum_over", sum_over, lambda x, _: x.new_empty(x.shape))
define_op("stepgraph::gather_columns", gather_columns, _like_gathered)
define_op("stepgraph::hand_on", _hand_on, lambda *_: None, ("outbox",))
define_op("stepgraph::take_over", _take_over, lambda x, _: x.new_empty(x.shape))
