"""Writing attention's work lists: the parts that the kernels which prepare a step share.

One program writes one row's items. It gets vectors over all the step's rows, padded to a power of
two, and works out from them where its items go. `inputs_reference.py` has the same in plain Python.
"""

import triton
import triton.language as tl

from stepgraph.kernels.batch import MIN_SPLIT_TOKENS, PREFILL_TILE
from stepgraph.kernels.step.fields import (
    DECODE_FIRST_PARTIAL,
    DECODE_FIRST_PREFIX_PARTIAL,
    DECODE_FIRST_TOKEN,
    DECODE_KV_END,
    DECODE_KV_START,
    DECODE_NUM_PREFIX_PARTIALS,
    DECODE_NUM_SPLITS,
    DECODE_SEQ_LEN,
    DECODE_SLOT,
    DECODE_SPLIT,
    PREFILL_FIRST_POSITION,
    PREFILL_FIRST_TOKEN,
    PREFILL_NUM_TOKENS,
    PREFILL_SLOT,
    PREFILL_STRIDE,
    PREFIX_ROW_FIRST_PARTIAL,
    PREFIX_ROW_NUM_PARTIALS,
    PREFIX_ROW_SHARED_LEN,
    PREFIX_ROW_STRIDE,
)

_MIN_SPLIT = tl.constexpr(MIN_SPLIT_TOKENS)
_PREFILL_TILE = tl.constexpr(PREFILL_TILE)


@triton.jit
def count_kv_splits(
    seq_lens: tl.tensor,  # [MAX_ROWS] 0 for a row that does not decode
    prefix_rows_ptr: tl.tensor,  # each `PrefixRow`, or None
    target_num_splits: tl.tensor,
) -> tl.tensor:
    """Each row's number of KV splits. `inputs_reference.max_split_len` has the rule."""
    own_lens = seq_lens
    if prefix_rows_ptr is not None:
        prefix_ptrs = prefix_rows_ptr + tl.arange(0, seq_lens.shape[0]) * PREFIX_ROW_STRIDE
        own_lens -= tl.load(prefix_ptrs + PREFIX_ROW_SHARED_LEN, seq_lens > 0, 0)
    even_share = tl.maximum(tl.cdiv(tl.sum(own_lens), target_num_splits), 1)
    max_split_len = tl.cdiv(even_share, _MIN_SPLIT) * _MIN_SPLIT
    long_lens = tl.where(4 * own_lens > even_share, own_lens, 0)
    eighths = 8
    length = max_split_len
    while (eighths <= 12) & (tl.sum(tl.cdiv(long_lens, length)) > target_num_splits):
        eighths += 1
        length = tl.cdiv(even_share * eighths // 8, _MIN_SPLIT) * _MIN_SPLIT
    return tl.cdiv(own_lens, tl.where(eighths <= 12, length, max_split_len))


@triton.jit
def write_decode_items(
    work_ptr: tl.tensor,
    work_stride: tl.tensor,
    splits_per_row: tl.tensor,  # [MAX_ROWS] from `count_kv_splits`
    prefix_rows_ptr: tl.tensor,  # each `PrefixRow`, or None
    row: tl.tensor,
    first_token: tl.tensor,
    slot: tl.tensor,
    seq_len: tl.tensor,  # without drafts
    kv_end: tl.tensor,  # of the last split: `seq_len` plus the row's drafts
    BLOCK: tl.constexpr,  # at least the row's number of splits
) -> None:
    """Write a `DecodeItem` for each of one row's KV splits, which start after its shared prefix."""
    shared_len = 0
    first_prefix_partial = 0
    num_prefix_partials = 0
    if prefix_rows_ptr is not None:
        prefix_ptr = prefix_rows_ptr + row * PREFIX_ROW_STRIDE
        shared_len = tl.load(prefix_ptr + PREFIX_ROW_SHARED_LEN)
        first_prefix_partial = tl.load(prefix_ptr + PREFIX_ROW_FIRST_PARTIAL)
        num_prefix_partials = tl.load(prefix_ptr + PREFIX_ROW_NUM_PARTIALS)

    all_rows = tl.arange(0, splits_per_row.shape[0])
    split = tl.arange(0, BLOCK)
    earlier_splits = tl.where(all_rows < row, splits_per_row, 0)
    num_splits = tl.sum(tl.where(all_rows == row, splits_per_row, 0))
    split_len = tl.cdiv(tl.cdiv(seq_len - shared_len, num_splits), _MIN_SPLIT) * _MIN_SPLIT
    kv_start = shared_len + split * split_len
    # Rows of one split store no partial result.
    first_partial = tl.sum(tl.where(earlier_splits > 1, earlier_splits, 0))

    item_ptrs = work_ptr + (1 + tl.sum(earlier_splits) + split) * work_stride
    mask = split < num_splits
    is_last = split == num_splits - 1
    tl.store(item_ptrs + DECODE_FIRST_TOKEN, first_token, mask)
    tl.store(item_ptrs + DECODE_SLOT, slot, mask)
    tl.store(item_ptrs + DECODE_KV_START, kv_start, mask)
    tl.store(item_ptrs + DECODE_KV_END, tl.where(is_last, kv_end, kv_start + split_len), mask)
    tl.store(item_ptrs + DECODE_SEQ_LEN, seq_len, mask)
    tl.store(item_ptrs + DECODE_SPLIT, split, mask)
    tl.store(item_ptrs + DECODE_NUM_SPLITS, num_splits, mask)
    tl.store(item_ptrs + DECODE_FIRST_PARTIAL, first_partial, mask)
    tl.store(item_ptrs + DECODE_FIRST_PREFIX_PARTIAL, first_prefix_partial, mask)
    num_merged = tl.where(split == 0, num_prefix_partials, 0)
    tl.store(item_ptrs + DECODE_NUM_PREFIX_PARTIALS, num_merged, mask)


@triton.jit
def count_prefill_tiles(query_lens: tl.tensor) -> tl.tensor:
    """Each row's number of `PrefillItem`s. A row of one token has none."""
    return tl.where(query_lens > 1, tl.cdiv(query_lens, _PREFILL_TILE), 0)


@triton.jit
def write_prefill_items(
    work_ptr: tl.tensor,
    tiles_per_row: tl.tensor,  # [MAX_ROWS] from `count_prefill_tiles`
    first_positions: tl.tensor,  # [MAX_ROWS] of each row's first token
    row: tl.tensor,
    first_token: tl.tensor,
    slot: tl.tensor,
    query_len: tl.tensor,
    first_position: tl.tensor,
) -> None:
    """Write one row's `PrefillItem`s at their places in a list sorted by falling position."""
    is_earlier = tl.arange(0, tiles_per_row.shape[0]) < row
    for tile_start in range(0, query_len, _PREFILL_TILE):
        position = first_position + tile_start
        # Items from `threshold` up come before this one. In a tie, the earlier row's is first.
        threshold = tl.where(is_earlier, position, position + 1)
        tiles_below = tl.cdiv(tl.maximum(threshold - first_positions, 0), _PREFILL_TILE)
        index = tl.sum(tl.maximum(tiles_per_row - tiles_below, 0))
        item_ptr = work_ptr + (1 + index) * PREFILL_STRIDE
        tl.store(item_ptr + PREFILL_FIRST_TOKEN, first_token + tile_start)
        tl.store(item_ptr + PREFILL_SLOT, slot)
        tl.store(item_ptr + PREFILL_NUM_TOKENS, tl.minimum(_PREFILL_TILE, query_len - tile_start))
        tl.store(item_ptr + PREFILL_FIRST_POSITION, position)
