"""Moving a layer's expert weights between ranks, from any placement to any other.

A move has two phases. `fetch_experts` only reads the weights, so steps may run meanwhile.
`write_experts` then fills the slots that change. Between them a rank holds at most one layer's
share of experts more.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.models.sharding.expert_placement import EMPTY_SLOT

FetchedExperts = dict[int, list[Tensor]]
"""By the slot that each will fill: one expert's part of each of the layer's tensors."""


class Move(NamedTuple):
    """A copy of one expert's weights. Ranks are rows of the placements."""

    source_rank: int
    source_slot: int
    rank: int
    slot: int


class Link(NamedTuple):
    """A process group, whose i-th rank is row i of both placements."""

    group: Any
    rank: int
    through_host: bool
    """For gloo, which cannot send from a GPU."""


def plan_moves(old: np.ndarray, new: np.ndarray) -> list[Move]:
    """What fills each slot that changes. An expert's holders share the sending among them."""
    holders: dict[int, dict[int, int]] = {}  # by expert, and then by rank: its slot
    for (rank, slot), expert in np.ndenumerate(old):
        if expert != EMPTY_SLOT:
            holders.setdefault(int(expert), {})[rank] = slot

    moves = []
    num_sends = [0] * len(old)
    for (rank, slot), expert in np.ndenumerate(new):
        slots = holders[int(expert)]
        if rank not in slots:
            source = min(slots, key=num_sends.__getitem__)
            num_sends[source] += 1
            moves.append(Move(source, slots[source], rank, slot))
        elif slots[rank] != slot:
            moves.append(Move(rank, slots[rank], rank, slot))
    return moves


def fetch_experts(moves: Sequence[Move], tensors: Sequence[Tensor], link: Link) -> FetchedExperts:
    """Send what other ranks need, and return what this one does. All ranks pass the same moves.

    `tensors` are [slots, ...], in the old placement. Of a rank that is new, only their dtype,
    device and other dimensions count.
    """
    device = tensors[0].device
    link_device = torch.device("cpu") if link.through_host else device
    fetched: FetchedExperts = {}
    outgoing: dict[int, list[Tensor]] = {}  # by slot, since several ranks may want one expert
    operations = []
    for index, move in enumerate(moves):
        first_tag = index * len(tensors)
        if move.source_rank == move.rank == link.rank:
            fetched[move.slot] = [x[move.source_slot].clone() for x in tensors]
        elif move.source_rank == link.rank:
            if move.source_slot not in outgoing:
                outgoing[move.source_slot] = [x[move.source_slot].to(link_device) for x in tensors]
            parts = outgoing[move.source_slot]
            operations += _operations(dist.isend, parts, link.group, move.rank, first_tag)
        elif move.rank == link.rank:
            parts = [x.new_empty(x.shape[1:], device=link_device) for x in tensors]
            fetched[move.slot] = parts
            operations += _operations(dist.irecv, parts, link.group, move.source_rank, first_tag)

    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()
    return {slot: [part.to(device) for part in parts] for slot, parts in fetched.items()}


def write_experts(fetched: FetchedExperts, tensors: Sequence[Tensor]) -> None:
    """`tensors` must already hold the experts that keep their slots."""
    for slot, parts in fetched.items():
        for tensor, part in zip(tensors, parts, strict=True):
            tensor[slot].copy_(part)


def _operations(
    send_or_receive: Callable[..., Any], parts: list[Tensor], group: Any, peer: int, first_tag: int
) -> list[dist.P2POp]:
    """They travel as bytes, since NCCL lacks some of the dtypes."""
    as_bytes = [part.contiguous().view(torch.uint8) for part in parts]
    return [
        dist.P2POp(send_or_receive, part, group=group, tag=tag, group_peer=peer)
        for tag, part in enumerate(as_bytes, start=first_tag)
    ]
