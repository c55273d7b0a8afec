"""MLA's decode kernel for Hopper. It does what `mla_absorbed.py`'s does, with the same arguments.

`wgmma` reads its operands straight from shared memory, but the left one must have 64 rows, and a
decode row may have only 16 queries. So the cache's tile is the left operand of both products, and
the scores and `acc` are transposed: a column for each query.

A tile of the cache takes 72 KiB. A program is one warpgroup with one tile, and two programs on an
SM take turns to copy and to multiply. That measures faster than one program with two tiles.
"""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.mla_split_info import store_split_info
from stepgraph.kernels.attention.split_kv import (
    PARTIAL_TAIL,
    TAIL_ROW_MAX,
    TAIL_ROW_SUM,
    num_decode_programs,
)
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.gpu import INTERPRETED, architecture
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_wait, prefetch
from stepgraph.kernels.ring_buffer import tile_layout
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
)
from stepgraph.kernels.warpgroups import ROW_MAJOR, WARPGROUP_THREADS


def supports(query: Tensor, latent_dim: int, cache: Tensor) -> bool:
    return (
        architecture() == 90
        and not INTERPRETED.value
        and query.itemsize == 2
        and cache.dtype == query.dtype
        and latent_dim in (256, 512)
        and query.shape[2] - latent_dim == 64
    )


def mla_decode(batch: Batch, queries_per_row: int, arguments: dict[str, Any]) -> None:
    """`arguments` are those that this kernel and the portable one have in common."""
    config = tiles.for_hopper_mla_decode(queries_per_row)
    programs_per_item = cdiv(queries_per_row, config.block_m)
    num_programs = num_decode_programs(batch, programs_per_item, config.num_warps)
    _hopper_mla_decode[(programs_per_item, num_programs)](
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        num_warps=config.num_warps,
        **arguments,
    )


