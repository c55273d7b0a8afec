"""Low-rank adapters, without sorting: a tile of tokens takes one turn for each adapter in it.

Tiles depend on the layer alone, so a token's result does not depend on its neighbours.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch

_TOKENS, _RANKS, _THREADS = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)
_MOST_SPLITS = 8
_FEW_TOKENS = 256
"""Beyond, tiles are mostly of one prompt, and a program for each turn would mostly be idle."""


def adapt(x: Tensor, y: Tensor, adapters: Adapters, output: Tensor) -> None:
    (slots, parts, rank, inputs), tokens = adapters.down.shape, len(x)
    width, looks_up = 512 // y.itemsize, x.ndim == 1
    splits = 1 if looks_up else min(_MOST_SPLITS, triton.cdiv(inputs, width))
    shrunk = y.new_empty((tokens, splits, parts * rank), dtype=torch.float32)
    tiles = triton.cdiv(tokens, _TOKENS.value)
    turns = min(slots, _TOKENS.value) if tokens <= _FEW_TOKENS else 1
    shared = shrunk, adapters.ranks, adapters.owners, adapters.chosen, tokens, turns
    sizes = {"PARTS": parts, "RANK": rank, "SPLITS": splits, **pdl_options()}
    _shrink[(tiles * turns, parts * triton.cdiv(rank, _RANKS.value), splits)](
        x, adapters.down, *shared, x.stride(0), INPUTS=inputs, WIDTH=width,
        SPAN=triton.cdiv(inputs, splits * width) * width, LOOKS_UP=looks_up, **sizes,
    )  # fmt: skip
    _expand[(tiles * turns, sum(triton.cdiv(size, _THREADS.value) for size in adapters.sizes))](
        y, output, adapters.up, *shared, y.stride(0), output.stride(0), BOUNDS=adapters.bounds,
        IN_PLACE=output is y, num_stages=1, **sizes,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "turns"])
def _shrink(
    x: tl.tensor, down: tl.tensor, shrunk: tl.tensor, ranks: tl.tensor, owners: tl.tensor,
    chosen: tl.tensor, tokens: tl.tensor, turns: tl.tensor, x_stride: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, LOOKS_UP: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of tokens by a few lines of `down`, over one span of inputs."""
    pdl_launch_dependents(USE_PDL)
    token, slots, turn_of = _tile(owners, chosen, tokens, turns)
    part, first, split = (
        tl.program_id(1) % PARTS,
        tl.program_id(1) // PARTS * _RANKS,
        tl.program_id(2),
    )
    line, thread = first + tl.arange(0, _RANKS)[None, :], tl.arange(0, _THREADS)
    for turn in range(tl.program_id(0) % turns, tl.max(turn_of) + 1, turns):
        slot, ours = tl.max(tl.where(turn_of == turn, slots, 0)), (turn_of == turn)[:, None]
        rank = tl.load(ranks + slot * PARTS + part)
        if first < rank:
            lines = down + (slot * PARTS + part).to(tl.int64) * (RANK * INPUTS)
            if LOOKS_UP:
                pdl_wait(USE_PDL)
                ids = tl.load(x + token * x_stride, ours, 0)
                total = tl.load(lines + line * INPUTS + ids, ours & (line < rank), 0.0)
            else:
                SHARE: tl.constexpr = SPAN * _RANKS // _THREADS
                ahead, begin = first + thread % _RANKS, split * SPAN + thread // _RANKS * SHARE
                count = tl.where(ahead < rank, tl.minimum(SHARE, INPUTS - begin), 0)
                prefetch(lines + ahead * INPUTS + begin, count, USE_PDL)
                pdl_wait(USE_PDL)
                total = tl.zeros((_TOKENS, _RANKS), tl.float32)
                for start in range(0, SPAN, WIDTH):
                    column = split * SPAN + start + tl.arange(0, WIDTH)
                    real = column < INPUTS
                    rows = tl.load(
                        x + token * x_stride + column[None, :], ours & real[None, :], 0.0
                    )
                    cells = lines + line * INPUTS + column[:, None]
                    weight = tl.load(cells, (line < rank) & real[:, None], 0.0)
                    total = tl.dot(rows, weight, total, input_precision="ieee")
            cell = ((token * SPLITS + split) * PARTS + part) * RANK + line
            tl.store(shrunk + cell, total, ours & (line < rank))
    if tl.program_id(0) == 0:  # even if no token has an adapter
        pdl_wait(USE_PDL)


