"""Merging KV splits in a kernel of its own, where a row has many splits or many queries.

The last split's program could hold only a few partial results at a time, and a long sequence may
have 264 splits. Here every query gets a program. `tiles.needs_merge_kernel` says when decode does
that, and a verify step always does.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.gate import gate_arguments, gated
from stepgraph.kernels.attention.output import store_output
from stepgraph.kernels.attention.split_kv import PARTIAL_TAIL, merge_splits
from stepgraph.kernels.attention.work_lists import target_num_splits_of
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.linear.quantize import quant_arguments
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import (
    DECODE_FIRST_PARTIAL,
    DECODE_FIRST_TOKEN,
    DECODE_NUM_SPLITS,
    DECODE_SPLIT,
)


def merge_partials(
    partials: Tensor,
    batch: Batch,
    head_shape: tuple[int, int, int],
    output: Tensor,
    output_quant: ActivationQuant | None,
    gate: Tensor | None,
) -> None:
    """Write the rows that have several splits. `head_shape` is (heads, KV heads, head_dim)."""
    num_heads, num_kv_heads, head_dim = head_shape
    _, num_queries, partial_size = partials.shape
    # A row of several splits has more than an even share of the keys, which bounds their number.
    max_rows = min(len(batch.rows), target_num_splits_of(batch))
    _merge_partials[(num_queries, max_rows)](
        partials_ptr=partials,
        work_ptr=batch.decode_work,
        out_ptr=output,
        work_stride=batch.decode_work.stride(0),
        NUM_HEADS=num_heads,
        GROUP_SIZE=num_heads // num_kv_heads,
        HEAD_DIM=head_dim,
        QUERY_LEN=num_queries // num_heads,
        OUT_STRIDE=output.stride(0),
        BLOCK_D=partial_size - PARTIAL_TAIL.value,
        BLOCK_ITEMS=256,
        MERGE_SPLITS=16,
        num_warps=2,
        **gate_arguments(gate),
        **quant_arguments(output_quant),
        **pdl_options(),
    )


@triton.jit
def _merge_partials(
    # Pointers
    partials_ptr: tl.tensor,  # from `allocate_partials`
    work_ptr: tl.tensor,  # [1 + max_items, work_stride] the item count, then each `DecodeItem`
    gate_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM], or None
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM], or quantized rows if of 8 bits
    static_scale_ptr: tl.tensor,  # [1] of a quantized output; or None
    # Strides
    work_stride: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,  # from one token to the next
    QUANT_GROUP: tl.constexpr,  # columns of a quantized output that share a scale, or 0 for all
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    BLOCK_ITEMS: tl.constexpr,  # work items that are searched at once
    MERGE_SPLITS: tl.constexpr,  # splits that are read at once
    USE_PDL: tl.constexpr,
) -> None:
    """One program merges one query of one row. Grid: (a row's queries, rows of several splits)."""
    NUM_QUERIES: tl.constexpr = QUERY_LEN * NUM_HEADS
    pdl_launch_dependents(USE_PDL)
    # Program n takes the n-th row that has a second split. Find that split's work item.
    num_items = tl.load(work_ptr)
    item = 0
    num_rows = 0
    for start in range(0, num_items, BLOCK_ITEMS):
        items = start + tl.arange(0, BLOCK_ITEMS)
        splits = tl.load(work_ptr + (1 + items) * work_stride + DECODE_SPLIT, items < num_items, 0)
        rows_so_far = num_rows + tl.cumsum((splits == 1).to(tl.int32), 0)
        item += tl.sum((rows_so_far <= tl.program_id(1)).to(tl.int32))
        num_rows = tl.max(rows_so_far)

    if tl.program_id(1) < num_rows:
        item_ptr = work_ptr + (1 + item) * work_stride
        num_splits = tl.load(item_ptr + DECODE_NUM_SPLITS)
        first_partial = tl.load(item_ptr + DECODE_FIRST_PARTIAL)
        # The partial results are in the order (KV head, token, head).
        query = tl.program_id(0)
        head = query // (QUERY_LEN * GROUP_SIZE) * GROUP_SIZE + query % GROUP_SIZE
        token = (
            tl.load(item_ptr + DECODE_FIRST_TOKEN).to(tl.int64) + query // GROUP_SIZE % QUERY_LEN
        )
        static_scale = None if static_scale_ptr is None else tl.load(static_scale_ptr)
        pdl_wait(USE_PDL)

        if gate_ptr is not None:
            offs_d = tl.arange(0, BLOCK_D)[None, :]
            head_ptr = gate_ptr + token * gate_token_stride + head * gate_head_stride
            gate = tl.load(head_ptr + offs_d, offs_d < HEAD_DIM, 0.0)
        first_ptr = partials_ptr + (first_partial * NUM_QUERIES + query) * (BLOCK_D + PARTIAL_TAIL)
        merged = merge_splits(first_ptr, num_splits, NUM_QUERIES, 1, 1, BLOCK_D, MERGE_SPLITS)
        if gate_ptr is not None:
            merged = gated(merged, gate)
        store_output(
            out_ptr + token * OUT_STRIDE,
            merged,
            head,
            static_scale,
            NUM_HEADS,
            GROUP_SIZE=1,
            HEAD_DIM=HEAD_DIM,
            QUERY_LEN=1,
            OUT_STRIDE=OUT_STRIDE,
            QUANT_GROUP=QUANT_GROUP,
        )
    elif tl.program_id(1) == 0:  # some program must wait, even if no row has several splits
        pdl_wait(USE_PDL)
