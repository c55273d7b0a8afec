"""Choosing where a layer's experts go, from their load. Every rank computes the same answer.

It starts from the old placement and adjusts it, so few experts move. Hot experts get the spare
slots, and the busiest rank then swaps experts with others for as long as that helps.
"""

import heapq

import numpy as np

from stepgraph.models.sharding.expert_placement import EMPTY_SLOT

TOLERANCE = 0.02
"""No weights move for a smaller gain in the busiest rank's load, as a fraction of the mean."""


def rank_loads(placement: np.ndarray, load: np.ndarray) -> np.ndarray:
    """[num_ranks]. `load` has each logical expert's tokens, which its copies share equally."""
    num_copies = np.bincount(placement.ravel(), minlength=len(load))
    return (load / num_copies)[placement].sum(1)


def place_experts(
    load: np.ndarray, old: np.ndarray, shape: tuple[int, int] | None = None
) -> np.ndarray:
    """A placement for `load`. Its `shape`, (num_ranks, num_slots), is by default that of `old`.

    Rank i of the result is rank i of `old`. An expert that stays on a rank keeps its slot.
    """
    num_ranks, num_slots = shape or old.shape
    if not num_slots <= len(load) <= num_ranks * num_slots:
        raise ValueError(f"{num_ranks} ranks of {num_slots} slots cannot hold {len(load)} experts")
    num_copies = _count_copies(load, num_ranks, num_slots)
    copy_load = load / num_copies
    new = _without_spare_copies(old, num_copies, copy_load, num_ranks, num_slots)
    _add_missing_copies(new, num_copies, copy_load)
    _swap_until_balanced(new, copy_load)

    if new.shape == old.shape and EMPTY_SLOT not in old:
        gain = rank_loads(old, load).max() - rank_loads(new, load).max()
        if gain <= TOLERANCE * load.sum() / num_ranks:
            return old
    return _in_old_slots(new, old)


def _count_copies(load: np.ndarray, num_ranks: int, num_slots: int) -> np.ndarray:
    """Each spare slot goes to the expert whose copies are then the busiest."""
    num_copies = np.ones(len(load), np.int64)
    busiest = [(-float(tokens), 1, expert) for expert, tokens in enumerate(load)]
    heapq.heapify(busiest)
    for _ in range(num_ranks * num_slots - len(load)):
        _, count, expert = heapq.heappop(busiest)
        count += 1
        num_copies[expert] = count
        if count < num_ranks:
            heapq.heappush(busiest, (-float(load[expert]) / count, count, expert))
    return num_copies


def _without_spare_copies(
    old: np.ndarray, num_copies: np.ndarray, copy_load: np.ndarray, num_ranks: int, num_slots: int
) -> np.ndarray:
    """What can stay of `old`, in the new shape. The busiest ranks give up their copies first."""
    new = np.full((num_ranks, num_slots), EMPTY_SLOT)
    old = old[:num_ranks]
    num_wanted = num_copies.copy()
    for rank in np.argsort(_partial_rank_loads(old, copy_load), kind="stable"):
        held = old[rank][old[rank] != EMPTY_SLOT]
        kept = held[num_wanted[held] > 0][:num_slots]
        num_wanted[kept] -= 1
        new[rank, : len(kept)] = kept
    return new


def _add_missing_copies(
    placement: np.ndarray, num_copies: np.ndarray, copy_load: np.ndarray
) -> None:
    """Fill the empty slots: the busiest copy first, on the least busy rank that can take it."""
    held = placement[placement != EMPTY_SLOT]
    num_missing = num_copies - np.bincount(held, minlength=len(num_copies))
    by_load = np.argsort(-copy_load, kind="stable")
    for expert in np.repeat(by_load, num_missing[by_load]):
        lacks_expert = (placement != expert).all(1)
        has_room = (placement == EMPTY_SLOT).any(1)
        if not (lacks_expert & has_room).any():
            has_room[_make_room(placement, lacks_expert.argmax(), has_room.argmax())] = True
        loads = _partial_rank_loads(placement, copy_load)
        rank = np.where(lacks_expert & has_room, loads, np.inf).argmin()
        placement[rank, placement[rank].argmin()] = expert


def _make_room(placement: np.ndarray, full_rank: np.intp, other_rank: np.intp) -> np.intp:
    """Move an expert to a rank with an empty slot, which holds fewer and so must lack one."""
    slot = np.isin(placement[full_rank], placement[other_rank]).argmin()
    placement[other_rank, placement[other_rank].argmin()] = placement[full_rank, slot]
    placement[full_rank, slot] = EMPTY_SLOT
    return full_rank


def _swap_until_balanced(placement: np.ndarray, copy_load: np.ndarray) -> None:
    """Each swap is the one that leaves the busiest rank and its partner with the least load."""
    num_ranks = len(placement)
    for _ in range(placement.size):
        slot_loads = copy_load[placement]
        loads = slot_loads.sum(1)
        busiest = loads.argmax()
        if loads[busiest] <= (1 + TOLERANCE) * loads.mean():
            return
        holds = np.zeros((num_ranks, len(copy_load)), bool)
        holds[np.arange(num_ranks)[:, None], placement] = True

        # These are [partner, the partner's slot, the busiest rank's slot].
        shift = slot_loads[busiest] - slot_loads[:, :, None]
        peak = np.maximum(loads[busiest] - shift, loads[:, None, None] + shift)
        makes_pair = holds[busiest][placement][:, :, None] | holds[:, None, placement[busiest]]
        peak[makes_pair] = np.inf

        partner, partner_slot, slot = np.unravel_index(peak.argmin(), peak.shape)
        if peak[partner, partner_slot, slot] >= loads[busiest] * (1 - 1e-9):
            return
        given = placement[busiest, slot]
        placement[busiest, slot] = placement[partner, partner_slot]
        placement[partner, partner_slot] = given


def _in_old_slots(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Reorder each rank's slots, so that the experts that stay on it need no copy."""
    ordered = np.full_like(new, EMPTY_SLOT)
    num_slots = min(new.shape[1], old.shape[1])
    for rank, experts in enumerate(new):
        if rank < len(old):
            before = old[rank, :num_slots]
            ordered[rank, :num_slots] = np.where(np.isin(before, experts), before, EMPTY_SLOT)
        ordered[rank, ordered[rank] == EMPTY_SLOT] = np.setdiff1d(experts, ordered[rank])
    return ordered


def _partial_rank_loads(placement: np.ndarray, copy_load: np.ndarray) -> np.ndarray:
    return np.where(placement == EMPTY_SLOT, 0.0, copy_load[placement]).sum(1)
