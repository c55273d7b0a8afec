"""Sampling by the Gumbel-max trick: argmax(logits / temperature + Gumbel noise).

That argmax is distributed as softmax(logits / temperature), so no softmax or cumulative sum is
needed. The noise is a hash of (seed, position, token id): there is no generator state, and a
request's tokens do not depend on its batch. The first kernel takes the argmax of each tile of the
vocabulary, and the second reduces the tiles of each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.host_math import cdiv, next_power_of_2

_BLOCK_SIZE = 2048


def draw(
    logits: Tensor,
    draws: SampleRows,
    temperature: Tensor,
    seed: Tensor,
    cutoff: Tensor | None,
    sampled: Tensor,
    names: Tensor | None = None,
) -> None:
    """Sample a token for each row. `gumbel_reference.draw` is the specification."""
    num_rows, vocab_size = logits.shape
    num_tiles = cdiv(vocab_size, _BLOCK_SIZE)
    tile_max = logits.new_empty((num_rows, num_tiles), dtype=torch.float32)
    tile_argmax = torch.empty_like(tile_max, dtype=torch.int32)
    _gumbel_argmax_tile[(num_rows, num_tiles)](
        logits_ptr=logits,
        slots_ptr=draws.slots,
        positions_ptr=draws.positions,
        temperature_ptr=temperature,
        seed_ptr=seed,
        cutoff_ptr=cutoff,
        token_ids_ptr=names,
        tile_max_ptr=tile_max,
        tile_argmax_ptr=tile_argmax,
        logits_stride=logits.stride(0),
        VOCAB_SIZE=vocab_size,
        BLOCK_SIZE=_BLOCK_SIZE,
    )
    _reduce_tile_argmax[(num_rows,)](
        tile_max_ptr=tile_max,
        tile_argmax_ptr=tile_argmax,
        slots_ptr=draws.slots,
        sampled_ptr=sampled,
        NUM_TILES=num_tiles,
        PADDED_TILES=next_power_of_2(num_tiles),
        num_warps=1,
    )


@triton.jit
def _gumbel_argmax_tile(
    # Inputs
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    slots_ptr: tl.tensor,  # [rows] -1 skips the row
    positions_ptr: tl.tensor,  # [rows] position of the token to sample
    temperature_ptr: tl.tensor,  # [slots] 0 is greedy
    seed_ptr: tl.tensor,  # [slots, 2] low and high word
    cutoff_ptr: tl.tensor,  # [rows] lowest logit that top-k, top-p and min-p keep; or None
    token_ids_ptr: tl.tensor,  # [VOCAB_SIZE] token id of each column; None if they are equal
    # Outputs
    tile_max_ptr: tl.tensor,  # [rows, tiles] highest noisy logit
    tile_argmax_ptr: tl.tensor,  # [rows, tiles] its token id
    # Strides
    logits_stride: tl.tensor,
    # Constants
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program adds noise to one tile of one row and takes its argmax. Grid: (rows, tiles).

    A tile that holds NaN or +inf reports a maximum of +inf, which fails its row.
    """
    row = tl.program_id(0)
    tile = tl.program_id(1)
    slot = tl.load(slots_ptr + row)
    if slot >= 0:
        offs = tile * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        logit_ptrs = logits_ptr + row.to(tl.int64) * logits_stride + offs
        logits = tl.load(logit_ptrs, offs < VOCAB_SIZE, float("-inf")).to(tl.float32)
        logits = tl.where(logits < float("inf"), logits, float("inf"))  # NaN becomes +inf
        temperature = tl.load(temperature_ptr + slot)
        needs_noise = temperature > 0
        if cutoff_ptr is not None:
            logits = tl.where(logits < tl.load(cutoff_ptr + row), float("-inf"), logits)
            needs_noise &= tl.max(logits) > float("-inf")  # the cutoff empties most tiles
        if needs_noise:
            seed_low = tl.load(seed_ptr + 2 * slot)
            seed_high = tl.load(seed_ptr + 2 * slot + 1)
            position = tl.load(positions_ptr + row)
            token_ids = _column_to_token_id(token_ids_ptr, offs, VOCAB_SIZE)
            noise = _gumbel_noise(seed_low, seed_high, position, token_ids)
            # Same argmax as logits / T + noise. Only scaling down keeps an extreme T finite.
            logits = logits * (1 / tl.maximum(temperature, 1.0))
            logits += noise * tl.minimum(temperature, 1.0)
        tile_max, index = tl.max(logits, 0, return_indices=True)
        tl.store(tile_max_ptr + row * tl.num_programs(1) + tile, tile_max)
        token_id = _column_to_token_id(token_ids_ptr, tile * BLOCK_SIZE + index, VOCAB_SIZE)
        tl.store(tile_argmax_ptr + row * tl.num_programs(1) + tile, token_id)


