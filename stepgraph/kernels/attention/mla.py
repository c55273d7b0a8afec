"""Multi-head latent attention: storing the latents, and the products before and after attending."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.mla_absorbed import attend_absorbed
from stepgraph.kernels.attention.mla_reference import Latent
from stepgraph.kernels.attention.online_softmax import as_cached, block_of, padded_head_size
from stepgraph.kernels.attention.rope import turn_at
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.linear.norm_activation import load_or, standardized
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def attend_latents(
    query: Tensor, compressed: Tensor, latent: Latent, cache: Tensor, batch: Batch, scale: float
) -> Tensor:
    to_keys, to_values = latent.by_head(query)
    (heads, plain, rank), rotated = to_keys.shape, latent.table.shape[1]
    absorbed = query.new_empty((len(query), heads, rank + rotated))
    _rotate_and_store_latent[(len(query),)](
        query[..., plain:], compressed, latent.gain, latent.eps, latent.table, batch.positions,
        batch.owners, batch.block_table, absorbed, cache, batch.block_table.stride(0),
        *query.stride()[:2], compressed.stride(0), HEADS=heads, RANK=rank, ROTATED=rotated,
        INTERLEAVED=latent.interleaved, BLOCK_SIZE=cache.shape[3],
        PADDED_HEADS=triton.next_power_of_2(heads), PADDED_RANK=triton.next_power_of_2(rank),
        PADDED_ROTATED=triton.next_power_of_2(rotated), **pdl_options(),
    )  # fmt: skip
    _project_each_head(query, to_keys.mT, absorbed)
    mixed = attend_absorbed(absorbed, rank, cache, batch, scale)
    output = query.new_empty((len(query), *to_values.shape[:2]))
    _project_each_head(mixed, to_values, output)
    return output


def _project_each_head(x: Tensor, weight: Tensor, output: Tensor) -> None:
    """`weight` is [heads, outputs, inputs]. `x` and `output` may be wider than it."""
    (heads, outputs, inputs), tokens = weight.shape, len(x)
    padded = padded_head_size(inputs)
    height, room = (16, 2**14) if tokens <= 32 or x.itemsize > 2 else (64, 2**15)
    lines = min(128, max(16, room // (padded * x.itemsize)))
    _multiply_heads[(triton.cdiv(tokens, height) * triton.cdiv(outputs, lines), heads)](
        x, weight, output, tokens, *x.stride()[:2], *weight.stride(), *output.stride()[:2],
        OUTPUTS=outputs, INPUTS=inputs, PADDED=padded, TOKENS=height, LINES=lines, **pdl_options(),
    )  # fmt: skip


@triton.jit
def _rotate_and_store_latent(
    queries: tl.tensor, compressed: tl.tensor, gain: tl.tensor, eps: tl.tensor, table: tl.tensor,
    positions: tl.tensor, owners: tl.tensor, block_table: tl.tensor, absorbed: tl.tensor,
    cache: tl.tensor, table_stride: tl.tensor, query_stride: tl.tensor, head_stride: tl.tensor,
    compressed_stride: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr, ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_SIZE: tl.constexpr, PADDED_HEADS: tl.constexpr,
    PADDED_RANK: tl.constexpr, PADDED_ROTATED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program stores one token's cache entry, and rotates the ends of its queries."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    block = block_of(tl.load(owners + token), position, block_table, table_stride, BLOCK_SIZE)
    column, dim = tl.arange(0, PADDED_RANK), tl.arange(0, PADDED_ROTATED)[None, :]
    gains = load_or(gain, column, column < RANK, 1.0)
    cos, sin = turn_at(table, position, None, dim, ROTATED)
    own, partner = dim, (dim + ROTATED // 2) % ROTATED
    if INTERLEAVED:
        own = dim % (ROTATED // 2) * 2 + dim // (ROTATED // 2) % 2
        partner = own ^ 1
    pdl_wait(USE_PDL)

    source, head = compressed + token * compressed_stride, tl.arange(0, PADDED_HEADS)[:, None]
    starts = queries + token * query_stride + head * head_stride
    real, stored = (head < HEADS) & (dim < ROTATED), (dim < ROTATED) & (block >= 0)
    x = tl.load(source + column, column < RANK, 0.0)
    query = tl.load(starts + own, real) * cos + tl.load(starts + partner, real) * sin
    key = (
        tl.load(source + RANK + own, stored) * cos + tl.load(source + RANK + partner, stored) * sin
    )
    normed = standardized(x, column < RANK, eps, RANK, "rms") * gains
    entry = cache + (block * BLOCK_SIZE + position % BLOCK_SIZE) * (RANK + ROTATED)
    tl.store(entry + column, as_cached(normed, cache), (column < RANK) & (block >= 0))
    tl.store(entry + RANK + dim, as_cached(key, cache), stored)
    tl.store(absorbed + (token * HEADS + head) * (RANK + ROTATED) + RANK + dim, query, real)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads(
    x: tl.tensor, weight: tl.tensor, output: tl.tensor, tokens: tl.tensor,
    x_stride: tl.tensor, x_head_stride: tl.tensor, weight_head_stride: tl.tensor,
    line_stride: tl.tensor, column_stride: tl.tensor, output_stride: tl.tensor,
    output_head_stride: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    PADDED: tl.constexpr, TOKENS: tl.constexpr, LINES: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of tokens by a few whole lines of one head's weight."""
    TILES: tl.constexpr = (OUTPUTS + LINES - 1) // LINES
    pdl_launch_dependents(USE_PDL)
    head, column = tl.program_id(1), tl.arange(0, PADDED)
    line = tl.program_id(0) % TILES * LINES + tl.arange(0, LINES)[None, :]
    cells = (
        weight + head * weight_head_stride + line * line_stride + column[:, None] * column_stride
    )
    lines = tl.load(cells, (line < OUTPUTS) & (column < INPUTS)[:, None], 0.0)
    pdl_wait(USE_PDL)
    token = (tl.program_id(0) // TILES * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    cells = x + token * x_stride + head * x_head_stride + column[None, :]
    rows = tl.load(cells, (token < tokens) & (column < INPUTS)[None, :], 0.0)
    cells = output + token * output_stride + head * output_head_stride + line
    y = tl.dot(rows, lines, input_precision="ieee")
    tl.store(cells, y, (token < tokens) & (line < OUTPUTS))
