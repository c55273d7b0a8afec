"""Drafts by lookup: what followed when a sequence's last tokens last occurred."""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.batch import SlotState


class Lookup(NamedTuple):
    shortest: int  # tokens that must match
    longest: int  # and that are compared
    cautious: bool  # whether a match gives no more drafts than it has tokens


def look_up_drafts(
    schedule: Tensor, state: SlotState, corpus: Tensor | None, lookup: Lookup, rows: int
) -> None:
    """Write drafts behind each row's tokens, and lower its count in `schedule` to cover them.

    The longest match wins, then the row's own history, then the latest. `corpus` holds other
    sequences, with -1 around each. `rows` is at least the schedule's number.
    """
    for line in schedule[1 : 1 + int(schedule[0, 0])]:
        slot, count = line.tolist()
        known = state.tokens[slot, : state.length[slot]]
        matched, end = _longest_match(known, known, lookup.longest)
        following = known[end : end + count].tolist() * count  # near the end, it is a cycle
        if corpus is not None:
            other, end = _longest_match(corpus, known, lookup.longest)
            if other > matched:
                matched, following = other, corpus[end : end + count].tolist()
        room = min(count - 1, matched) if lookup.cautious else count - 1
        drafts = following[: min(room, [*following, -1].index(-1))] * (matched >= lookup.shortest)
        state.tokens[slot, len(known) : len(known) + len(drafts)] = torch.tensor(drafts)
        line[1] = 1 + len(drafts)


def _longest_match(text: Tensor, known: Tensor, longest: int) -> tuple[int, int]:
    """Its length, and the position of the token that follows it."""
    ends = ((text[:-1] == known[-1]) & (text[1:] >= 0)).nonzero()[:, 0] + 1
    matched, best = 0, 0
    while len(ends) and matched < min(longest, len(known)):
        ends = ends[(ends > matched) & (text[ends - 1 - matched] == known[-1 - matched])]
        if len(ends):
            matched, best = matched + 1, int(ends[-1])
    return matched, best
