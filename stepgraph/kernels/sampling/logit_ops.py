"""The stateless logits processors: token bitmasks, logit bias, bans and the thinking budget.

Each kernel changes rows of logits in place. It looks up the row's slot (-1 for a row that samples
nothing) and that slot's settings, and exits at once if they ask for no change. So one CUDA graph
serves any mix of requests. `logit_ops_reference` is the specification; `scores` are the logits.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import History, SampleRows
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.sampling.logit_ops_reference import BanTables

_MASK_BLOCK_SIZE = 8192

# Columns of `BanTables.header`.
_NUM_RULES = tl.constexpr(0)
_NUM_EXPIRING = tl.constexpr(1)
_EXPIRY_POSITION = tl.constexpr(2)
_HEADER_FIELDS = tl.constexpr(3)


def mask_tokens(scores: Tensor, draws: SampleRows, masks: Tensor, mask_of: Tensor) -> None:
    num_rows, vocab_size = scores.shape
    _apply_token_bitmask[(num_rows, cdiv(vocab_size, _MASK_BLOCK_SIZE))](
        logits_ptr=scores,
        slots_ptr=draws.slots,
        bitmasks_ptr=masks,
        mask_index_ptr=mask_of,
        logits_stride=scores.stride(0),
        bitmask_stride=masks.stride(0),
        QUERY_LEN=draws.width,
        VOCAB_SIZE=vocab_size,
        BLOCK_SIZE=_MASK_BLOCK_SIZE,
        num_warps=8,
    )


@triton.jit
def _apply_token_bitmask(
    # Pointers
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows]
    bitmasks_ptr: tl.tensor,  # [masks * QUERY_LEN, ceil(VOCAB_SIZE / 32)] a set bit allows a token
    mask_index_ptr: tl.tensor,  # [slots] which mask the slot uses; -1 for none
    # Strides
    logits_stride: tl.tensor,
    bitmask_stride: tl.tensor,
    # Constants
    QUERY_LEN: tl.constexpr,  # consecutive rows of one sequence: 1 + its draft tokens
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program sets disallowed logits in one tile of one row to -inf. Grid: (rows, tiles)."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    mask_index = tl.load(mask_index_ptr + slot, slot >= 0, -1)
    if mask_index >= 0:
        offs = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        bitmask_ptr = bitmasks_ptr + (mask_index * QUERY_LEN + row % QUERY_LEN) * bitmask_stride
        # Past the vocabulary all bits read as set, so nothing is stored there.
        words = tl.load(bitmask_ptr + offs // 32, offs < VOCAB_SIZE, -1)
        logit_ptrs = logits_ptr + row * logits_stride + offs
        is_allowed = (words >> (offs % 32)) & 1
        tl.store(logit_ptrs, float("-inf"), is_allowed == 0)


def add_bias(scores: Tensor, draws: SampleRows, count: Tensor, ids: Tensor, biases: Tensor) -> None:
    _add_logit_bias[(len(scores),)](
        logits_ptr=scores,
        slots_ptr=draws.slots,
        num_biases_ptr=count,
        token_ids_ptr=ids,
        biases_ptr=biases,
        logits_stride=scores.stride(0),
        slot_stride=ids.stride(0),
        BLOCK_SIZE=512,
    )


@triton.jit
def _add_logit_bias(
    # Pointers
    logits_ptr: tl.tensor,  # [rows, vocab]
    slots_ptr: tl.tensor,  # [rows]
    num_biases_ptr: tl.tensor,  # [slots]
    token_ids_ptr: tl.tensor,  # [slots, max_biases] distinct within a slot
    biases_ptr: tl.tensor,  # [slots, max_biases]
    # Strides
    logits_stride: tl.tensor,
    slot_stride: tl.tensor,  # of token ids and of biases
    # Constants
    BLOCK_SIZE: tl.constexpr,  # biases that are added at once
) -> None:
    """One program adds one row's biases to its logits. Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    num_biases = tl.load(num_biases_ptr + slot, slot >= 0, 0)
    for start in range(0, num_biases, BLOCK_SIZE):
        offs = start + tl.arange(0, BLOCK_SIZE)
        row_ptr = logits_ptr + row * logits_stride
        logit_ptrs = row_ptr + tl.load(token_ids_ptr + slot * slot_stride + offs, offs < num_biases)
        biases = tl.load(biases_ptr + slot * slot_stride + offs, offs < num_biases)
        tl.store(logit_ptrs, tl.load(logit_ptrs, offs < num_biases) + biases, offs < num_biases)


def ban_tokens(scores: Tensor, draws: SampleRows, history: History, tables: BanTables) -> None:
    _ban_tokens[(len(scores),)](
        logits_ptr=scores,
        slots_ptr=draws.slots,
        positions_ptr=draws.positions,
        tokens_ptr=history.tokens,
        prompt_len_ptr=history.prompt_length,
        header_ptr=tables.header,
        rules_ptr=tables.rules,
        logits_stride=scores.stride(0),
        tokens_stride=history.tokens.stride(0),
        rules_stride=tables.rules.stride(0),
        BLOCK_SIZE=512,
    )