@triton.jit(do_not_specialize=["tokens", "turns"])
def _expand(
    y: tl.tensor, output: tl.tensor, up: tl.tensor, shrunk: tl.tensor, ranks: tl.tensor,
    owners: tl.tensor, chosen: tl.tensor, tokens: tl.tensor, turns: tl.tensor, y_stride: tl.tensor,
    output_stride: tl.tensor, BOUNDS: tl.constexpr, IN_PLACE: tl.constexpr, PARTS: tl.constexpr,
    RANK: tl.constexpr, SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program finishes a tile of one part's outputs, for a tile of tokens."""
    pdl_launch_dependents(USE_PDL)
    token, slots, turn_of = _tile(owners, chosen, tokens, turns)
    part, line, real = _lines(BOUNDS, PARTS)
    source, result = y + token * y_stride + line[None, :], output + token * output_stride
    for turn in range(tl.program_id(0) % turns, tl.max(turn_of) + 1, turns):
        slot, ours = tl.max(tl.where(turn_of == turn, slots, 0)), (turn_of == turn)[:, None]
        rank = tl.load(ranks + slot * PARTS + part)
        if rank >= IN_PLACE:
            lines = up + (slot.to(tl.int64) * BOUNDS[PARTS] + line) * RANK
            prefetch(lines, tl.where(real, rank, 0), USE_PDL)
            pdl_wait(USE_PDL)
            total = tl.load(source, ours & real[None, :], 0.0).to(tl.float32)
            for start in range(0, rank, _RANKS):
                column = start + tl.arange(0, _RANKS)
                rows, used = tl.zeros((_TOKENS, _RANKS), tl.float32), column < rank
                for split in tl.static_range(SPLITS):
                    cell = ((token * SPLITS + split) * PARTS + part) * RANK + column[None, :]
                    rows += tl.load(shrunk + cell, ours & used[None, :], 0.0)
                inside = real[None, :] & (column < RANK)[:, None]  # a mask that loads can follow
                weight = tl.load(lines[None, :] + column[:, None], inside, 0.0)
                weight = tl.where(used[:, None], weight, tl.zeros_like(weight))
                total = tl.dot(rows.to(weight.dtype), weight, total, input_precision="ieee")
            tl.store(result + line[None, :], total, ours & real[None, :])
    if tl.program_id(0) % turns == 0:
        if not IN_PLACE:
            pdl_wait(USE_PDL)
            plain = (turn_of < 0)[:, None] & (token < tokens) & real[None, :]
            tl.store(result + line[None, :], tl.load(source, plain), plain)
        elif tl.program_id(1) == 0:
            pdl_wait(USE_PDL)


@triton.jit
def _tile(
    owners: tl.tensor, chosen: tl.tensor, tokens: tl.tensor, turns: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's tokens as a column, their adapters' slots, and their turns or -1."""
    member = tl.arange(0, _TOKENS)
    token = tl.program_id(0) // turns * _TOKENS + member
    owner = tl.load(owners + token, token < tokens, -1)
    slots = tl.load(chosen + owner, owner >= 0, -1)
    leader = tl.min(tl.where(slots[:, None] == slots[None, :], member[None, :], _TOKENS), 1)
    leads = (leader == member) & (slots >= 0)
    earlier = tl.sum((leads[None, :] & (slots[None, :] < slots[:, None])).to(tl.int32), 1)
    return token.to(tl.int64)[:, None], slots, tl.where(slots >= 0, earlier, -1)


@triton.jit
def _lines(BOUNDS: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's part, its lines, and which of them the part has."""
    tile = tl.program_id(1)
    part, begin, end = 0 * tile, 0 * tile, 0 * tile
    for index in tl.static_range(PARTS):
        part = tl.where(tile >= 0, index, part)
        begin = tl.where(tile >= 0, BOUNDS[index] + tile * _THREADS, begin)
        end = tl.where(tile >= 0, BOUNDS[index + 1], end)
        tile -= (BOUNDS[index + 1] - BOUNDS[index] + _THREADS - 1) // _THREADS
    line = begin + tl.arange(0, _THREADS)
    return part, line, line < end
