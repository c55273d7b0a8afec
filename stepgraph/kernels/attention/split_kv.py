"""Split-KV attention (FlashDecoding): storing and merging the partial results of KV splits.

A decode row has too few queries to fill the GPU, so its keys are cut into KV splits that run in
parallel. Each split runs an online softmax, and stores a *partial result* for each query: its
unnormalized `acc`, its `row_max` and its `row_sum`. The last two stand for the split's log-sum-exp,
LSE = row_max + log2(row_sum). The merge averages the splits' outputs, weighted by exp2(LSE).

With many rows of one token, the program that finishes a row's last split does the merge, which
saves a kernel. Otherwise `merge.py` does it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.gate import gated, load_gate
from stepgraph.kernels.attention.online_softmax import online_softmax_init
from stepgraph.kernels.attention.output import store_output
from stepgraph.kernels.attention.work_lists import target_num_splits_of
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.step.fields import DECODE_COUNTERS

_MIXED_STEP_PROGRAMS = 528
"""Limits a mixed step's grid: it may have no decode row, and every idle program costs time."""

PARTIAL_TAIL = tl.constexpr(4)
"""Floats after a partial result's `acc`: `row_max`, `row_sum`, and two for 16-byte alignment."""
TAIL_ROW_MAX = tl.constexpr(0)
TAIL_ROW_SUM = tl.constexpr(1)


def num_decode_programs(batch: Batch, programs_per_item: int, num_warps: int) -> int:
    """The grid's size along the decode work list. In a mixed step, programs loop over items."""
    max_items = len(batch.decode_work) - 1
    if batch.is_decode_step:
        return max_items
    max_programs = _MIXED_STEP_PROGRAMS * (4 if num_warps == 1 else 1)  # more of those fit an SM
    return min(max_items, cdiv(max_programs, programs_per_item))


def allocate_partials(batch: Batch, queries_per_row: int, block_d: int) -> Tensor:
    """Room for the partial results: [max_partials, queries_per_row, block_d + PARTIAL_TAIL]."""
    # Only rows of several splits store any, and rounding up at most doubles their splits.
    shape = (2 * target_num_splits_of(batch), queries_per_row, block_d + PARTIAL_TAIL.value)
    return batch.rows.new_empty(shape, dtype=torch.float32)


@triton.jit
def finish_split(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D] for GROUP_SIZE heads of each of QUERY_LEN tokens
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
    out_ptr: tl.tensor,  # [QUERY_LEN, OUT_STRIDE] the row's output; quantized if of 8 bits
    partials_ptr: tl.tensor,  # from `allocate_partials`
    item_ptr: tl.tensor,  # this split's work item
    work_stride: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    first_partial: tl.tensor,
    kv_head: tl.tensor,
    static_scale: tl.tensor,  # of a quantized output; or None
    gate_ptr: tl.tensor,  # [QUERY_LEN, NUM_HEADS, HEAD_DIM] the row's output gate; or None
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    MERGE_M: tl.constexpr,  # QUERY_LEN * GROUP_SIZE, padded to a power of two
    HEAD_DIM: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,  # splits that the merge reads at once; 0 leaves it to `merge.py`
    QUERY_LEN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,  # NUM_HEADS * HEAD_DIM, unless the output is quantized
    QUANT_GROUP: tl.constexpr,  # columns of a quantized output that share a scale, or 0 for all
) -> None:
    """Store one KV head's output if the row has one split, and otherwise its partial results.

    Unless MERGE_SPLITS is 0, the last of the row's programs for this KV head then merges them.
    """
    BLOCK_D: tl.constexpr = acc.shape[1]
    NUM_QUERIES: tl.constexpr = QUERY_LEN * GROUP_SIZE
    first_head = kv_head * GROUP_SIZE
    if num_splits == 1:
        output = acc / row_sum[:, None]
        if gate_ptr is not None:
            gate = load_gate(
                gate_ptr,
                gate_token_stride,
                gate_head_stride,
                first_head,
                GROUP_SIZE,
                HEAD_DIM,
                QUERY_LEN,
                acc.shape[0],
                BLOCK_D,
            )
            output = gated(output, gate)
        store_output(
            out_ptr,
            output,
            first_head,
            static_scale,
            NUM_HEADS,
            GROUP_SIZE,
            HEAD_DIM,
            QUERY_LEN,
            OUT_STRIDE,
            QUANT_GROUP,
        )
    else:
        offs_m = tl.arange(0, acc.shape[0])
        split_start = (first_partial + split) * (QUERY_LEN * NUM_HEADS)
        partial_index = split_start + (kv_head * NUM_QUERIES + offs_m)
        store_partial(partials_ptr, partial_index, offs_m < NUM_QUERIES, acc, row_max, row_sum)
        # The arrival counters are in the row's first work item.
        counter_ptr = item_ptr - split * work_stride + DECODE_COUNTERS + kv_head
        if MERGE_SPLITS > 0 and _arrives_last(counter_ptr, num_splits):
            tl.store(counter_ptr, 0)  # reset for the next layer
            first_index = first_partial * (QUERY_LEN * NUM_HEADS) + kv_head * NUM_QUERIES
            first_ptr = partials_ptr + first_index * (BLOCK_D + PARTIAL_TAIL)
            if gate_ptr is not None:  # this load finishes during the merge
                merged_gate = load_gate(
                    gate_ptr,
                    gate_token_stride,
                    gate_head_stride,
                    first_head,
                    GROUP_SIZE,
                    HEAD_DIM,
                    QUERY_LEN,
                    MERGE_M,
                    BLOCK_D,
                )
            merged = merge_splits(
                first_ptr,
                num_splits,
                QUERY_LEN * NUM_HEADS,
                NUM_QUERIES,
                MERGE_M,
                BLOCK_D,
                MERGE_SPLITS,
            )
            if gate_ptr is not None:
                merged = gated(merged, merged_gate)
            store_output(
                out_ptr,
                merged,
                first_head,
                static_scale,
                NUM_HEADS,
                GROUP_SIZE,
                HEAD_DIM,
                QUERY_LEN,
                OUT_STRIDE,
                QUANT_GROUP,
            )


