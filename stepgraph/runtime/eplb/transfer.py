"""Moving a layer's expert weights between ranks, from any placement to any other.

A move has two phases. `fetch_experts` only reads the weights, so steps may run meanwhile.
`write_experts` then fills the slots that change. Between them a rank holds at most one layer's
share of experts more.
"""

from collections.abc import Sequence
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
    local: FetchedExperts = {}
    received: FetchedExperts = {}
    sent: dict[int, list[Tensor]] = {}  # by slot, since several ranks may want one expert
    device = torch.device("cpu") if link.through_host else tensors[0].device
    operations = []
    for index, move in enumerate(moves):
        if move.source_rank == move.rank == link.rank:
            local[move.slot] = [x[move.source_slot].clone() for x in tensors]
            continue
        if move.source_rank == link.rank:
            if move.source_slot not in sent:
                sent[move.source_slot] = [x[move.source_slot].to(device) for x in tensors]
            operation, peer, parts = dist.isend, move.rank, sent[move.source_slot]
        elif move.rank == link.rank:
            received[move.slot] = [x.new_empty(x.shape[1:], device=device) for x in tensors]
            operation, peer, parts = dist.irecv, move.source_rank, received[move.slot]
        else:
            continue
        for tag, part in enumerate(parts, start=index * len(tensors)):
            as_bytes = part.contiguous().view(torch.uint8)  # NCCL lacks some of the dtypes
            operations.append(
                dist.P2POp(operation, as_bytes, group=link.group, tag=tag, group_peer=peer)
            )

    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()
    for slot, parts in received.items():
        local[slot] = [part.to(tensors[0].device) for part in parts]
    return local


def write_experts(fetched: FetchedExperts, tensors: Sequence[Tensor]) -> None:
    """`tensors` must already hold the experts that keep their slots."""
    for slot, parts in fetched.items():
        for tensor, part in zip(tensors, parts, strict=True):
            tensor[slot].copy_(part)
