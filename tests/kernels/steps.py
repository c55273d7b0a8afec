"""Small steps and weights, for kernels and their references to work on."""

import dataclasses

import torch

from stepgraph.kernels import batch as layout
from stepgraph.kernels.batch import Batch, SampleRows, SlotState
from stepgraph.kernels.linear.mxfp4 import pack_codes
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.quantize_reference import MAX_VALUES
from stepgraph.kernels.linear.weight import WEIGHT_CLASSES, Weight, pack_nibbles
from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.step.parallel_drafts_reference import ParallelPlan
from stepgraph.kernels.step.speculation_reference import QueryRange
from tests.engines import DEVICE

# The interpreter's bfloat16 arithmetic is wrong, and it does not say so.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def kernels():
    return find_platform("triton")


def references():
    return find_platform("torch")


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


# (format, group size, has zero points, has an activation order)
QUANTIZATIONS = {
    "float8 by channel": ("fp8", None, False, False),
    "float8 in groups": ("fp8", 32, False, False),
    "int8 by channel": ("int8", None, False, False),
    "int8 with zeros in another order": ("int8", 32, True, True),
    "symmetric 4-bit": ("int4", 64, False, False),
    "4-bit with zeros": ("int4", 32, True, False),
    "4-bit by channel": ("int4", None, True, False),
    "4-bit in another order": ("int4", 32, True, True),
}
MXFP4 = ("mxfp4", 32, False, False)