@gluon.jit
def _hopper_mla_decode(
    # Queries, cache and output
    q_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, ENTRY_DIM] absorbed
    cache_ptr: gl.tensor,  # [num_blocks, 1, 1, BLOCK_SIZE, ENTRY_DIM]
    block_table_ptr: gl.tensor,  # [slots, max_blocks]
    block_table_stride: gl.tensor,
    out_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, LATENT_DIM] written for rows of one split
    qk_scale: gl.tensor,  # the softmax scale times log2(e)
    # Work list
    work_ptr: gl.tensor,  # [1 + max_items, work_stride] the item count, then each `DecodeItem`
    work_stride: gl.tensor,
    prefix_out_ptr: gl.tensor,  # see `PrefixPartials`; None if the step cannot share
    prefix_lse_ptr: gl.tensor,
    # Results for the merge
    partials_ptr: gl.tensor,  # [max_partials, QUERY_LEN * NUM_HEADS, LATENT_DIM + PARTIAL_TAIL]
    split_info_ptr: gl.tensor,  # see `store_split_info`
    # Constants
    NUM_HEADS: gl.constexpr,
    LATENT_DIM: gl.constexpr,  # kv_lora_rank
    ENTRY_DIM: gl.constexpr,  # LATENT_DIM plus the size of the RoPE key
    BLOCK_SIZE: gl.constexpr,  # tokens in a cache block
    QUERY_LEN: gl.constexpr,  # tokens in each row: more than 1 in a verify step
    BLOCK_M: gl.constexpr,  # queries in a tile
    BLOCK_N: gl.constexpr,  # keys in a tile
    USE_PDL: gl.constexpr,
) -> None:
    """One program attends over one KV split, for BLOCK_M of the row's queries.

    Grid: (query tiles of a row, work items). In a mixed step, programs loop over items.
    """
    NUM_QUERIES: gl.constexpr = QUERY_LEN * NUM_HEADS
    DTYPE: gl.constexpr = q_ptr.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    q_tiles = _allocate_entries(DTYPE, BLOCK_M, LATENT_DIM, ENTRY_DIM)
    kv_tiles = _allocate_entries(DTYPE, BLOCK_N, LATENT_DIM, ENTRY_DIM)
    probs_tile = gl.allocate_shared_memory(DTYPE, [BLOCK_N, BLOCK_M], tile_layout(16, BLOCK_M))
    start_m = gl.program_id(0) * BLOCK_M
    offs_m = start_m + gl.arange(0, BLOCK_M, gl.SliceLayout(0, LAYOUT))
    offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))
    offs_d = gl.arange(0, LATENT_DIM, gl.SliceLayout(1, LAYOUT))[:, None]
    mask_m = offs_m < NUM_QUERIES
    # The same queries and keys, in the layout of the copies.
    copy_m = start_m + gl.arange(0, BLOCK_M, gl.SliceLayout(1, ROW_MAJOR))
    copy_n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, ROW_MAJOR))

    for item in range(gl.program_id(1), gl.load(work_ptr), gl.num_programs(1)):
        item_ptr = work_ptr + (1 + item) * work_stride
        first_token = gl.load(item_ptr + DECODE_FIRST_TOKEN).to(gl.int64)
        blocks_ptr = block_table_ptr + gl.load(item_ptr + DECODE_SLOT) * block_table_stride
        kv_start = gl.load(item_ptr + DECODE_KV_START)
        kv_end = gl.load(item_ptr + DECODE_KV_END)
        split = gl.load(item_ptr + DECODE_SPLIT)
        num_splits = gl.load(item_ptr + DECODE_NUM_SPLITS)
        first_partial = gl.load(item_ptr + DECODE_FIRST_PARTIAL)
        last_visible = gl.load(item_ptr + DECODE_SEQ_LEN) - 1 + offs_m // NUM_HEADS
        last_visible = gl.minimum(last_visible, kv_end - 1)
        blocks = _load_blocks(blocks_ptr, kv_start + copy_n, kv_end, BLOCK_SIZE)
        _prefetch_entries(
            cache_ptr, blocks_ptr, kv_start, kv_end, BLOCK_N, BLOCK_SIZE, ENTRY_DIM, USE_PDL
        )
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        q_ptrs = q_ptr + (first_token * NUM_HEADS + copy_m) * ENTRY_DIM
        _copy_entries(q_tiles, q_ptrs, copy_m < NUM_QUERIES)
        _copy_kv_tile(kv_tiles, cache_ptr, blocks, kv_start + copy_n, kv_end, BLOCK_SIZE)

        acc = gl.zeros((LATENT_DIM, BLOCK_M), gl.float32, LAYOUT)
        row_max = gl.full((BLOCK_M,), -1e30, gl.float32, gl.SliceLayout(0, LAYOUT))
        # Summing over keys takes all the warps, so that is left until the end.
        prob_sums = gl.zeros((BLOCK_N, BLOCK_M), gl.float32, LAYOUT)
        for start_n in range(kv_start, kv_end, BLOCK_N):
            next_n = start_n + BLOCK_N + copy_n
            blocks = _load_blocks(blocks_ptr, next_n, kv_end, BLOCK_SIZE)
            async_copy.wait_group(0)
            fence_async_shared()
            tl.debug_barrier()

            # The compiler must not know that this is 0. It would compute every `wgmma`'s addresses
            # before the loop, and run out of registers.
            zero = start_n >> 31
            latents = kv_tiles[0].index(zero)
            k_rope = kv_tiles[1].index(zero)
            q_latent = q_tiles[0].index(zero).permute((1, 0))
            q_rope = q_tiles[1].index(zero).permute((1, 0))
            scores = gl.zeros_like(prob_sums)
            scores = warpgroup_mma(latents, q_latent, scores, use_acc=False, is_async=True)
            scores = warpgroup_mma(k_rope, q_rope, scores, is_async=True)
            scores = warpgroup_mma_wait(0, [scores])

            visible = start_n + offs_n[:, None] <= last_visible[None, :]
            scores = gl.where(visible, scores * qk_scale, float("-inf"))
            new_max = gl.maximum(row_max, gl.max(scores, 0))
            probs = gl.exp2(scores - new_max[None, :])
            rescale = gl.exp2(row_max - new_max)
            row_max = new_max
            prob_sums = prob_sums * rescale[None, :] + probs
            probs_tile.store(probs.to(DTYPE))
            acc *= rescale[None, :]
            fence_async_shared()
            tl.debug_barrier()
            acc = warpgroup_mma(latents.permute((1, 0)), probs_tile, acc, is_async=True)
            acc = warpgroup_mma_wait(0, [acc])

            tl.debug_barrier()  # every warp has read the tiles
            if start_n + BLOCK_N < kv_end:
                _copy_kv_tile(kv_tiles, cache_ptr, blocks, next_n, kv_end, BLOCK_SIZE)

        row_sum = gl.sum(prob_sums, 0)
        if prefix_out_ptr is not None:
            acc, row_max, row_sum = _merge_prefix_partials(
                acc, row_max, row_sum, offs_m, prefix_out_ptr, prefix_lse_ptr, item_ptr, NUM_QUERIES
            )
        store_split_info(split_info_ptr, first_token, split, num_splits, first_partial)
        if num_splits == 1:
            out_ptrs = out_ptr + (first_token * NUM_HEADS + offs_m) * LATENT_DIM
            output = acc * (1.0 / row_sum)[None, :]
            gl.store(out_ptrs[None, :] + offs_d, output.to(DTYPE), mask_m[None, :])
        else:
            partial_index = (first_partial + split) * NUM_QUERIES + offs_m
            partial_ptrs = partials_ptr + partial_index * (LATENT_DIM + PARTIAL_TAIL)
            gl.store(partial_ptrs[None, :] + offs_d, acc, mask_m[None, :])
            gl.store(partial_ptrs + LATENT_DIM + TAIL_ROW_MAX, row_max, mask_m)
            gl.store(partial_ptrs + LATENT_DIM + TAIL_ROW_SUM, row_sum, mask_m)
    if gl.program_id(1) == 0:  # some program must wait, even if the step has no decode row
        pdl_wait(USE_PDL)


