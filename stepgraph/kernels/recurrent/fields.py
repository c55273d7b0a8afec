"""The columns that `work.py` declares, as offsets for Triton kernels."""

import triton
import triton.language as tl

from stepgraph.kernels.recurrent import work
from stepgraph.kernels.recurrent.work import SlotEntries, StateChunk, StateRow

CHUNK_SIZE = tl.constexpr(work.CHUNK_SIZE)
MAX_SNAPSHOTS = tl.constexpr(work.MAX_SNAPSHOTS)
NO_ENTRY = tl.constexpr(work.NO_ENTRY)

SLOT_ENTRY = tl.constexpr(SlotEntries._fields.index("entry"))
SLOT_SOURCE = tl.constexpr(SlotEntries._fields.index("source"))
SLOT_PREFILL_LEN = tl.constexpr(SlotEntries._fields.index("prefill_len"))
SLOT_SNAPSHOTS = tl.constexpr(len(SlotEntries._fields))
SLOT_STRIDE = tl.constexpr(work.SLOT_FIELDS)

NUM_DECODE_ROWS = tl.constexpr(0)
NUM_ROWS = tl.constexpr(1)
STATE_ENTRY = tl.constexpr(StateRow._fields.index("entry"))
STATE_SOURCE = tl.constexpr(StateRow._fields.index("source"))
STATE_FIRST_TOKEN = tl.constexpr(StateRow._fields.index("first_token"))
STATE_QUERY_LEN = tl.constexpr(StateRow._fields.index("query_len"))
STATE_POSITION = tl.constexpr(StateRow._fields.index("position"))
STATE_CHECKPOINT = tl.constexpr(StateRow._fields.index("checkpoint"))
STATE_NEW_CHECKPOINT = tl.constexpr(StateRow._fields.index("new_checkpoint"))
STATE_SNAPSHOT = tl.constexpr(StateRow._fields.index("snapshot"))
STATE_FIRST_CHUNK = tl.constexpr(StateRow._fields.index("first_chunk"))
STATE_STRIDE = tl.constexpr(work.STATE_ROW_FIELDS)

CHUNK_ROW = tl.constexpr(StateChunk._fields.index("row"))
CHUNK_FIRST_TOKEN = tl.constexpr(StateChunk._fields.index("first_token"))
CHUNK_NUM_TOKENS = tl.constexpr(StateChunk._fields.index("num_tokens"))
CHUNK_SNAPSHOT = tl.constexpr(StateChunk._fields.index("snapshot"))
CHUNK_STRIDE = tl.constexpr(work.STATE_CHUNK_FIELDS)


@triton.jit
def state_row_ptr(rows_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    return rows_ptr + (1 + row) * STATE_STRIDE


@triton.jit
def state_chunk_ptr(chunks_ptr: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return chunks_ptr + (1 + chunk) * CHUNK_STRIDE


@triton.jit
def count_chunks(position: tl.tensor, query_len: tl.tensor) -> tl.tensor:
    return tl.cdiv(position % CHUNK_SIZE + query_len, CHUNK_SIZE)
