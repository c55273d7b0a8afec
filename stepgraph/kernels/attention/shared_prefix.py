"""Shared-prefix attention (cascade attention): rows whose block tables begin alike read them once.

Each work item in `batch.prefix_work` is a few decode rows and a range of keys that they all see.
The rows' queries form one tile, as in prefill, and each query leaves a *prefix partial*: its output
over those keys, and their LSE. A row has one for each level of the prefix tree above it, and for
each KV split of that level.

The row's own first KV split then starts its online softmax from them. A partial acts just like one
more key, whose score is the LSE and whose value is the output, so the merge runs on tensor cores.

Nothing here is a kernel of its own. The prefill kernels run the items, so that a step with nothing
shared launches nothing more.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.online_softmax import (
    attend_kv_range,
    online_softmax_init,
    online_softmax_update,
)
from stepgraph.kernels.batch import PREFIX_TILE, Batch
from stepgraph.kernels.step.fields import (
    DECODE_FIRST_PREFIX_PARTIAL,
    DECODE_NUM_PREFIX_PARTIALS,
    PREFIX_FIRST_MEMBER,
    PREFIX_KV_END,
    PREFIX_KV_START,
    PREFIX_NUM_MEMBERS,
    PREFIX_PARTIAL,
    PREFIX_ROW_FIRST_PARTIAL,
    PREFIX_ROW_MEMBER,
    PREFIX_ROW_STRIDE,
    PREFIX_SLOT,
    PREFIX_STRIDE,
)

ITEM_QUERIES = tl.constexpr(PREFIX_TILE)
_MERGE_BLOCK_N = tl.constexpr(16)
"""Prefix partials that are merged at once: the fewest that `tl.dot` takes."""


class PrefixPartials(NamedTuple):
    """One layer's prefix partials. `num_queries` are a row's for one KV head: tokens by heads.

    The outputs are not yet multiplied by v_scale, since they are merged with cached values.
    """

    output: Tensor | None  # [max_partials, num_kv_heads * num_queries, block_d] normalized
    lse: Tensor | None  # [max_partials, num_kv_heads * num_queries] in base 2


NO_PREFIX_PARTIALS = PrefixPartials(None, None)


def allocate_prefix_partials(
    batch: Batch, num_heads: int, block_d: int, dtype: torch.dtype
) -> PrefixPartials:
    assert batch.prefix_work is not None
    shape = (len(batch.prefix_work) - 1, batch.width * num_heads)
    output = batch.rows.new_empty((*shape, block_d), dtype=dtype)
    return PrefixPartials(output, lse=batch.rows.new_empty(shape, dtype=torch.float32))


@triton.jit
def attend_prefix_items(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] after RoPE
    cache_ptr: tl.tensor,  # [num_blocks, 2, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    work_ptr: tl.tensor,  # the item count, then each `PrefixItem`
    prefix_rows_ptr: tl.tensor,  # [num_rows, 4] each `PrefixRow`
    prefix_out_ptr: tl.tensor,  # see `PrefixPartials`
    prefix_lse_ptr: tl.tensor,
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    # Strides
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_table_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,  # times log2(e), or 0
    QUERY_LEN: tl.constexpr,  # tokens in each decode row
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
) -> None:
    """The programs of a grid of any shape take turns at the (work item, tile, KV head) triples."""
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    NUM_QUERIES: tl.constexpr = QUERY_LEN * GROUP_SIZE
    TILES_PER_ITEM: tl.constexpr = ITEM_QUERIES.value // BLOCK_M
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    num_programs = tl.num_programs(1) * tl.num_programs(0)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    for index in range(program, tl.load(work_ptr) * TILES_PER_ITEM * NUM_KV_HEADS, num_programs):
        kv_head = index % NUM_KV_HEADS
        start_m = index // NUM_KV_HEADS % TILES_PER_ITEM * BLOCK_M
        item_ptr = work_ptr + (1 + index // (NUM_KV_HEADS * TILES_PER_ITEM)) * PREFIX_STRIDE
        if start_m < tl.load(item_ptr + PREFIX_NUM_MEMBERS) * NUM_QUERIES:
            offs_m = start_m + tl.arange(0, BLOCK_M)
            row, partial_index, mask_m = locate_prefix_queries(
                item_ptr, prefix_rows_ptr, offs_m, kv_head, NUM_KV_HEADS, NUM_QUERIES
            )
            token = row * QUERY_LEN + offs_m % NUM_QUERIES // GROUP_SIZE
            head = kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
            q_ptrs = q_ptr + (token * q_token_stride + head * q_head_stride)[:, None] + offs_d
            q = tl.load(q_ptrs, mask_m[:, None] & (offs_d < HEAD_DIM), 0.0)

            acc, row_max, row_sum = online_softmax_init(BLOCK_M, BLOCK_D)
            acc, row_max, row_sum = attend_kv_range(
                q,
                tl.full((BLOCK_M,), 2**30, tl.int32),  # every query sees every key
                acc,
                row_max,
                row_sum,
                cache_ptr + kv_head * BLOCK_SIZE * HEAD_DIM,
                block_table_ptr + tl.load(item_ptr + PREFIX_SLOT) * block_table_stride,
                tl.load(item_ptr + PREFIX_KV_START),
                tl.load(item_ptr + PREFIX_KV_END),
                qk_scale,
                NUM_KV_HEADS,
                BLOCK_SIZE,
                HEAD_DIM,
                WINDOW=0,
                SOFTCAP=SOFTCAP,
                BLOCK_N=BLOCK_N,
                MASKED=True,
            )
            store_prefix_partials(
                prefix_out_ptr, prefix_lse_ptr, partial_index, mask_m, acc, row_max, row_sum
            )


@triton.jit
def locate_prefix_queries(
    item_ptr: tl.tensor,  # a `PrefixItem`
    prefix_rows_ptr: tl.tensor,
    offs_m: tl.tensor,  # [BLOCK_M] into the item's [num_members, NUM_QUERIES], flattened
    kv_head: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QUERIES: tl.constexpr,  # of one row, for one KV head
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's row in the step, its index in `PrefixPartials.lse`, and whether it exists."""
    member = offs_m // NUM_QUERIES
    mask_m = member < tl.load(item_ptr + PREFIX_NUM_MEMBERS)
    member += tl.load(item_ptr + PREFIX_FIRST_MEMBER)
    row = tl.load(prefix_rows_ptr + member * PREFIX_ROW_STRIDE + PREFIX_ROW_MEMBER, mask_m, 0)
    partial = tl.load(prefix_rows_ptr + row * PREFIX_ROW_STRIDE + PREFIX_ROW_FIRST_PARTIAL)
    partial += tl.load(item_ptr + PREFIX_PARTIAL)
    partial_index = (partial * NUM_KV_HEADS + kv_head) * NUM_QUERIES + offs_m % NUM_QUERIES
    return row.to(tl.int64), partial_index.to(tl.int64), mask_m


