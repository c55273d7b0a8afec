"""N-gram drafting (prompt lookup): find a sequence's last tokens earlier on, and copy what follows.

The first kernel searches each row's own history, and a corpus of other sequences, in parallel
chunks. The second takes each row's best match and writes the drafts behind the row's tokens.

A match is packed into an int64, so that the maximum is the best one: the longest, then one in the
row's own history, then the latest.

    bits 32 and up: its length | bit 31: in the row's own history | bits 0 to 30: its end

A match's *end* is the position of the token that follows it, which becomes the first draft.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import SlotState
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.step.fields import SCHEDULE_QUERY_LEN, SCHEDULE_SLOT, schedule_field
from stepgraph.kernels.step.ngram_lookup_reference import NgramParams
from stepgraph.kernels.step.speculation import MAX_QUERY_LEN

_BLOCK = 2048
_HISTORY_PROGRAMS = 8
_MAX_CORPUS_PROGRAMS = 120
_IN_HISTORY = tl.constexpr(1 << 31)


def look_up_drafts(
    schedule: Tensor, state: SlotState, corpus: Tensor | None, lookup: NgramParams, rows: int
) -> None:
    corpus_size = 0 if corpus is None else len(corpus)
    num_chunks = _HISTORY_PROGRAMS + min(_MAX_CORPUS_PROGRAMS, cdiv(corpus_size, _BLOCK))
    matches = schedule.new_empty((rows, num_chunks), dtype=torch.int64)
    shared = {
        "schedule_ptr": schedule,
        "history_ptr": state.tokens,
        "length_ptr": state.length,
        "corpus_ptr": corpus,
        "matches_ptr": matches,
        "history_stride": state.tokens.stride(0),
        "corpus_size": corpus_size,
    }
    _find_matches[(rows, num_chunks)](
        **shared, MAX_NGRAM=lookup.longest, HISTORY_PROGRAMS=_HISTORY_PROGRAMS, BLOCK=_BLOCK
    )
    _copy_drafts[(rows,)](
        **shared,
        MIN_NGRAM=lookup.shortest,
        LIMIT_TO_MATCH_LEN=lookup.cautious,
        NUM_CHUNKS=num_chunks,
        PADDED_CHUNKS=next_power_of_2(num_chunks),
        num_warps=1,
    )


@triton.jit
def _find_matches(
    # Pointers
    schedule_ptr: tl.tensor,  # [1 + max rows, 2] the row count, then each `ScheduleEntry`
    history_ptr: tl.tensor,  # [slots, history_stride] each sequence's token ids
    length_ptr: tl.tensor,  # [slots] how many are known
    corpus_ptr: tl.tensor,  # [corpus_size] other sequences, with -1 around each; or None
    matches_ptr: tl.tensor,  # [rows, chunks] gets each program's best packed match
    # Sizes
    history_stride: tl.tensor,
    corpus_size: tl.tensor,
    # Constants
    MAX_NGRAM: tl.constexpr,  # the most tokens that are compared
    HISTORY_PROGRAMS: tl.constexpr,  # a row's first programs search its history; others the corpus
    BLOCK: tl.constexpr,  # positions that are tried at once
) -> None:
    """One program finds a row's best match in one chunk of its history, or of the corpus.

    Grid: (rows, chunks). Of n chunks, chunk i takes blocks i, i + n, i + 2n and so on.
    """
    row = tl.program_id(0)
    chunk = tl.program_id(1)
    num_chunks = tl.num_programs(1)
    if row < tl.load(schedule_ptr):
        slot = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_SLOT))
        tokens_ptr = history_ptr + slot * history_stride
        length = tl.load(length_ptr + slot)
        best = tl.zeros((), tl.int64)
        if chunk < HISTORY_PROGRAMS:
            best = _best_match(
                tokens_ptr, length, tokens_ptr, length, chunk, HISTORY_PROGRAMS, MAX_NGRAM, BLOCK
            )
            best |= _IN_HISTORY
        elif corpus_ptr is not None:
            corpus_chunk = chunk - HISTORY_PROGRAMS
            num_corpus_chunks = num_chunks - HISTORY_PROGRAMS
            best = _best_match(
                corpus_ptr,
                corpus_size,
                tokens_ptr,
                length,
                corpus_chunk,
                num_corpus_chunks,
                MAX_NGRAM,
                BLOCK,
            )
        tl.store(matches_ptr + row * num_chunks + chunk, best)


@triton.jit
def _best_match(
    text_ptr: tl.tensor,  # [text_size] what to search
    text_size: tl.tensor,
    tokens_ptr: tl.tensor,  # [length] the row's token ids, whose suffix is searched for
    length: tl.tensor,
    chunk: tl.tensor,
    num_chunks: tl.tensor,
    MAX_NGRAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The best packed match in one chunk of a text, or 0."""
    best = tl.zeros((), tl.int64)
    last_token_id = tl.load(tokens_ptr + length - 1)
    for start in range(chunk * BLOCK, text_size, num_chunks * BLOCK):
        end = start + tl.arange(0, BLOCK) + 1
        is_match = tl.load(text_ptr + end - 1, end < text_size, -1) == last_token_id
        is_match &= tl.load(text_ptr + end, is_match, -1) >= 0  # a token must follow
        match_len = tl.zeros((), tl.int32)
        latest_end = tl.max(tl.where(is_match, end, 0))
        # Extend all the block's matches backwards, a token at a time, until none is left.
        while latest_end > 0:
            match_len += 1
            best = tl.maximum(best, (match_len.to(tl.int64) << 32) + latest_end)
            can_extend = (match_len < MAX_NGRAM) & (match_len < length)
            wanted = tl.load(tokens_ptr + length - 1 - match_len, can_extend, -2)
            found = tl.load(text_ptr + end - 1 - match_len, is_match & (end > match_len), -1)
            is_match &= found == wanted
            latest_end = tl.max(tl.where(is_match, end, 0))
    return best