@gluon.jit
def _allocate_entries(
    DTYPE: gl.constexpr,
    NUM_ROWS: gl.constexpr,
    LATENT_DIM: gl.constexpr,
    ENTRY_DIM: gl.constexpr,
) -> gl.tuple:
    """For queries or cache entries: the latent parts, and the RoPE parts."""
    LAYOUT: gl.constexpr = tile_layout(16, ENTRY_DIM - LATENT_DIM)
    return (
        gl.allocate_shared_memory(DTYPE, [1, NUM_ROWS, LATENT_DIM], LAYOUT),
        gl.allocate_shared_memory(DTYPE, [1, NUM_ROWS, ENTRY_DIM - LATENT_DIM], LAYOUT),
    )


@gluon.jit
def _load_blocks(
    blocks_ptr: gl.tensor, positions: gl.tensor, kv_end: gl.tensor, BLOCK_SIZE: gl.constexpr
) -> gl.tensor:
    return gl.load(blocks_ptr + positions.to(gl.uint32) // BLOCK_SIZE, positions < kv_end, 0)


@gluon.jit
def _copy_kv_tile(
    parts: gl.tuple,
    cache_ptr: gl.tensor,
    blocks: gl.tensor,  # [BLOCK_N] from `_load_blocks`
    positions: gl.tensor,  # [BLOCK_N]
    kv_end: gl.tensor,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    ENTRY_DIM: gl.constexpr = parts[0].shape[2] + parts[1].shape[2]
    in_block = (positions.to(gl.uint32) % BLOCK_SIZE).to(gl.int32) * ENTRY_DIM
    entry_ptrs = cache_ptr + blocks.to(gl.int64) * (BLOCK_SIZE * ENTRY_DIM) + in_block
    _copy_entries(parts, entry_ptrs, positions < kv_end)


@gluon.jit
def _copy_entries(
    parts: gl.tuple,  # from `_allocate_entries`
    entry_ptrs: gl.tensor,  # [rows] the first element of each
    mask: gl.tensor,  # [rows] the others become 0: unwritten cache may hold NaN
) -> None:
    """Start the copies, as one group."""
    COLUMNS: gl.constexpr = gl.SliceLayout(0, ROW_MAJOR)
    for part in gl.static_range(2):
        offs_d = part * parts[0].shape[2] + gl.arange(0, parts[part].shape[2], COLUMNS)
        async_copy.async_copy_global_to_shared(
            parts[part].index(0),
            entry_ptrs[:, None] + offs_d[None, :],
            mask[:, None],
            cache_modifier=".cg",
        )
    async_copy.commit_group()


@gluon.jit
def _prefetch_entries(
    cache_ptr: gl.tensor,
    blocks_ptr: gl.tensor,
    start_n: gl.tensor,
    kv_end: gl.tensor,
    BLOCK_N: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    ENTRY_DIM: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Prefetch a tile into L2. The thread of its first entry in each block takes that block's."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    positions = start_n + gl.arange(0, WARPGROUP_THREADS, LAYOUT)
    in_block = (positions.to(gl.uint32) % BLOCK_SIZE).to(gl.int32)
    end_n = gl.minimum(start_n + BLOCK_N, kv_end)
    is_first = ((in_block == 0) | (positions == start_n)) & (positions < end_n)
    count = gl.where(is_first, gl.minimum(BLOCK_SIZE - in_block, end_n - positions), 0)
    blocks = _load_blocks(blocks_ptr, positions, end_n, BLOCK_SIZE).to(gl.int64)
    prefetch(cache_ptr + (blocks * BLOCK_SIZE + in_block) * ENTRY_DIM, count * ENTRY_DIM, USE_PDL)


@gluon.jit
def _merge_prefix_partials(
    acc: gl.tensor,  # [LATENT_DIM, BLOCK_M]
    row_max: gl.tensor,  # [BLOCK_M]
    row_sum: gl.tensor,  # [BLOCK_M]
    offs_m: gl.tensor,  # [BLOCK_M] which of the row's NUM_QUERIES each is
    prefix_out_ptr: gl.tensor,
    prefix_lse_ptr: gl.tensor,
    item_ptr: gl.tensor,  # a `DecodeItem`
    NUM_QUERIES: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Continue the online softmax over a row's prefix partials, one at a time."""
    LATENT_DIM: gl.constexpr = acc.shape[0]
    offs_d = gl.arange(0, LATENT_DIM, gl.SliceLayout(1, acc.type.layout))[:, None]
    first_partial = gl.load(item_ptr + DECODE_FIRST_PREFIX_PARTIAL).to(gl.int64)
    for partial in range(gl.load(item_ptr + DECODE_NUM_PREFIX_PARTIALS)):
        index = (first_partial + partial) * NUM_QUERIES + gl.minimum(offs_m, NUM_QUERIES - 1)
        lse = gl.load(prefix_lse_ptr + index)
        output = gl.load((prefix_out_ptr + index * LATENT_DIM)[None, :] + offs_d)
        new_max = gl.maximum(row_max, lse)
        rescale = gl.exp2(row_max - new_max)
        weight = gl.exp2(lse - new_max)
        acc = acc * rescale[None, :] + output.to(gl.float32) * weight[None, :]
        row_sum = row_sum * rescale + weight
        row_max = new_max
    return acc, row_max, row_sum