@triton.jit
def _column_to_token_id(
    token_ids_ptr: tl.tensor, columns: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """The two differ when the logits cover only part of the vocabulary, as a drafter's may."""
    if token_ids_ptr is not None:
        columns = tl.load(token_ids_ptr + columns, columns < VOCAB_SIZE, 0)
    return columns


@triton.jit
def _reduce_tile_argmax(
    # Inputs
    tile_max_ptr: tl.tensor,  # [rows, NUM_TILES] highest noisy logit
    tile_argmax_ptr: tl.tensor,  # [rows, NUM_TILES] its token id
    slots_ptr: tl.tensor,  # [rows] -1 skips the row
    # Outputs
    sampled_ptr: tl.tensor,  # [rows]
    # Constants
    NUM_TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,  # NUM_TILES rounded up to a power of two
) -> None:
    """One program takes the argmax over one row's tiles. Grid: (rows,).

    Ties go to the lowest token id. A row whose maximum is not finite samples -1.
    """
    row = tl.program_id(0)
    tiles = tl.arange(0, PADDED_TILES)
    if tl.load(slots_ptr + row) >= 0:
        tile_max = tl.load(tile_max_ptr + row * NUM_TILES + tiles, tiles < NUM_TILES, float("-inf"))
        argmax = tl.load(tile_argmax_ptr + row * NUM_TILES + tiles, tiles < NUM_TILES, 0x7FFFFFFF)
        row_max = tl.max(tile_max)
        token_id = tl.min(tl.where(tile_max == row_max, argmax, 0x7FFFFFFF))
        tl.store(sampled_ptr + row, tl.where(tl.abs(row_max) < float("inf"), token_id, -1))


@triton.jit
def _gumbel_noise(
    seed_low: tl.tensor, seed_high: tl.tensor, position: tl.tensor, token_ids: tl.tensor
) -> tl.tensor:
    """-log(-log(1 - u)), where u is uniform in (0, 1) and hashed from the arguments."""
    seed_low = seed_low.to(tl.uint32)
    seed_high = seed_high.to(tl.uint32)
    position = position.to(tl.uint32)
    inner_key = _hash32(_hash32(_hash32(seed_low + 0x3C6EF372) ^ position) + seed_high)
    outer_key = _hash32(_hash32(_hash32(seed_high + 0x510E527F) + position) ^ seed_low)
    low_bits = _hash32(token_ids.to(tl.uint32) * 0x2545F491 + inner_key)
    high_bits = _hash32(low_bits ^ outer_key)
    # The largest noise comes from u near 0, where floats are dense. Two words resolve 2^-62.
    fraction = ((low_bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    u = tl.minimum(((high_bits & 0x7FFFFFFF).to(tl.float32) + fraction) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p, so a small u takes the Taylor series of -log(1 - u).
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -_fast_log(tl.where(u < 1 / 32, series, -_fast_log(1 - u)))


@triton.jit
def _fast_log(x: tl.tensor) -> tl.tensor:
    """The hardware's approximate log: one instruction, accurate to 2^-22. `tl.log` takes many."""
    if INTERPRETED:  # the interpreter cannot run inline PTX
        return tl.log(x)
    else:
        log2 = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
        return log2 * 0.6931471805599453


@triton.jit
def _hash32(word: tl.tensor) -> tl.tensor:
    """An avalanching bijection of 32-bit words."""
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)
