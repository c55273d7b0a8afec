"""Causal attention over the paged cache."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.decode import attend_decodes
from stepgraph.kernels.attention.online_softmax import as_cached, block_of
from stepgraph.kernels.attention.paged_reference import NO_ROTATION, Rotation
from stepgraph.kernels.attention.prefill import attend_prefills
from stepgraph.kernels.attention.rope import load_heads, turn_at, turned
from stepgraph.kernels.attention.verify import attend_spans
from stepgraph.kernels.batch import Batch, Scoring
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    output = _for_decodes(batch)(query, None, None, NO_ROTATION, cache, batch, scoring)
    if len(batch.prefill_work) > 1:
        attend_prefills(query, cache, batch, scoring, output)
    return output


def write_cache(key: Tensor, value: Tensor, cache: Tensor, batch: Batch) -> None:
    rotate_and_store(key, key, value, NO_ROTATION, cache, batch)


def store_and_attend(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, cache: Tensor, batch: Batch,
    scoring: Scoring,
) -> Tensor:  # fmt: skip
    if len(batch.prefill_work) == 1:  # no row of a decode step reads what another one writes
        return _for_decodes(batch)(query, key, value, rotation, cache, batch, scoring)
    query = rotate_and_store(query, key, value, rotation, cache, batch)
    return attend(query, cache, batch, scoring)


def _for_decodes(batch: Batch) -> Callable[..., Tensor]:
    return attend_decodes if batch.width == 1 else attend_spans


def rotate_and_store(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, cache: Tensor, batch: Batch
) -> Tensor:
    """Returns the rotated query."""
    (tokens, heads, head_size), kv_heads = query.shape, key.shape[1]
    rotated = query if rotation.table is None else query.new_empty(query.shape)
    _rotate_and_store[(tokens,)](
        query, key, value, *rotation, batch.positions, batch.owners, batch.block_table, rotated,
        cache, batch.block_table.stride(0),
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        HEADS=heads, KV_HEADS=kv_heads, BLOCK_SIZE=cache.shape[3], HEAD=head_size,
        PADDED_HEADS=triton.next_power_of_2(heads), PADDED_KV=triton.next_power_of_2(kv_heads),
        PADDED=triton.next_power_of_2(head_size), **pdl_options(),
    )  # fmt: skip
    return rotated


@triton.jit
def _rotate_and_store(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor, positions: tl.tensor,
    owners: tl.tensor, block_table: tl.tensor, rotated: tl.tensor, cache: tl.tensor,
    table_stride: tl.tensor,
    query_stride: tl.tensor, query_head_stride: tl.tensor, key_stride: tl.tensor,
    key_head_stride: tl.tensor, value_stride: tl.tensor, value_head_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV: tl.constexpr, PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program rotates one token's queries and keys, and stores its keys and values."""
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD
    ROTATES: tl.constexpr = table is not None
    NORMS: tl.constexpr = key_gain is not None
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    block = block_of(tl.load(owners + token), position, block_table, table_stride, BLOCK_SIZE)
    head, dim = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    kv_head = tl.arange(0, PADDED_KV)[:, None]
    query_dim, kv_dim = dim + 0 * head, dim + 0 * kv_head
    query_turn = turn_at(table, position, query_gain, query_dim, HEAD)
    key_turn = turn_at(table, position, key_gain, kv_dim, HEAD)
    pdl_wait(USE_PDL)

    stored = (kv_head < tl.where(block >= 0, KV_HEADS, 0)) & (dim < HEAD)
    value = tl.load(values + token * value_stride + kv_head * value_head_stride + dim, stored)
    key_starts = keys + token * key_stride + kv_head * key_head_stride
    key = load_heads(key_starts, stored, kv_dim, HEAD, ROTATES)
    if ROTATES:
        real = (head < HEADS) & (dim < HEAD)
        starts = queries + token * query_stride + head * query_head_stride
        query = turned(
            load_heads(starts, real, query_dim, HEAD, True), query_turn, eps, HEAD, True, NORMS
        )
        tl.store(rotated + (token * HEADS + head) * HEAD + dim, query, real)
    cell = cache + block * (2 * PLANE) + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD + dim
    tl.store(cell, as_cached(turned(key, key_turn, eps, HEAD, ROTATES, NORMS), cache), stored)
    tl.store(cell + PLANE, as_cached(value, cache), stored)
