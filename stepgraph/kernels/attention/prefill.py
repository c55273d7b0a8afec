"""Causal attention for rows of several tokens."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    attend_stretch,
    nothing_seen,
    padded_head_size,
)
from stepgraph.kernels.batch import PREFILL_TILE, Batch, Scoring
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_SPARE_TILES = 16
"""Each row ends in a partial tile. Past this many of them, programs take several tiles."""


def programs_for_tiles(batch: Batch) -> int:
    return min(len(batch.prefill_work) - 1, len(batch.positions) // PREFILL_TILE + _SPARE_TILES)


def attend_prefills(
    query: Tensor, cache: Tensor, batch: Batch, scoring: Scoring, output: Tensor
) -> None:
    _, heads, head_size = query.shape
    _, _, kv_heads, block_size, _ = cache.shape
    padded = padded_head_size(head_size)
    chosen = tiles.for_prefill(padded * query.element_size(), query.element_size())
    _attend_prefills[(heads * (PREFILL_TILE // chosen.queries), programs_for_tiles(batch))](
        query, cache, batch.block_table, batch.prefill_work, output, scoring.scale * LOG2_E,
        query.stride(0), query.stride(1), batch.block_table.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, BLOCK_SIZE=block_size, HEAD=head_size, PADDED=padded,
        WINDOW=scoring.window, CAP=scoring.cap * LOG2_E, QUERIES=chosen.queries, KEYS=chosen.keys,
        num_warps=chosen.warps, num_stages=chosen.stages, **pdl_options(),
    )  # fmt: skip


@triton.jit
def _attend_prefills(
    queries: tl.tensor, cache: tl.tensor, block_table: tl.tensor, work: tl.tensor,
    output: tl.tensor, scale: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, table_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends for one head of a tile of queries, or of a part if heads are wide."""
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    head, skipped = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * QUERIES
    head_cache = cache + head // (HEADS // KV_HEADS) * BLOCK_SIZE * HEAD
    member, dim = tl.arange(0, QUERIES), tl.arange(0, PADDED)
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        line = work + (1 + index) * 4
        token = (tl.load(line) + skipped + member).to(tl.int64)
        table = block_table + tl.load(line + 1) * table_stride
        count = tl.minimum(tl.load(line + 2) - skipped, QUERIES)
        first = tl.load(line + 3) + skipped
        if count > 0:
            real = (member < count)[:, None] & (dim < HEAD)[None, :]
            source = queries + token[:, None] * token_stride + head * head_stride + dim[None, :]
            query, position = tl.load(source, real, 0.0), first + member
            total, peak, weight = nothing_seen(QUERIES, PADDED)
            if WINDOW:
                masked_from = tl.maximum(first + 1 - WINDOW, 0)  # earlier blocks may be gone
            else:
                masked_from = first // KEYS * KEYS
                total, peak, weight = attend_stretch(
                    query, position, total, peak, weight, head_cache, table, 0, masked_from, scale,
                    KV_HEADS, BLOCK_SIZE, HEAD, WINDOW, CAP, KEYS, False,
                )  # fmt: skip
            total, peak, weight = attend_stretch(
                query, position, total, peak, weight, head_cache, table, masked_from,
                first + count, scale, KV_HEADS, BLOCK_SIZE, HEAD, WINDOW, CAP, KEYS, True,
            )  # fmt: skip
            weight = tl.where(member < count, weight, 1.0)
            result = output + (token[:, None] * HEADS + head) * HEAD + dim[None, :]
            tl.store(result, total / weight[:, None], real)
