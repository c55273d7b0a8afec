"""Attention over cached latents, each of which is every head's key and, but for its end, value."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    fold,
    for_cache,
    nothing_seen,
    padded_head_size,
)
from stepgraph.kernels.attention.prefill import programs_for_tiles
from stepgraph.kernels.attention.split_kv import (
    merge,
    programs_for_lines,
    room_for_partials,
    store_partial,
)
from stepgraph.kernels.batch import PREFILL_TILE, Batch
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_TEAM = tl.constexpr(16)
"""Heads of one token that a program serves: the fewest that fill a tensor-core tile."""


def attend_absorbed(query: Tensor, rank: int, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """From [tokens, heads, rank + rotated size] to [tokens, heads, rank]."""
    (tokens, heads, size), padded = query.shape, padded_head_size(rank)
    output = query.new_empty((tokens, heads, rank))
    shared = (query, cache, batch.block_table, batch.block_table.stride(0), output, scale * LOG2_E)
    sizes = {"HEADS": heads, "RANK": rank, "PADDED": padded, **pdl_options()}
    cached = {"SIZE": size, "END": padded_head_size(size - rank), "BLOCK_SIZE": cache.shape[3]}

    pairs = batch.width * heads  # a row's tokens lie side by side, as if they were more heads
    partials, merges = room_for_partials(batch, pairs, padded), batch.rows.new_empty((tokens, 2))
    teams = triton.cdiv(pairs, _TEAM.value)
    chosen = tiles.for_latent_decode(len(batch.rows), query.itemsize)
    _attend_latent_decodes[(teams, programs_for_lines(batch, teams))](
        *shared, batch.decode_work, batch.decode_work.stride(0), partials, merges, **sizes,
        **cached, WIDTH=batch.width, KEYS=chosen.keys, num_warps=chosen.warps,
        num_stages=chosen.stages,
    )  # fmt: skip
    group = 4 if len(batch.rows) > 32 and heads % 4 == 0 else 1
    _merge_latents[(len(batch.rows), pairs // group)](
        batch.rows, merges, partials, output, **sizes, WIDTH=batch.width, GROUP=group,
        MERGED=16 // group,
    )  # fmt: skip
    if len(batch.prefill_work) > 1:
        wide = tiles.for_latent_prefill(query.itemsize)
        _attend_latent_prefills[(heads * PREFILL_TILE // wide.queries, programs_for_tiles(batch))](
            *shared, batch.prefill_work, **sizes, **cached, QUERIES=wide.queries, KEYS=wide.keys,
            num_warps=wide.warps, num_stages=wide.stages,
        )  # fmt: skip
    return output


@triton.jit
def _attend_latent_decodes(
    queries: tl.tensor, cache: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    output: tl.tensor, scale: tl.tensor, work: tl.tensor, work_stride: tl.tensor,
    partials: tl.tensor, merges: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr,
    PADDED: tl.constexpr, SIZE: tl.constexpr, END: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one stretch of a context for a team of heads."""
    PAIRS: tl.constexpr = WIDTH * HEADS
    head, dim = tl.program_id(0) * _TEAM + tl.arange(0, _TEAM), tl.arange(0, PADDED)[None, :]
    count = tl.load(work)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        line = work + (1 + index) * work_stride
        token, table = tl.load(line).to(tl.int64), block_table + tl.load(line + 1) * table_stride
        begin, end = tl.load(line + 2), tl.load(line + 3)
        split, splits, first_partial = tl.load(line + 5), tl.load(line + 6), tl.load(line + 7)
        pair, position = token * HEADS + head, tl.full((_TEAM,), 2**30, tl.int32)
        if WIDTH > 1:
            position = tl.load(line + 4) - 1 + head // HEADS
        total, peak, weight = _attend_stretch(
            queries, pair, head < PAIRS, position, cache, table, begin, end, scale, RANK, PADDED,
            SIZE, END, BLOCK_SIZE, KEYS,
        )  # fmt: skip
        tl.store(merges + 2 * token, splits, split == 0)
        tl.store(merges + 2 * token + 1, first_partial, split == 0)
        if splits == 1:
            real = (head < PAIRS)[:, None] & (dim < RANK)
            tl.store(output + pair[:, None] * RANK + dim, total / weight[:, None], real)
        else:
            place = (first_partial + split) * PAIRS + head
            store_partial(partials, place, head < PAIRS, total, peak, weight)