@triton.jit
def _ban_tokens(
    # Pointers
    logits_ptr: tl.tensor,  # [rows, vocab]
    slots_ptr: tl.tensor,  # [rows]
    positions_ptr: tl.tensor,  # [rows] position of the token to sample
    tokens_ptr: tl.tensor,  # [slots, max_model_len]
    prompt_len_ptr: tl.tensor,  # [slots]
    header_ptr: tl.tensor,  # [slots, _HEADER_FIELDS]
    rules_ptr: tl.tensor,  # [slots, words] num_rules + 1 offsets into this row, then the tokens
    # Strides
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    rules_stride: tl.tensor,
    # Constants
    BLOCK_SIZE: tl.constexpr,  # rules matched at once
) -> None:
    """One program applies all of one row's ban rules. Grid: (rows,).

    A rule is a token sequence, such as a bad word. Its last token is banned if the output ends
    with the tokens before it. The first rules, those of `min_tokens`, expire at a position.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    slot_header_ptr = header_ptr + slot * _HEADER_FIELDS
    num_rules = tl.load(slot_header_ptr + _NUM_RULES, slot >= 0, 0)
    if num_rules > 0:
        position = tl.load(positions_ptr + row)
        output_len = position - tl.load(prompt_len_ptr + slot)
        num_expired = tl.load(
            slot_header_ptr + _NUM_EXPIRING,
            position >= tl.load(slot_header_ptr + _EXPIRY_POSITION),
            0,
        )
        rules_ptr += slot * rules_stride
        for start in range(num_expired, num_rules, BLOCK_SIZE):
            rule = start + tl.arange(0, BLOCK_SIZE)
            last_offs = tl.load(rules_ptr + rule + 1, rule < num_rules, 1) - 1
            prefix_len = last_offs - tl.load(rules_ptr + rule, rule < num_rules, 0)
            matches = (rule < num_rules) & (prefix_len <= output_len)
            # Compare the prefixes with the output, from the end backwards.
            for distance in range(1, 1 + tl.max(tl.where(matches, prefix_len, 0))):
                actual = tl.load(tokens_ptr + slot * tokens_stride + position - distance)
                expected_ptrs = rules_ptr + last_offs - distance
                expected = tl.load(expected_ptrs, matches & (prefix_len >= distance), 0)
                matches &= (prefix_len < distance) | (expected == actual)
            banned = tl.load(rules_ptr + last_offs, matches, 0)
            tl.store(logits_ptr + row * logits_stride + banned, float("-inf"), matches)


def end_thinking(
    scores: Tensor,
    draws: SampleRows,
    tokens: Tensor,
    budget: Tensor,
    opening: Tensor,
    closing: Tensor,
) -> None:
    _end_thinking[(len(scores),)](
        logits_ptr=scores,
        slots_ptr=draws.slots,
        positions_ptr=draws.positions,
        tokens_ptr=tokens,
        budget_ptr=budget,
        start_marker_ptr=opening,
        end_marker_ptr=closing,
        logits_stride=scores.stride(0),
        tokens_stride=tokens.stride(0),
        START_LEN=len(opening),
        END_LEN=len(closing),
        VOCAB_SIZE=scores.shape[1],
        BLOCK_SIZE=2048,
    )


@triton.jit
def _end_thinking(
    # Pointers
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows]
    positions_ptr: tl.tensor,  # [rows] position of the token to sample
    tokens_ptr: tl.tensor,  # [slots, length]
    budget_ptr: tl.tensor,  # [slots] thinking tokens allowed; -1 for no limit
    start_marker_ptr: tl.tensor,  # [START_LEN] token ids, such as those of "<think>"
    end_marker_ptr: tl.tensor,  # [END_LEN] token ids, such as those of "</think>"
    # Strides
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    # Constants
    START_LEN: tl.constexpr,
    END_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program forces the end marker's next token on a row over its budget. Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    budget = tl.load(budget_ptr + slot, slot >= 0, -1)
    if budget >= 0:
        position = tl.load(positions_ptr + row)
        tokens_ptr += slot * tokens_stride
        # Scan backwards for the position after the last marker of each kind. 0 means none.
        opened_at = 0
        closed_at = 0
        scan_end = position
        while (scan_end > 0) & (opened_at + closed_at == 0):
            ends = scan_end - tl.arange(0, BLOCK_SIZE)
            opens = _ends_with(tokens_ptr, ends, start_marker_ptr, START_LEN)
            opened_at = tl.max(tl.where(opens, ends, 0))
            closes = _ends_with(tokens_ptr, ends, end_marker_ptr, END_LEN)
            closed_at = tl.max(tl.where(closes, ends, 0))
            scan_end -= BLOCK_SIZE
        if (opened_at > closed_at) & (position - opened_at >= budget):
            num_written = 0  # tokens of the end marker that the sequence already ends with
            for length in tl.static_range(1, END_LEN):
                thinking_ptr = tokens_ptr + opened_at
                has_prefix = _ends_with(thinking_ptr, position - opened_at, end_marker_ptr, length)
                num_written = tl.where(has_prefix, length, num_written)
            forced_token = tl.load(end_marker_ptr + num_written)
            for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
                offs = start + tl.arange(0, BLOCK_SIZE)
                logits = tl.where(offs == forced_token, 0.0, float("-inf"))
                tl.store(logits_ptr + row * logits_stride + offs, logits, offs < VOCAB_SIZE)


@triton.jit
def _ends_with(
    tokens_ptr: tl.tensor, end: tl.tensor, marker_ptr: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """Whether `tokens[:end]` ends with `marker[:LENGTH]`, for each element of `end`."""
    matches = end >= LENGTH
    for index in tl.static_range(LENGTH):
        token = tl.load(tokens_ptr + end - LENGTH + index, matches, -1)
        matches &= token == tl.load(marker_ptr + index)
    return matches
