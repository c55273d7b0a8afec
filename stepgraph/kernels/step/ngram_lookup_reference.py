"""The PyTorch reference for n-gram drafting (prompt lookup).

It finds an earlier occurrence of a sequence's last tokens, and drafts the tokens that followed it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.batch import SlotState


class NgramParams(NamedTuple):
    """The settings of n-gram drafting."""

    shortest: int  # prompt_lookup_min: a shorter match gives no drafts
    longest: int  # prompt_lookup_max: the most tokens that are compared
    cautious: bool  # whether a match of n tokens gives at most n drafts


def look_up_drafts(
    schedule: Tensor, state: SlotState, corpus: Tensor | None, lookup: NgramParams, rows: int
) -> None:
    """Write drafts behind each row's tokens, and lower its query length in `schedule` to fit them.

    The longest match wins, then one in the row's own history, then the latest. `corpus` holds other
    sequences, with -1 around each. `rows` is at least the schedule's row count.
    """
    num_scheduled = int(schedule[0, 0])
    for slot, query_len in schedule[1 : 1 + num_scheduled]:  # views into `schedule`
        max_drafts = int(query_len) - 1
        history = state.tokens[slot, : state.length[slot]]
        match_len, end = _longest_match(history, history, lookup.longest)
        # If the history ends before the drafts do, its tokens after the match repeat.
        following = history[end : end + max_drafts].tolist() * max_drafts
        if corpus is not None:
            corpus_match_len, end = _longest_match(corpus, history, lookup.longest)
            if corpus_match_len > match_len:
                match_len = corpus_match_len
                following = corpus[end : end + max_drafts].tolist()

        if match_len < lookup.shortest:
            max_drafts = 0
        elif lookup.cautious:
            max_drafts = min(max_drafts, match_len)
        drafts = following[:max_drafts]
        if -1 in drafts:  # the end of a sequence in the corpus
            drafts = drafts[: drafts.index(-1)]
        state.tokens[slot, len(history) : len(history) + len(drafts)] = torch.tensor(drafts)
        query_len.fill_(1 + len(drafts))


def _longest_match(text: Tensor, history: Tensor, max_len: int) -> tuple[int, int]:
    """Find the longest suffix of `history` in `text`, and of equals the latest.

    Returns its length, and the position of the token that follows it.
    """
    ends = ((text[:-1] == history[-1]) & (text[1:] >= 0)).nonzero()[:, 0] + 1
    match_len = 0
    best_end = 0
    while len(ends) and match_len < min(max_len, len(history)):
        ends = ends[(ends > match_len) & (text[ends - 1 - match_len] == history[-1 - match_len])]
        if len(ends):
            match_len += 1
            best_end = int(ends[-1])
    return match_len, best_end
