"""The sequential part of linear attention's prefill: carrying the state from chunk to chunk.

`chunk_matrices.py` has the formulas. Here they are transposed, so that each product's result is the
next one's left operand. The state then stays in registers, and the right operands, which depend on
no earlier chunk, are loaded ahead.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent import tiles
from stepgraph.kernels.recurrent.calls import StateWork
from stepgraph.kernels.recurrent.chunk_matrices import ChunkMatrices, chunk_dot
from stepgraph.kernels.recurrent.fields import (
    CHUNK_SIZE,
    CHUNK_SNAPSHOT,
    NO_ENTRY,
    NUM_DECODE_ROWS,
    NUM_ROWS,
    STATE_ENTRY,
    STATE_FIRST_CHUNK,
    STATE_FIRST_TOKEN,
    STATE_POSITION,
    STATE_QUERY_LEN,
    STATE_SOURCE,
    count_chunks,
    state_chunk_ptr,
    state_row_ptr,
)
from stepgraph.kernels.recurrent.grids import programs_for_prefills
from stepgraph.kernels.recurrent.linear_attention_reference import Heads


def chunk_scan(
    qkv: Tensor,
    matrices: ChunkMatrices,
    D: Tensor | None,
    heads: Heads,
    checkpoints: Tensor,
    work: StateWork,
    output: Tensor,
) -> None:
    """Write the prefill rows' tokens of `output`, their states, and their snapshots."""
    tiling = tiles.for_chunk_scan(heads, qkv.itemsize)
    programs_per_row = heads.num_value_heads * cdiv(heads.value_dim, tiling.block_v)
    _chunk_scan[(programs_per_row, programs_for_prefills(work, programs_per_row))](
        qkv_ptr=qkv,
        scores_ptr=matrices.scores,
        inverse_ptr=matrices.inverse,
        decays_ptr=matrices.decays,
        D_ptr=D,
        checkpoints_ptr=checkpoints,
        rows_ptr=work.rows,
        chunks_ptr=work.chunks,
        out_ptr=output,
        NUM_CHANNELS=qkv.shape[1],
        VALUE_DIM=heads.value_dim,
        VALUE_START=heads.value_start,
        BLOCK_V=tiling.block_v,
        NUM_STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **tiles.head_constants(heads),
        **pdl_options(),
    )