@triton.jit
def store_prefix_partials(
    prefix_out_ptr: tl.tensor,
    prefix_lse_ptr: tl.tensor,
    partial_index: tl.tensor,  # [BLOCK_M] from `locate_prefix_queries`
    mask_m: tl.tensor,  # [BLOCK_M]
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
) -> None:
    BLOCK_D: tl.constexpr = acc.shape[1]
    out_ptrs = prefix_out_ptr + partial_index[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    tl.store(out_ptrs, acc / row_sum[:, None], mask_m[:, None])
    tl.store(prefix_lse_ptr + partial_index, row_max + tl.log2(row_sum), mask_m)


@triton.jit
def merge_prefix_partials(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
    offs_m: tl.tensor,  # [BLOCK_M] which of the row's NUM_QUERIES each is
    prefix_out_ptr: tl.tensor,
    prefix_lse_ptr: tl.tensor,
    item_ptr: tl.tensor,  # a `DecodeItem`
    kv_head: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QUERIES: tl.constexpr,  # of one row, for one KV head
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Continue the online softmax over a row's prefix partials. Each query sees only its own."""
    BLOCK_D: tl.constexpr = acc.shape[1]
    first_partial = tl.load(item_ptr + DECODE_FIRST_PREFIX_PARTIAL).to(tl.int64)
    end_n = tl.load(item_ptr + DECODE_NUM_PREFIX_PARTIALS) * NUM_QUERIES
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    for start_n in tl.range(0, end_n, _MERGE_BLOCK_N, num_stages=1):
        offs_n = start_n + tl.arange(0, _MERGE_BLOCK_N)
        query = offs_n % NUM_QUERIES
        partial = first_partial + offs_n // NUM_QUERIES
        partial_index = (partial * NUM_KV_HEADS + kv_head) * NUM_QUERIES + query
        mask_n = offs_n < end_n
        lse = tl.load(prefix_lse_ptr + partial_index, mask_n, float("-inf"))
        out_ptrs = prefix_out_ptr + partial_index[:, None] * BLOCK_D + offs_d
        output = tl.load(out_ptrs, mask_n[:, None], 0.0)
        scores = tl.where(offs_m[:, None] == query[None, :], lse[None, :], float("-inf"))
        acc, row_max, row_sum = online_softmax_update(scores, output, acc, row_max, row_sum)
    return acc, row_max, row_sum
