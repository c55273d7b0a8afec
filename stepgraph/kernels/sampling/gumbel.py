"""Drawing a token by the Gumbel-max trick, with noise that is a pure function of its key."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.pdl import INTERPRETED

_TILE = 2048


def draw(
    logits: Tensor,
    draws: Draws,
    temperature: Tensor,
    seed: Tensor,
    cutoff: Tensor | None,
    sampled: Tensor,
    names: Tensor | None = None,
) -> None:
    rows, vocab_size = logits.shape
    tiles = triton.cdiv(vocab_size, _TILE)
    scores = logits.new_empty((rows, tiles), dtype=torch.float32)
    tokens = torch.empty_like(scores, dtype=torch.int32)
    _draw_in_tile[(rows, tiles)](
        logits, draws.slots, draws.positions, temperature, seed, cutoff, names, scores, tokens,
        logits.stride(0), VOCAB=vocab_size, TILE=_TILE,
    )  # fmt: skip
    _pick_winner[(rows,)](
        scores, tokens, draws.slots, sampled,
        TILES=tiles, PADDED=triton.next_power_of_2(tiles), num_warps=1,
    )  # fmt: skip


@triton.jit
def _draw_in_tile(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, temperature: tl.tensor,
    seed: tl.tensor, cutoff: tl.tensor, names: tl.tensor, best_scores: tl.tensor,
    best_tokens: tl.tensor, row_stride: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program finds the winner of one tile of one row. A broken tile reports +inf."""
    row, tile = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot >= 0:
        ids = tile * TILE + tl.arange(0, TILE)
        score = tl.load(logits + row.to(tl.int64) * row_stride + ids, ids < VOCAB, float("-inf"))
        score = score.to(tl.float32)
        score = tl.where(score < float("inf"), score, float("inf"))
        heat = tl.load(temperature + slot)
        noisy = heat > 0
        if cutoff is not None:
            score = tl.where(score < tl.load(cutoff + row), float("-inf"), score)
            noisy &= tl.max(score) > float("-inf")  # truncation empties most tiles
        if noisy:
            low, high = tl.load(seed + 2 * slot), tl.load(seed + 2 * slot + 1)
            noise = _gumbel_noise(low, high, tl.load(positions + row), _named(names, ids, VOCAB))
            score = score * (1 / tl.maximum(heat, 1.0)) + noise * tl.minimum(heat, 1.0)
        best, index = tl.max(score, 0, return_indices=True)
        tl.store(best_scores + row * tl.num_programs(1) + tile, best)
        token = _named(names, tile * TILE + index, VOCAB)
        tl.store(best_tokens + row * tl.num_programs(1) + tile, token)


@triton.jit
def _named(names: tl.tensor, columns: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    if names is not None:
        columns = tl.load(names + columns, columns < VOCAB, 0)
    return columns


@triton.jit
def _pick_winner(
    scores: tl.tensor, tokens: tl.tensor, slots: tl.tensor, sampled: tl.tensor,
    TILES: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes the best of one row's tiles."""
    row, tile = tl.program_id(0), tl.arange(0, PADDED)
    if tl.load(slots + row) >= 0:
        score = tl.load(scores + row * TILES + tile, tile < TILES, float("-inf"))
        token = tl.load(tokens + row * TILES + tile, tile < TILES, 0x7FFFFFFF)
        best = tl.max(score)
        winner = tl.min(tl.where(score == best, token, 0x7FFFFFFF))
        tl.store(sampled + row, tl.where(tl.abs(best) < float("inf"), winner, -1))


@triton.jit
def _gumbel_noise(
    low: tl.tensor, high: tl.tensor, position: tl.tensor, ids: tl.tensor
) -> tl.tensor:
    low, high, position = low.to(tl.uint32), high.to(tl.uint32), position.to(tl.uint32)
    inner_key = _mix(_mix(_mix(low + 0x3C6EF372) ^ position) + high)
    outer_key = _mix(_mix(_mix(high + 0x510E527F) + position) ^ low)
    fine = _mix(ids.to(tl.uint32) * 0x2545F491 + inner_key)
    coarse = _mix(fine ^ outer_key)
    fraction = ((fine & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    u = tl.minimum(((coarse & 0x7FFFFFFF).to(tl.float32) + fraction) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))  # -log1p(-u), which Triton lacks
    return -_log(tl.where(u < 1 / 32, series, -_log(1 - u)))


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 2^-22, where `tl.log` takes many. The interpreter lacks it."""
    if INTERPRETED:
        return tl.log(x)
    else:
        log2 = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
        return log2 * 0.6931471805599453


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)