@triton.jit
def _merge_latents(
    rows: tl.tensor, merges: tl.tensor, partials: tl.tensor, output: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, MERGED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program merges a few heads of one row. All of them would be too much for one."""
    pdl_launch_dependents(USE_PDL)
    row, head = rows + 4 * tl.program_id(0), tl.program_id(1) * GROUP
    token, count = tl.load(row + 1).to(tl.int64), tl.load(row + 2)
    decodes = (count >= 1) & (count <= WIDTH)
    pdl_wait(USE_PDL)
    splits = tl.load(merges + 2 * token, decodes, 1)
    first_partial = tl.load(merges + 2 * token + 1, decodes, 0)
    if splits > 1:
        merge(
            partials + (first_partial * (WIDTH * HEADS) + head) * (PADDED + 4), splits,
            output + (token * HEADS + head) * RANK, WIDTH * HEADS, GROUP, GROUP, RANK, PADDED,
            MERGED, 1,
        )  # fmt: skip


@triton.jit
def _attend_latent_prefills(
    queries: tl.tensor, cache: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    output: tl.tensor, scale: tl.tensor, work: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr,
    PADDED: tl.constexpr, SIZE: tl.constexpr, END: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends for a run of a tile's (token, head) pairs: all heads of a few tokens."""
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    skipped, dim = tl.program_id(0) * QUERIES, tl.arange(0, PADDED)[None, :]
    member = skipped + tl.arange(0, QUERIES)
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        line = work + (1 + index) * 4
        pair = tl.load(line).to(tl.int64) * HEADS + member
        count = tl.load(line + 2)
        first = tl.load(line + 3)
        if skipped < count * HEADS:
            real, table = member < count * HEADS, block_table + tl.load(line + 1) * table_stride
            end = first + tl.minimum(count, tl.cdiv(skipped + QUERIES, HEADS))
            total, _, weight = _attend_stretch(
                queries, pair, real, first + member // HEADS, cache, table, 0, end, scale, RANK,
                PADDED, SIZE, END, BLOCK_SIZE, KEYS,
            )  # fmt: skip
            cells = output + pair[:, None] * RANK + dim
            tl.store(cells, total / weight[:, None], real[:, None] & (dim < RANK))


@triton.jit
def _attend_stretch(
    queries: tl.tensor, pair: tl.tensor, real: tl.tensor, position: tl.tensor, cache: tl.tensor,
    table: tl.tensor, begin: tl.tensor, end: tl.tensor, scale: tl.tensor, RANK: tl.constexpr,
    PADDED: tl.constexpr, SIZE: tl.constexpr, END: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The latent and its rotated end are read apart, as their sum is no power of two."""
    dim, end_dim = tl.arange(0, PADDED)[None, :], RANK + tl.arange(0, END)[None, :]
    source = queries + pair[:, None] * SIZE
    query = tl.load(source + dim, real[:, None] & (dim < RANK), 0.0)
    query_end = tl.load(source + end_dim, real[:, None] & (end_dim < SIZE), 0.0)
    query, query_end = for_cache(query, cache), for_cache(query_end, cache)
    total, peak, weight = nothing_seen(pair.shape[0], PADDED)
    for start in range(begin, end, KEYS):
        key_position = start + tl.arange(0, KEYS)
        present = key_position < end
        block = tl.load(table + key_position // BLOCK_SIZE, present, 0).to(tl.int64)
        # Multiplied out, because Triton overrates the alignment of (a + b) * SIZE.
        entry = cache + (block * (BLOCK_SIZE * SIZE) + key_position % BLOCK_SIZE * SIZE)[:, None]
        key = tl.load(entry + dim, present[:, None] & (dim < RANK), 0.0).to(query.dtype)
        key_end = tl.load(entry + end_dim, present[:, None] & (end_dim < SIZE), 0.0).to(query.dtype)
        score = tl.dot(query, tl.trans(key), input_precision="ieee")
        score = tl.dot(query_end, tl.trans(key_end), score, input_precision="ieee") * scale
        visible = (position[:, None] >= key_position[None, :]) & present[None, :]
        total, peak, weight = fold(
            tl.where(visible, score, float("-inf")), key, total, peak, weight
        )
    return total, peak, weight
