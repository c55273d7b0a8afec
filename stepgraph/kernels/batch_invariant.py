"""Products and attention in which a token's bits do not depend on the step that holds it.

No sum is split. Products always run on tensor cores, from the first input to the last, and one
attention kernel serves prompts and decoding, over the same tiles of keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.attention.online_softmax import (
    LOG2_E,
    capped,
    fold,
    for_cache,
    nothing_seen,
    padded_head_size,
)
from stepgraph.kernels.attention.paged import rotate_and_store
from stepgraph.kernels.attention.paged_reference import Rotation
from stepgraph.kernels.batch import Batch, Scoring
from stepgraph.kernels.linear.gemm import by_dot
from stepgraph.kernels.linear.norm_activation import add_and_normalize
from stepgraph.kernels.linear.projection import in_order
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    if norm:
        _, x = add_and_normalize(x[None], None, None, norm)
    return by_dot(in_order(x, projection), projection, tiles.for_unsplit_product(x, projection))[0]


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    stream, normed = add_and_normalize(project(x, None, into)[None], None, residual, norm)
    return stream, project(normed, None, onward) if onward else normed


def store_and_attend(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, cache: Tensor, batch: Batch,
    scoring: Scoring,
) -> Tensor:  # fmt: skip
    query = rotate_and_store(query, key, value, rotation, cache, batch)
    (tokens, heads, head_size), (_, _, kv_heads, block_size, _) = query.shape, cache.shape
    padded, queries = padded_head_size(head_size), triton.next_power_of_2(heads // kv_heads)
    chosen = tiles.for_unsplit_attention(heads, padded * query.element_size())
    output = query.new_empty(query.shape)
    _attend_tokens[(tokens * kv_heads,)](
        query, cache, batch.block_table, batch.owners, batch.positions, output, tokens,
        scoring.scale * LOG2_E, *query.stride()[:2], batch.block_table.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, BLOCK_SIZE=block_size, HEAD=head_size, PADDED=padded,
        WINDOW=scoring.window, CAP=scoring.cap * LOG2_E, QUERIES=max(16, queries), KEYS=chosen.keys,
        num_warps=chosen.warps, num_stages=chosen.stages, **pdl_options(),
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _attend_tokens(
    queries: tl.tensor, cache: tl.tensor, block_table: tl.tensor, owners: tl.tensor,
    positions: tl.tensor, output: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, table_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one KV head's whole context, for a run of one row's tokens.

    Runs start with a row and at multiples of their length. Other tokens' programs end at once.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    RUN: tl.constexpr = QUERIES // SHARING
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD
    start, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    owner, first = tl.load(owners + start), tl.load(positions + start)
    before = tl.load(owners + start - 1, start > 0, -1)
    if (owner >= 0) & ((before != owner) | (first % RUN == 0)):
        member, dim = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
        token, position = start + member // SHARING, first + member // SHARING
        real = tl.load(owners + token, (token < tokens) & (position // RUN == first // RUN), -1)
        real = real == owner
        end, begin = tl.max(tl.where(real, position, 0)) + 1, 0
        if WINDOW:
            begin = tl.maximum(first + 1 - WINDOW, 0)  # earlier blocks may be gone
        table, head_cache = block_table + owner * table_stride, cache + kv_head * BLOCK_SIZE * HEAD
        token, head = token.to(tl.int64)[:, None], (kv_head * SHARING + member % SHARING)[:, None]
        pdl_wait(USE_PDL)
        pdl_launch_dependents(USE_PDL)

        wanted = real[:, None] & (dim < HEAD)
        query = tl.load(queries + token * token_stride + head * head_stride + dim, wanted, 0.0)
        query = for_cache(query, cache)
        total, peak, weight = nothing_seen(QUERIES, PADDED)
        for tile in range(begin // KEYS * KEYS, end, KEYS):  # one that it cannot see changes no bit
            key_position = tile + tl.arange(0, KEYS)
            present = (key_position >= begin) & (key_position < end)
            block = tl.load(table + key_position // BLOCK_SIZE, present, 0).to(tl.int64)
            offset = block * (2 * PLANE) + key_position % BLOCK_SIZE * HEAD
            address, stored = head_cache + offset[:, None] + dim, present[:, None] & (dim < HEAD)
            key = tl.load(address, stored, 0.0).to(query.dtype)
            value = tl.load(address + PLANE, stored, 0.0).to(query.dtype)
            score = capped(tl.dot(query, tl.trans(key), input_precision="ieee") * scale, CAP)
            distance = position[:, None] - key_position[None, :]
            visible = distance >= 0
            if WINDOW:
                visible &= distance < WINDOW
            score = tl.where(visible, score, float("-inf"))
            total, peak, weight = fold(score, value, total, peak, weight)
        weight = tl.where(real, weight, 1.0)
        tl.store(output + (token * HEADS + head) * HEAD + dim, total / weight[:, None], wanted)
    if tl.program_id(0) == 0:  # even if the step is all padding
        pdl_wait(USE_PDL)
