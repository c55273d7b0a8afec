"""The fields of the schedule, the rows and the work items, as offsets for Triton kernels.

`batch.py` declares and describes them. They are repeated here because a kernel can read a global
only if it is a `tl.constexpr`, and `batch.py` must import without Triton.
"""

import triton
import triton.language as tl

from stepgraph.kernels.batch import (
    DecodeItem,
    PrefillItem,
    PrefixItem,
    PrefixRow,
    Row,
    ScheduleEntry,
)

SCHEDULE_SLOT = tl.constexpr(ScheduleEntry._fields.index("slot"))
SCHEDULE_QUERY_LEN = tl.constexpr(ScheduleEntry._fields.index("query_len"))
SCHEDULE_STRIDE = tl.constexpr(len(ScheduleEntry._fields))

ROW_SLOT = tl.constexpr(Row._fields.index("slot"))
ROW_FIRST_TOKEN = tl.constexpr(Row._fields.index("first_token"))
ROW_QUERY_LEN = tl.constexpr(Row._fields.index("query_len"))
ROW_SEQ_LEN = tl.constexpr(Row._fields.index("seq_len"))
ROW_STRIDE = tl.constexpr(len(Row._fields))

DECODE_FIRST_TOKEN = tl.constexpr(DecodeItem._fields.index("first_token"))
DECODE_SLOT = tl.constexpr(DecodeItem._fields.index("slot"))
DECODE_KV_START = tl.constexpr(DecodeItem._fields.index("kv_start"))
DECODE_KV_END = tl.constexpr(DecodeItem._fields.index("kv_end"))
DECODE_SEQ_LEN = tl.constexpr(DecodeItem._fields.index("seq_len"))
DECODE_SPLIT = tl.constexpr(DecodeItem._fields.index("split"))
DECODE_NUM_SPLITS = tl.constexpr(DecodeItem._fields.index("num_splits"))
DECODE_FIRST_PARTIAL = tl.constexpr(DecodeItem._fields.index("first_partial"))
DECODE_FIRST_PREFIX_PARTIAL = tl.constexpr(DecodeItem._fields.index("first_prefix_partial"))
DECODE_NUM_PREFIX_PARTIALS = tl.constexpr(DecodeItem._fields.index("num_prefix_partials"))
DECODE_COUNTERS = tl.constexpr(len(DecodeItem._fields))
"""Where a work item's arrival counters start. There is one for each KV head."""

PREFILL_FIRST_TOKEN = tl.constexpr(PrefillItem._fields.index("first_token"))
PREFILL_SLOT = tl.constexpr(PrefillItem._fields.index("slot"))
PREFILL_NUM_TOKENS = tl.constexpr(PrefillItem._fields.index("num_tokens"))
PREFILL_FIRST_POSITION = tl.constexpr(PrefillItem._fields.index("first_position"))
PREFILL_STRIDE = tl.constexpr(len(PrefillItem._fields))

PREFIX_SLOT = tl.constexpr(PrefixItem._fields.index("slot"))
PREFIX_KV_START = tl.constexpr(PrefixItem._fields.index("kv_start"))
PREFIX_KV_END = tl.constexpr(PrefixItem._fields.index("kv_end"))
PREFIX_FIRST_MEMBER = tl.constexpr(PrefixItem._fields.index("first_member"))
PREFIX_NUM_MEMBERS = tl.constexpr(PrefixItem._fields.index("num_members"))
PREFIX_PARTIAL = tl.constexpr(PrefixItem._fields.index("partial"))
PREFIX_STRIDE = tl.constexpr(len(PrefixItem._fields))

PREFIX_ROW_SHARED_LEN = tl.constexpr(PrefixRow._fields.index("shared_len"))
PREFIX_ROW_FIRST_PARTIAL = tl.constexpr(PrefixRow._fields.index("first_partial"))
PREFIX_ROW_NUM_PARTIALS = tl.constexpr(PrefixRow._fields.index("num_partials"))
PREFIX_ROW_MEMBER = tl.constexpr(PrefixRow._fields.index("member"))
PREFIX_ROW_STRIDE = tl.constexpr(len(PrefixRow._fields))


@triton.jit
def schedule_field(schedule_ptr: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A pointer to a field of a row's `ScheduleEntry`. Entries follow a header of their size."""
    return schedule_ptr + (SCHEDULE_STRIDE + FIELD) + row * SCHEDULE_STRIDE