@triton.jit
def _chunk_scan(
    # Inputs
    qkv_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    scores_ptr: tl.tensor,  # these three are the `ChunkMatrices`
    inverse_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    D_ptr: tl.tensor,  # [NUM_HEADS], or None
    # State, work lists and result
    checkpoints_ptr: tl.tensor,  # [entries, NUM_HEADS, VALUE_DIM, KEY_DIM]
    rows_ptr: tl.tensor,  # the row counts, then each `StateRow`
    chunks_ptr: tl.tensor,  # the chunk count, then each `StateChunk`
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, VALUE_DIM]
    # Constants
    NUM_CHANNELS: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_START: tl.constexpr,  # among the channels
    KEY_START: tl.constexpr,
    VALUE_START: tl.constexpr,
    BLOCK_K: tl.constexpr,  # KEY_DIM, padded
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program runs all of one row's chunks through BLOCK_V rows of one head's state.

    Grid: (heads * tiles of values, prefill rows).
    """
    DTYPE: tl.constexpr = qkv_ptr.dtype.element_ty
    NUM_TILES: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    STATE_SIZE: tl.constexpr = NUM_HEADS * VALUE_DIM * KEY_DIM
    head = tl.program_id(0) // NUM_TILES
    offs_t = tl.arange(0, CHUNK_SIZE)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    offs_v = tl.program_id(0) % NUM_TILES * BLOCK_V + tl.arange(0, BLOCK_V)
    mask_k = offs_k < KEY_DIM
    mask_v = (offs_v < VALUE_DIM)[None, :]
    key_columns = head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_DIM + offs_k
    value_columns = head * VALUE_DIM + offs_v[None, :]
    state_offs = (head * VALUE_DIM + offs_v[:, None]) * KEY_DIM + offs_k
    state_mask = (offs_v < VALUE_DIM)[:, None] & mask_k
    # The offsets of a chunk's tiles from its first token's.
    key_offs = offs_t[:, None] * NUM_CHANNELS + key_columns
    value_offs = offs_t[:, None] * NUM_CHANNELS + VALUE_START + value_columns
    matrix_offs = (offs_t[:, None] * NUM_HEADS + head) * CHUNK_SIZE + offs_t[None, :]
    out_offs = offs_t[:, None] * (NUM_HEADS * VALUE_DIM) + value_columns
    D = None if D_ptr is None else tl.load(D_ptr + head)
    first_row = tl.load(rows_ptr + NUM_DECODE_ROWS) + tl.program_id(1)
    num_rows = tl.load(rows_ptr + NUM_ROWS)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)

    for row in range(first_row, num_rows, tl.num_programs(1)):
        row_ptr = state_row_ptr(rows_ptr, row)
        source = tl.load(row_ptr + STATE_SOURCE).to(tl.int64)
        first_token = tl.load(row_ptr + STATE_FIRST_TOKEN)
        query_len = tl.load(row_ptr + STATE_QUERY_LEN)
        position = tl.load(row_ptr + STATE_POSITION)
        first_chunk = tl.load(row_ptr + STATE_FIRST_CHUNK)
        source_ptrs = checkpoints_ptr + source * STATE_SIZE + state_offs
        state = tl.load(source_ptrs, state_mask & (source != NO_ENTRY), 0.0)

        for index in tl.range(count_chunks(position, query_len), num_stages=NUM_STAGES):
            # The same as the `StateChunk` has, but loads that depend on loads pipeline badly.
            boundary = index * CHUNK_SIZE - position % CHUNK_SIZE
            start = tl.maximum(boundary, 0)
            chunk_len = tl.minimum(boundary + CHUNK_SIZE, query_len) - start
            token = (first_token + start).to(tl.int64)
            mask_t = (offs_t < chunk_len)[:, None]
            chunk_qkv_ptr = qkv_ptr + token * NUM_CHANNELS
            q = tl.load(chunk_qkv_ptr + QUERY_START + key_offs, mask_t & mask_k, 0.0)
            k = tl.load(chunk_qkv_ptr + KEY_START + key_offs, mask_t & mask_k, 0.0)
            v = tl.trans(tl.load(chunk_qkv_ptr + value_offs, mask_t & mask_v, 0.0))
            matrix_start = token * (NUM_HEADS * CHUNK_SIZE)
            scores = tl.load(scores_ptr + matrix_start + matrix_offs, mask_t, 0.0)
            decay_ptr = decays_ptr + ((first_chunk + index) * NUM_HEADS + head) * (2 * CHUNK_SIZE)
            from_start = tl.load(decay_ptr + offs_t)
            to_end = tl.load(decay_ptr + CHUNK_SIZE + offs_t)
            chunk_decay = tl.load(decay_ptr + CHUNK_SIZE - 1)
            snapshot = tl.load(state_chunk_ptr(chunks_ptr, first_chunk + index) + CHUNK_SNAPSHOT)

            rounded_state = state.to(DTYPE)
            if inverse_ptr is None:
                updates = v
            else:
                inverse = tl.load(inverse_ptr + matrix_start + matrix_offs, mask_t, 0.0)
                errors = v - chunk_dot(rounded_state, tl.trans(k)) * from_start[None, :]
                updates = chunk_dot(errors.to(DTYPE), tl.trans(inverse))
            output = chunk_dot(rounded_state, tl.trans(q)) * from_start[None, :]
            output = chunk_dot(updates.to(DTYPE), tl.trans(scores), output)
            state = chunk_dot((updates * to_end[None, :]).to(DTYPE), k, state * chunk_decay)

            if D_ptr is not None:
                output += D * v
            out_ptrs = out_ptr + token * (NUM_HEADS * VALUE_DIM) + out_offs
            tl.store(out_ptrs, tl.trans(output.to(DTYPE)), mask_t & mask_v)
            if snapshot != NO_ENTRY:
                snapshot_ptr = checkpoints_ptr + snapshot.to(tl.int64) * STATE_SIZE
                tl.store(snapshot_ptr + state_offs, state, state_mask)

        entry = tl.load(row_ptr + STATE_ENTRY).to(tl.int64)
        tl.store(checkpoints_ptr + entry * STATE_SIZE + state_offs, state, state_mask)