def random_weight(quantization, dtype, *shape):
    """Random, and scaled so that outputs are as large as inputs.

    `quantization` is None, or a key of `QUANTIZATIONS`, or like one of its values.
    """
    generator, inputs = torch.Generator().manual_seed(sum(shape)), shape[-1]
    values = torch.randn(shape, generator=generator)
    if quantization is None:
        return Weight((values * inputs**-0.5).to(DEVICE, dtype))
    kind, group, has_zeros, ordered = QUANTIZATIONS.get(quantization, quantization)
    groups = (*shape[:-1], -(-inputs // (group or inputs)))
    scales = (0.5 + torch.rand(groups, generator=generator)) * inputs**-0.5
    parts = values.to(torch.float8_e4m3fn), scales
    if kind == "int8":
        parts = (
            torch.randint(-128, 128, shape, generator=generator).char(),
            scales / 74,
            torch.randint(-20, 20, groups, generator=generator).char() if has_zeros else None,
            values[..., 0, :].argsort().int() if ordered else None,
        )
    if kind == "int4":
        parts = (
            pack_nibbles(torch.randint(16, shape, generator=generator)),
            (scales / 6).half(),
            torch.randint(4, 12, groups, generator=generator).byte() if has_zeros else None,
            values[..., 0, :].argsort().int() if ordered else None,
        )
    if kind == "mxfp4":
        exponents = (scales / 3).log2().round() + torch.randint(-2, 1, groups, generator=generator)
        parts = pack_codes(torch.randint(16, shape, generator=generator)), (exponents + 127).byte()
    return WEIGHT_CLASSES[kind](*(x if x is None else x.to(DEVICE) for x in parts))


# (format, the weight's group size, input scheme)
W8A8 = {
    "fp8 by token": ("fp8", None, "token"),
    "fp8 static": ("fp8", None, "static"),
    "fp8 in groups": ("fp8", 32, "group"),
    "fp8 in groups of 128": ("fp8", 128, "group"),
    "fp8 in blocks": ("fp8", 128, "block"),
    "fp8 blocks by token": ("fp8", 128, "token"),
    "int8 by token": ("int8", None, "token"),
    "int8 static": ("int8", None, "static"),
}


def w8a8_projection(name, *shape, **epilogue):
    """Its static scale clamps activations above 3."""
    kind, group, scheme = W8A8[name]
    weight = random_weight((kind, group, False, False), None, *shape)
    if scheme == "block":
        first_rows = torch.arange(shape[-2], device=DEVICE) // 128 * 128
        weight = weight._replace(scales=weight.scales[..., first_rows, :].contiguous())
    scale = floats([3 / MAX_VALUES[kind]]) if scheme == "static" else None
    return Projection(weight, input_scheme=scheme, input_scale=scale, **epilogue)


def relative_errors(got, wanted):
    """Of each row. A value near a tie may round either way, so W8A8 is not compared by element."""
    wanted = wanted.float()
    return (got.float() - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-20)


def reference_weight(weight):
    """The weight for the reference: in float32 unless quantized, so that its result is exact."""
    return weight._replace(data=weight.data.float()) if weight.scales is None else weight


def sample_rows_for(rows, position=3):
    """Row i belongs to slot i."""
    return SampleRows(integers(list(range(rows))), integers([position] * rows))


@dataclasses.dataclass
class Step:
    """Everything that the step operations read and write."""

    state: SlotState
    tokens: torch.Tensor
    batch: Batch
    draws: SampleRows
    last: torch.Tensor
    schedule: torch.Tensor

    def values(self):
        parts = (self, self.state, self.batch, self.draws)
        fields = [pair for part in parts for pair in vars(part).items()]
        return [(name, x.tolist()) for name, x in fields if isinstance(x, torch.Tensor)]


def prepared_step(
    platform,
    rows,
    num_kv_heads=2,
    head_dim=16,
    dtype=torch.float32,
    block_size=16,
    kv_parts=2,
    query_len=1,
):
    """`rows` are (cached tokens, new tokens, tokens still to come). Unused cache holds NaN."""
    generator = torch.Generator().manual_seed(0)
    slots, longest = len(rows) + 3, max(map(sum, rows)) + 1
    max_blocks = -(-longest // block_size)
    row_slots = torch.randperm(slots, generator=generator)[: len(rows)].tolist()
    table = torch.randperm(slots * max_blocks, generator=generator).view(slots, max_blocks)
    history = torch.randint(500, (slots, longest), generator=generator)
    state = SlotState(*map(integers, (history.tolist(), [0] * slots, [0] * slots)))
    cache = torch.full(
        (slots * max_blocks, kv_parts, num_kv_heads, block_size, head_dim), torch.nan
    )
    for slot, row in zip(row_slots, rows, strict=True):
        state.computed[slot], state.length[slot] = row[0], sum(row)
        past = torch.arange(row[0])
        values = torch.randn(row[0], kv_parts, num_kv_heads, head_dim, generator=generator)
        cache[table[slot, past // block_size], :, :, past % block_size] = values

    def stale(*shape):
        """A buffer that still holds an earlier step's values."""
        return torch.full(shape, 7, dtype=torch.int32, device=DEVICE)

    tokens, padded_rows = sum(row[1] for row in rows) + 2, len(rows) + 2
    tokens = padded_rows * query_len if query_len > 1 else tokens
    tiles = (
        0
        if all(row[1] <= query_len for row in rows)
        else tokens // layout.PREFILL_TILE + padded_rows
    )
    decode_work_len = 1 + padded_rows + min(12, layout.target_num_splits(num_kv_heads))
    batch = Batch(
        stale(tokens),
        stale(tokens),
        stale(padded_rows, layout.ROW_FIELDS),
        (integers(table.tolist()),),
        stale(decode_work_len, layout.DECODE_FIELDS + num_kv_heads).zero_(),
        stale(1 + tiles, layout.PREFILL_FIELDS).zero_(),
        (cache.to(DEVICE, dtype),),
        "triton",
        "paged",
    )
    draws = SampleRows(stale(padded_rows * query_len), stale(padded_rows * query_len), query_len)
    scheduled = [[slot, row[1]] for slot, row in zip(row_slots, rows, strict=True)]
    schedule = integers([[len(rows), 0], *scheduled, *[[1, 9]] * 3])
    step = Step(state, stale(tokens), batch, draws, stale(padded_rows), schedule)
    if query_len > 1:
        platform.prepare_spans(schedule, state, QueryRange(), step.tokens, batch, draws)
    else:
        platform.prepare_inputs(schedule, state, step.tokens, batch, draws, step.last)
    return step


def parallel_plan(num_rows, max_drafts):
    """Its buffers still hold an earlier step's values. It has as many slots as rows."""
    slots, positions, indices = (integers([7] * num_rows * max_drafts) for _ in range(3))
    return ParallelPlan(
        schedule=integers([[7, 7]] * (1 + num_rows)),
        starts=integers([7] * num_rows),
        sources=integers([7] * num_rows * 2 * max_drafts),
        sample_rows=SampleRows(slots, positions, max_drafts),
        sample_indices=indices,
    )


def with_room_for_prefixes(batch):
    """As an engine's mixed steps are: they follow a plan of shared prefixes, here an empty one."""
    return dataclasses.replace(
        batch,
        prefix_work=batch.rows.new_zeros((9, layout.PREFIX_ITEM_FIELDS)),
        prefix_rows=batch.rows.new_zeros((len(batch.rows), layout.PREFIX_ROW_FIELDS)),
    )


STEPS = {
    "decode": [(700, 1, 0), (130, 1, 0), (64, 1, 0), (15, 1, 0), (0, 1, 0)],
    "prefill": [(0, 150, 0), (0, 2, 0)],
    "mixed": [(200, 1, 0), (3, 1, 0), (70, 66, 0), (16, 1, 5), (0, 33, 40)],
}
VERIFY_ROWS = [(700, 3, 0), (127, 3, 0), (62, 1, 0), (15, 2, 0), (1, 3, 0)]
"""Rows for a query length of 3. Drafts cross the ends of cache blocks and of KV splits."""