@triton.jit
def _arrives_last(counter_ptr: tl.tensor, num_splits: tl.tensor) -> tl.tensor:
    tl.debug_barrier()  # all threads must have stored before one of them counts the arrival
    return tl.atomic_add(counter_ptr, 1, sem="acq_rel") == num_splits - 1


@triton.jit
def store_partial(
    partials_ptr: tl.tensor,  # from `allocate_partials`
    partial_index: tl.tensor,  # [BLOCK_M] into its first two dimensions, flattened
    mask_m: tl.tensor,  # [BLOCK_M]
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
) -> None:
    BLOCK_D: tl.constexpr = acc.shape[1]
    partial_ptrs = partials_ptr + partial_index * (BLOCK_D + PARTIAL_TAIL)
    tl.store(partial_ptrs[:, None] + tl.arange(0, BLOCK_D)[None, :], acc, mask_m[:, None])
    tl.store(partial_ptrs + BLOCK_D + TAIL_ROW_MAX, row_max, mask_m)
    tl.store(partial_ptrs + BLOCK_D + TAIL_ROW_SUM, row_sum, mask_m)


@triton.jit
def merge_splits(
    partials_ptr: tl.tensor,  # the first query's partial result in the row's first split
    num_splits: tl.tensor,
    # Constants
    QUERIES_PER_ROW: tl.constexpr,
    NUM_QUERIES: tl.constexpr,  # consecutive ones to merge
    MERGE_M: tl.constexpr,  # NUM_QUERIES, padded to a power of two
    BLOCK_D: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,  # splits to read at once
    # To merge only some columns
    start_d: tl.tensor = 0,
    MERGE_D: tl.constexpr = None,
) -> tl.tensor:
    """The LSE merge: an online softmax over a row's partial results. Returns [MERGE_M, columns].

    It takes them in split order, so the output does not depend on which split finished first.
    """
    offs_m = tl.arange(0, MERGE_M)
    NUM_COLUMNS: tl.constexpr = BLOCK_D if MERGE_D is None else MERGE_D
    offs_d = start_d + tl.arange(0, NUM_COLUMNS)
    acc, row_max, row_sum = online_softmax_init(MERGE_M, NUM_COLUMNS)
    for first_split in range(0, num_splits, MERGE_SPLITS):
        split = first_split + tl.arange(0, MERGE_SPLITS)
        partial_index = split[:, None] * QUERIES_PER_ROW + offs_m[None, :]
        partial_ptrs = partials_ptr + partial_index * (BLOCK_D + PARTIAL_TAIL)
        mask = (split < num_splits)[:, None] & (offs_m < NUM_QUERIES)[None, :]
        # Other SMs wrote these, so ".cg" reads them from L2 and bypasses this SM's L1.
        split_max = tl.load(
            partial_ptrs + BLOCK_D + TAIL_ROW_MAX, mask, -1e30, cache_modifier=".cg"
        )
        split_sum = tl.load(partial_ptrs + BLOCK_D + TAIL_ROW_SUM, mask, 0.0, cache_modifier=".cg")
        acc_ptrs = partial_ptrs[:, :, None] + offs_d[None, None, :]
        split_acc = tl.load(acc_ptrs, mask[:, :, None], 0.0, cache_modifier=".cg")

        new_max = tl.maximum(row_max, tl.max(split_max, 0))
        split_rescale = tl.exp2(split_max - new_max[None, :])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(split_sum * split_rescale, 0)
        acc = acc * rescale[:, None] + tl.sum(split_acc * split_rescale[:, :, None], 0)
        row_max = new_max
    return acc / tl.where(offs_m < NUM_QUERIES, row_sum, 1.0)[:, None]