@triton.jit
def _copy_drafts(
    # Pointers
    schedule_ptr: tl.tensor,  # [1 + max rows, 2] each query length is lowered to 1 + the drafts
    history_ptr: tl.tensor,  # [slots, history_stride] gets the drafts behind the known tokens
    length_ptr: tl.tensor,  # [slots] known tokens
    corpus_ptr: tl.tensor,  # [corpus_size] other sequences, with -1 around each; or None
    matches_ptr: tl.tensor,  # [rows, NUM_CHUNKS] from `_find_matches`
    # Sizes
    history_stride: tl.tensor,
    corpus_size: tl.tensor,
    # Constants
    MIN_NGRAM: tl.constexpr,  # a shorter match gives no drafts
    LIMIT_TO_MATCH_LEN: tl.constexpr,  # whether a match of n tokens gives at most n drafts
    NUM_CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,  # to a power of two
) -> None:
    """One program copies the tokens that follow one row's best match. Grid: (rows,)."""
    row = tl.program_id(0)
    chunk = tl.arange(0, PADDED_CHUNKS)
    offs = tl.arange(0, MAX_QUERY_LEN)
    if row < tl.load(schedule_ptr):
        slot = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_SLOT))
        max_drafts = tl.load(schedule_field(schedule_ptr, row, SCHEDULE_QUERY_LEN)) - 1
        tokens_ptr = history_ptr + slot * history_stride
        length = tl.load(length_ptr + slot)
        best = tl.max(tl.load(matches_ptr + row * NUM_CHUNKS + chunk, chunk < NUM_CHUNKS, 0))
        match_len = (best >> 32).to(tl.int32)
        end = (best & 0x7FFFFFFF).to(tl.int32)
        in_history = (best >> 31 & 1) == 1
        is_long_enough = match_len >= MIN_NGRAM
        if LIMIT_TO_MATCH_LEN:
            max_drafts = tl.minimum(max_drafts, match_len)
        max_drafts = tl.where(is_long_enough, max_drafts, 0)

        # If the history ends before the drafts do, its tokens after the match repeat.
        period = tl.where(in_history, length - end, 1)
        drafts = tl.load(tokens_ptr + end + offs % period, in_history & (offs < max_drafts), -1)
        if corpus_ptr is not None:
            corpus_mask = ~in_history & (offs < max_drafts) & (end + offs < corpus_size)
            drafts = tl.maximum(drafts, tl.load(corpus_ptr + end + offs, corpus_mask, -1))
        num_drafts = tl.min(tl.where(drafts < 0, offs, MAX_QUERY_LEN))
        tl.store(tokens_ptr + length + offs, drafts, offs < num_drafts)
        tl.store(schedule_field(schedule_ptr, row, SCHEDULE_QUERY_LEN), 1 + num_drafts)
