"""Which tile of the output a program works on.

A tile multiplies BLOCK_M rows of the input by BLOCK_N rows of the weight. In a grouped GEMM the
input's rows are one expert's pairs (see `moe/grouped_gemm.py`), and tiles are numbered expert after
expert. In a gated layer, half of the weight's rows are gate rows and the other half up rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_DENSE_GROUP_M = gl.constexpr(16)
"""Tiles run down this many tiles of rows first, so that a wave's operands fit in the L2 cache."""


class Problem(NamedTuple):
    """What decides the tiles. Without experts, the pointers are not read."""

    counts_ptr: gl.tensor  # [NUM_EXPERTS] each expert's number of pairs
    pair_ids_ptr: gl.tensor  # [NUM_EXPERTS, num_tokens] each expert's pairs
    num_tokens: gl.tensor


class OutputTile(NamedTuple):
    expert: gl.tensor  # 0 without experts
    start_m: gl.tensor  # among the tokens, or among the expert's pairs
    n_tile: gl.tensor


@gluon.constexpr_function
def count_n_tiles(N: int, GATED: bool, BLOCK_N: int) -> int:
    return -(-N // (BLOCK_N // 2 if GATED else BLOCK_N))


@gluon.jit
def first_weight_rows(
    tile: OutputTile, N: gl.constexpr, GATED: gl.constexpr, BLOCK_N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where each half of the tile starts, among the rows of all experts.

    Rows past the weight's end give outputs that are never stored.
    """
    if GATED:
        first_half = tile.expert * 2 * N + tile.n_tile * (BLOCK_N // 2)
        return first_half, first_half + N
    else:
        first_half = tile.expert * N + tile.n_tile * BLOCK_N
        return first_half, first_half + BLOCK_N // 2


@gluon.jit
def weight_rows(
    tile: OutputTile, offs_n: gl.tensor, N: gl.constexpr, GATED: gl.constexpr, BLOCK_N: gl.constexpr
) -> gl.tensor:
    """The row at each of the tile's `offs_n`, clamped to the expert's last."""
    first_half, second_half = first_weight_rows(tile, N, GATED, BLOCK_N)
    rows = gl.where(offs_n < BLOCK_N // 2, first_half, second_half) + offs_n % (BLOCK_N // 2)
    return gl.minimum(rows, (tile.expert + 1) * (2 * N if GATED else N) - 1)


@gluon.jit
def count_m_tiles(problem: Problem, NUM_EXPERTS: gl.constexpr, BLOCK_M: gl.constexpr) -> gl.tensor:
    """The running sum of the experts' tiles of rows. Without experts it has one element."""
    # Each warp holds the whole vector, so that reducing it needs no barrier.
    SIZE: gl.constexpr = _padded(NUM_EXPERTS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([(SIZE + 31) // 32], [32], [gl.num_warps()], [0])
    if NUM_EXPERTS:
        experts = gl.arange(0, SIZE, LAYOUT)
        counts = gl.load(problem.counts_ptr + experts, experts < NUM_EXPERTS, 0)
        return gl.associative_scan(gl.cdiv(counts, BLOCK_M), 0, _add)
    else:
        return gl.zeros((1,), gl.int32, LAYOUT) + gl.cdiv(problem.num_tokens, BLOCK_M)


@gluon.jit
def find_tile(
    m_tile_ends: gl.tensor,
    index: gl.tensor,
    NUM_N_TILES: gl.constexpr,
    NUM_EXPERTS: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> OutputTile:
    if NUM_EXPERTS:
        m_tile = index // NUM_N_TILES
        is_earlier = m_tile_ends <= m_tile
        m_tile -= gl.max(gl.where(is_earlier, m_tile_ends, 0), 0)
        expert = gl.sum(is_earlier.to(gl.int32), 0)
        return OutputTile(expert, m_tile * BLOCK_M, index % NUM_N_TILES)
    else:
        group_size = _DENSE_GROUP_M * NUM_N_TILES
        first_m_tile = index // group_size * _DENSE_GROUP_M
        height = gl.minimum(gl.max(m_tile_ends, 0) - first_m_tile, _DENSE_GROUP_M)
        m_tile = first_m_tile + index % group_size % height
        return OutputTile(gl.to_tensor(0), m_tile * BLOCK_M, index % group_size // height)


@gluon.jit
def load_output_rows(
    problem: Problem, tile: OutputTile, offs_m: gl.tensor, NUM_EXPERTS: gl.constexpr
) -> gl.tensor:
    """The output's row for each of the tile's `offs_m`, or -1 past the end."""
    offs_m += tile.start_m
    if NUM_EXPERTS:
        count = gl.load(problem.counts_ptr + tile.expert)
        list_ptr = problem.pair_ids_ptr + tile.expert * problem.num_tokens
        return gl.load(list_ptr + offs_m, offs_m < count, -1)
    else:
        return gl.where(offs_m < problem.num_tokens, offs_m, -1)


@gluon.constexpr_function
def _padded(num_experts: int) -> int:
    return 1 << max(num_experts - 1, 0).bit_length()


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b
