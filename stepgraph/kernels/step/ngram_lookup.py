"""Drafts by lookup: what followed when a sequence's last tokens last occurred."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import SlotState
from stepgraph.kernels.step.ngram_lookup_reference import Lookup

_TILE = 2048
_OWN_PROGRAMS = 8
_CORPUS_PROGRAMS = 120
_OWN = tl.constexpr(1 << 31)
"""A match is one number that orders it: its length, whether it is the row's own, and its end."""


def look_up_drafts(
    schedule: Tensor, state: SlotState, corpus: Tensor | None, lookup: Lookup, rows: int
) -> None:
    size = 0 if corpus is None else len(corpus)
    programs = _OWN_PROGRAMS + min(_CORPUS_PROGRAMS, triton.cdiv(size, _TILE))
    matches = schedule.new_empty((rows, programs), dtype=torch.int64)
    shared = schedule, state.tokens, state.length, corpus, matches, state.tokens.stride(0), size
    _find_matches[(rows, programs)](
        *shared, LONGEST=lookup.longest, OWN_PROGRAMS=_OWN_PROGRAMS, TILE=_TILE
    )
    _copy_drafts[(rows,)](
        *shared, SHORTEST=lookup.shortest, CAUTIOUS=lookup.cautious, PROGRAMS=programs,
        PADDED=triton.next_power_of_2(programs), num_warps=1,
    )  # fmt: skip


@triton.jit
def _find_matches(
    schedule: tl.tensor, history: tl.tensor, length: tl.tensor, corpus: tl.tensor,
    matches: tl.tensor, history_stride: tl.tensor, corpus_size: tl.tensor, LONGEST: tl.constexpr,
    OWN_PROGRAMS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program finds a row's best match in its share of the history, or of the corpus."""
    row, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if row < tl.load(schedule):
        slot = tl.load(schedule + 2 + 2 * row)
        own, known = history + slot * history_stride, tl.load(length + slot)
        best = tl.zeros((), tl.int64)
        if part < OWN_PROGRAMS:
            best = _best_match(own, known, own, known, part, OWN_PROGRAMS, LONGEST, TILE) | _OWN
        elif corpus is not None:
            turn, turns = part - OWN_PROGRAMS, parts - OWN_PROGRAMS
            best = _best_match(corpus, corpus_size, own, known, turn, turns, LONGEST, TILE)
        tl.store(matches + row * parts + part, best)


@triton.jit
def _best_match(
    text: tl.tensor, size: tl.tensor, own: tl.tensor, known: tl.tensor, turn: tl.tensor,
    turns: tl.tensor, LONGEST: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    best, newest = tl.zeros((), tl.int64), tl.load(own + known - 1)
    for start in range(turn * TILE, size, turns * TILE):
        end = start + tl.arange(0, TILE) + 1
        holds = tl.load(text + end - 1, end < size, -1) == newest
        holds &= tl.load(text + end, holds, -1) >= 0
        matched, latest = tl.zeros((), tl.int32), tl.max(tl.where(holds, end, 0))
        while latest > 0:
            matched += 1
            best = tl.maximum(best, (matched.to(tl.int64) << 32) + latest)
            goes_on = (matched < LONGEST) & (matched < known)
            wanted = tl.load(own + known - 1 - matched, goes_on, -2)
            holds &= tl.load(text + end - 1 - matched, holds & (end > matched), -1) == wanted
            latest = tl.max(tl.where(holds, end, 0))
    return best


@triton.jit
def _copy_drafts(
    schedule: tl.tensor, history: tl.tensor, length: tl.tensor, corpus: tl.tensor,
    matches: tl.tensor, history_stride: tl.tensor, corpus_size: tl.tensor, SHORTEST: tl.constexpr,
    CAUTIOUS: tl.constexpr, PROGRAMS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One program copies what follows one row's best match."""
    row, part, place = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, 32)
    if row < tl.load(schedule):
        slot, room = tl.load(schedule + 2 + 2 * row), tl.load(schedule + 3 + 2 * row) - 1
        own, known = history + slot * history_stride, tl.load(length + slot)
        best = tl.max(tl.load(matches + row * PROGRAMS + part, part < PROGRAMS, 0))
        matched, end = (best >> 32).to(tl.int32), (best & 0x7FFFFFFF).to(tl.int32)
        is_own = (best >> 31 & 1) == 1
        room = tl.where(matched >= SHORTEST, tl.minimum(room, matched) if CAUTIOUS else room, 0)
        cycle = tl.where(is_own, known - end, 1)
        draft = tl.load(own + end + place % cycle, is_own & (place < room), -1)
        if corpus is not None:
            inside = ~is_own & (place < room) & (end + place < corpus_size)
            draft = tl.maximum(draft, tl.load(corpus + end + place, inside, -1))
        drafts = tl.min(tl.where(draft < 0, place, 32))
        tl.store(own + known + place, draft, place < drafts)
        tl.store(schedule + 3 + 2 * row, 1 + drafts)
