"""Which query tile a persistent program works on in each wave.

A *query tile* is up to 128 (token, head) pairs of one KV head, so the heads of a GQA group share
each read of the keys. A `PrefixItem` is one tile for each KV head, and a `PrefillItem` is one for
each query head. The prefix items' tiles come first.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.batch import PREFILL_TILE
from stepgraph.kernels.step.fields import (
    PREFILL_FIRST_POSITION,
    PREFILL_FIRST_TOKEN,
    PREFILL_NUM_TOKENS,
    PREFILL_SLOT,
    PREFILL_STRIDE,
    PREFIX_FIRST_MEMBER,
    PREFIX_KV_END,
    PREFIX_KV_START,
    PREFIX_NUM_MEMBERS,
    PREFIX_PARTIAL,
    PREFIX_ROW_MEMBER,
    PREFIX_ROW_STRIDE,
    PREFIX_SLOT,
    PREFIX_STRIDE,
)

BLOCK_M = gl.constexpr(PREFILL_TILE)


class Work(NamedTuple):
    """A step's work lists."""

    prefill_ptr: gl.tensor  # the item count, then each `PrefillItem`
    prefix_ptr: gl.tensor  # the item count, then each `PrefixItem`
    prefix_rows_ptr: gl.tensor  # each `PrefixRow`
    num_prefix_tiles: gl.tensor
    num_tiles: gl.tensor  # of both lists


class QueryTile(NamedTuple):
    """Queries are counted through their item's [tokens, heads of the group]."""

    start_m: gl.tensor
    end_m: gl.tensor  # of the item. The tile is empty if this is not above `start_m`
    first: gl.tensor  # a prefill item's first token, or a prefix item's first member
    first_position: gl.tensor  # of the item's first token. A prefix item's are past its keys
    partial: gl.tensor  # see `PrefixItem`; -1 for a prefill item
    kv_head: gl.tensor
    slot: gl.tensor
    kv_start: gl.tensor  # the keys that any of its queries sees
    kv_end: gl.tensor


@gluon.jit
def count_waves(work: Work) -> gl.tensor:
    return gl.cdiv(work.num_tiles, gl.num_programs(0))


@gluon.jit
def load_tile(
    work: Work,
    wave: gl.tensor,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    QUERY_LEN: gl.constexpr,  # tokens in each decode row
    WINDOW: gl.constexpr,
) -> QueryTile:
    """Items are listed heaviest first. Every other wave runs backwards, which evens the SMs out."""
    GROUP_SIZE: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    program = gl.program_id(0)
    num_programs = gl.num_programs(0)
    index = wave * num_programs + gl.where(wave % 2 == 0, program, num_programs - 1 - program)
    kv_head = index % NUM_KV_HEADS
    start_m = 0
    if index < work.num_prefix_tiles:
        item_ptr = work.prefix_ptr + (1 + index // NUM_KV_HEADS) * PREFIX_STRIDE
        end_m = gl.load(item_ptr + PREFIX_NUM_MEMBERS) * (QUERY_LEN * GROUP_SIZE)
        first = gl.load(item_ptr + PREFIX_FIRST_MEMBER)
        partial = gl.load(item_ptr + PREFIX_PARTIAL)
        slot = gl.load(item_ptr + PREFIX_SLOT)
        kv_start = gl.load(item_ptr + PREFIX_KV_START)
        kv_end = gl.load(item_ptr + PREFIX_KV_END)
        first_position = kv_end
    else:
        exists = index < work.num_tiles
        index -= work.num_prefix_tiles
        item_ptr = work.prefill_ptr + (1 + index // NUM_HEADS) * PREFILL_STRIDE
        num_tokens = gl.load(item_ptr + PREFILL_NUM_TOKENS, exists, 0)
        first = gl.load(item_ptr + PREFILL_FIRST_TOKEN, exists, 0)
        first_position = gl.load(item_ptr + PREFILL_FIRST_POSITION, exists, 0)
        slot = gl.load(item_ptr + PREFILL_SLOT, exists, 0)
        partial = -1
        start_m = (GROUP_SIZE - 1 - index // NUM_KV_HEADS % GROUP_SIZE) * BLOCK_M
        end_m = num_tokens * GROUP_SIZE
        kv_start = 0
        if WINDOW:  # blocks before the window may have been freed, so they must not be read
            kv_start = gl.maximum(first_position + start_m // GROUP_SIZE + 1 - WINDOW, 0)
        kv_end = first_position + gl.minimum(num_tokens, gl.cdiv(start_m + BLOCK_M, GROUP_SIZE))
    return QueryTile(
        start_m, end_m, first, first_position, partial, kv_head, slot, kv_start, kv_end
    )


@gluon.jit
def load_member_rows(
    work: Work, tile: QueryTile, offs_m: gl.tensor, NUM_QUERIES: gl.constexpr
) -> gl.tensor:
    """The step's row for each query of a prefix item. A row has NUM_QUERIES for each KV head."""
    member = tile.first + offs_m // NUM_QUERIES
    member_ptrs = work.prefix_rows_ptr + member * PREFIX_ROW_STRIDE + PREFIX_ROW_MEMBER
    return gl.load(member_ptrs, offs_m < tile.end_m, 0)
