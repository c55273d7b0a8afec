"""Steps made by hand, for kernels and their twins to work on."""

import dataclasses

import torch

from stepgraph.kernels import batch as layout
from stepgraph.kernels.batch import Batch, Draws, SlotState
from stepgraph.kernels.platforms import find_platform
from tests.engines import DEVICE

# The interpreter's bfloat16 arithmetic is wrong, and it does not say so.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def kernels():
    return find_platform("triton")


def twins():
    return find_platform("torch")


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def draws_for(rows, position=3):
    """Row i belongs to slot i."""
    return Draws(integers(list(range(rows))), integers([position] * rows))


@dataclasses.dataclass
class Step:
    state: SlotState
    tokens: torch.Tensor
    batch: Batch
    draws: Draws
    last: torch.Tensor


def prepared_step(platform, rows, kv_heads=2, head_size=16, dtype=torch.float32, block_size=16):
    """`rows` are (cached tokens, new tokens, tokens still to come). Unused cache holds NaN."""
    generator = torch.Generator().manual_seed(0)
    slots, longest = len(rows) + 3, max(map(sum, rows)) + 1
    columns = -(-longest // block_size)
    owners = torch.randperm(slots, generator=generator)[: len(rows)].tolist()
    table = torch.randperm(slots * columns, generator=generator).view(slots, columns)
    history = torch.randint(500, (slots, longest), generator=generator)
    state = SlotState(*map(integers, (history.tolist(), [0] * slots, [0] * slots, table.tolist())))
    cache = torch.full((slots * columns, 2, kv_heads, block_size, head_size), torch.nan)
    for slot, row in zip(owners, rows, strict=True):
        state.computed[slot], state.length[slot] = row[0], sum(row)
        past = torch.arange(row[0])
        values = torch.randn(row[0], 2, kv_heads, head_size, generator=generator)
        cache[table[slot, past // block_size], :, :, past % block_size] = values

    def stale(*shape):
        return torch.full(shape, 7, dtype=torch.int32, device=DEVICE)

    tokens, padded_rows = sum(row[1] for row in rows) + 2, len(rows) + 2
    tiles = 0 if all(row[1] == 1 for row in rows) else tokens // 64 + padded_rows
    lines = 1 + padded_rows + min(12, layout.split_target(kv_heads))
    batch = Batch(
        stale(tokens), stale(tokens), stale(padded_rows, 4), state.block_table,
        stale(lines, layout.DECODE_FIELDS + kv_heads).zero_(), stale(1 + tiles, 4).zero_(),
        (cache.to(DEVICE, dtype),), "triton", "paged",
    )  # fmt: skip
    draws = Draws(stale(padded_rows), stale(padded_rows))
    step = Step(state, stale(tokens), batch, draws, stale(padded_rows))
    scheduled = [[slot, row[1]] for slot, row in zip(owners, rows, strict=True)]
    schedule = integers([[len(rows), 0], *scheduled, *[[1, 9]] * 3])
    platform.prepare_inputs(schedule, state, step.tokens, batch, draws, step.last)
    return step


STEPS = {
    "decode": [(700, 1, 0), (130, 1, 0), (64, 1, 0), (15, 1, 0), (0, 1, 0)],
    "prefill": [(0, 150, 0), (0, 2, 0)],
    "mixed": [(200, 1, 0), (3, 1, 0), (70, 66, 0), (16, 1, 5), (0, 33, 40)],
}
