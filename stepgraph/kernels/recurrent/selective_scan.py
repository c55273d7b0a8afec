"""Mamba-1's selective scan, for decode and prefill rows in one kernel.

Every element of the state has its own decay, so a chunk is no matrix product, as it is in Mamba-2.
A program keeps its channels' states in registers, and takes the tokens one after another.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.norm_activation import load_optional
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent.calls import ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.fields import (
    CHUNK_FIRST_TOKEN,
    CHUNK_NUM_TOKENS,
    CHUNK_SNAPSHOT,
    NO_ENTRY,
    NUM_DECODE_ROWS,
    NUM_ROWS,
    STATE_CHECKPOINT,
    STATE_ENTRY,
    STATE_FIRST_CHUNK,
    STATE_FIRST_TOKEN,
    STATE_NEW_CHECKPOINT,
    STATE_POSITION,
    STATE_QUERY_LEN,
    STATE_SNAPSHOT,
    STATE_SOURCE,
    count_chunks,
    state_chunk_ptr,
    state_row_ptr,
)
from stepgraph.kernels.recurrent.grids import programs_for_decodes
from stepgraph.kernels.recurrent.time_step import time_step

_TILE_ELEMENTS = 256


def selective_scan(
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    params: ScanParams,
    state: ScanState,
    work: StateWork,
) -> Tensor:
    _, num_channels, state_size = state.checkpoints.shape
    block_n = next_power_of_2(state_size)
    block_c = cdiv(_TILE_ELEMENTS, block_n)
    num_tiles = cdiv(num_channels, block_c)
    output = x.new_empty(x.shape)
    _selective_scan[(num_tiles, programs_for_decodes(work, num_tiles))](
        x_ptr=x,
        dt_ptr=dt,
        B_ptr=B,
        C_ptr=C,
        A_log_ptr=params.A_log,
        dt_bias_ptr=params.dt_bias,
        D_ptr=params.D,
        checkpoints_ptr=state.checkpoints,
        ring_ptr=state.ring,
        ring_dt_ptr=state.ring_floats,
        rows_ptr=work.rows,
        chunks_ptr=work.chunks,
        out_ptr=output,
        dt_min=params.dt_min,
        dt_max=params.dt_max,
        strides=(x.stride(0), dt.stride(0), B.stride(0), C.stride(0)),
        NUM_CHANNELS=num_channels,
        STATE_SIZE=state_size,
        RING_LEN=state.ring.shape[1],
        BLOCK_C=block_c,
        BLOCK_N=block_n,
        num_warps=1,
        **pdl_options(),
    )
    return output


@triton.jit
def _selective_scan(
    # New tokens
    x_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    dt_ptr: tl.tensor,  # like x_ptr
    B_ptr: tl.tensor,  # [num_tokens, STATE_SIZE]
    C_ptr: tl.tensor,  # like B_ptr
    # Weights
    A_log_ptr: tl.tensor,  # [NUM_CHANNELS, STATE_SIZE]
    dt_bias_ptr: tl.tensor,  # [NUM_CHANNELS], or None
    D_ptr: tl.tensor,  # [NUM_CHANNELS], or None
    # State, work lists and result
    checkpoints_ptr: tl.tensor,  # [entries, NUM_CHANNELS, STATE_SIZE]
    ring_ptr: tl.tensor,  # [entries, RING_LEN, NUM_CHANNELS + STATE_SIZE] x, and then B
    ring_dt_ptr: tl.tensor,  # [entries, RING_LEN, NUM_CHANNELS]
    rows_ptr: tl.tensor,  # the row counts, then each `StateRow`
    chunks_ptr: tl.tensor,  # the chunk count, then each `StateChunk`
    out_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    # Scalars
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    strides: tl.tuple,  # of x, dt, B and C, from one token to the next
    # Constants
    NUM_CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    RING_LEN: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,  # STATE_SIZE, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program runs one row through BLOCK_C channels. Grid: (tiles of channels, rows)."""
    ENTRY_SIZE: tl.constexpr = NUM_CHANNELS * STATE_SIZE
    pdl_launch_dependents(USE_PDL)
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    mask_c = channels < NUM_CHANNELS
    mask_n = offs_n < STATE_SIZE
    mask = mask_c & mask_n
    state_ptrs = checkpoints_ptr + channels * STATE_SIZE + offs_n
    A = -tl.exp(tl.load(A_log_ptr + channels * STATE_SIZE + offs_n, mask, 0.0))
    D = load_optional(D_ptr, channels, mask_c, 0.0)
    weights = (A, load_optional(dt_bias_ptr, channels, mask_c, 0.0), D, dt_min, dt_max)
    ptrs = (x_ptr + channels, dt_ptr + channels, B_ptr + offs_n, C_ptr + offs_n, out_ptr + channels)
    num_decodes = tl.load(rows_ptr + NUM_DECODE_ROWS)
    num_rows = tl.load(rows_ptr + NUM_ROWS)
    pdl_wait(USE_PDL)

    for row in range(tl.program_id(1), num_rows, tl.num_programs(1)):
        row_ptr = state_row_ptr(rows_ptr, row)
        entry = tl.load(row_ptr + STATE_ENTRY).to(tl.int64)
        source = tl.load(row_ptr + STATE_SOURCE).to(tl.int64)
        query_len = tl.load(row_ptr + STATE_QUERY_LEN)
        position = tl.load(row_ptr + STATE_POSITION)
        state = tl.load(state_ptrs + source * ENTRY_SIZE, mask & (source != NO_ENTRY), 0.0)

        if row < num_decodes:
            new_checkpoint = tl.load(row_ptr + STATE_NEW_CHECKPOINT)
            snapshot = tl.load(row_ptr + STATE_SNAPSHOT).to(tl.int64)
            for earlier in range(tl.load(row_ptr + STATE_CHECKPOINT), position):
                index = entry * RING_LEN + earlier % RING_LEN
                inputs_ptr = ring_ptr + index * (NUM_CHANNELS + STATE_SIZE)
                x = tl.load(inputs_ptr + channels, mask_c, 0.0).to(tl.float32)
                B = tl.load(inputs_ptr + NUM_CHANNELS + offs_n, mask_n, 0.0).to(tl.float32)
                dt = tl.load(ring_dt_ptr + index * NUM_CHANNELS + channels, mask_c, 0.0)
                state = state * tl.exp(dt * A) + dt * x * B
                if earlier + 1 == new_checkpoint:
                    tl.store(state_ptrs + entry * ENTRY_SIZE, state, mask)
                    tl.store(state_ptrs + snapshot * ENTRY_SIZE, state, mask & (snapshot >= 0))

            first_token = tl.load(row_ptr + STATE_FIRST_TOKEN)
            for offset in range(query_len):
                state, x, dt, B = _advance(
                    state,
                    first_token + offset,
                    ptrs,
                    strides,
                    weights,
                    mask_c,
                    mask_n,
                    NUM_CHANNELS,
                )
                index = entry * RING_LEN + (position + offset) % RING_LEN
                inputs_ptr = ring_ptr + index * (NUM_CHANNELS + STATE_SIZE)
                tl.store(inputs_ptr + channels, x, mask_c)
                tl.store(inputs_ptr + NUM_CHANNELS + offs_n, B, mask_n & (tl.program_id(0) == 0))
                tl.store(ring_dt_ptr + index * NUM_CHANNELS + channels, dt, mask_c)
        else:
            first_chunk = tl.load(row_ptr + STATE_FIRST_CHUNK)
            for chunk in range(first_chunk, first_chunk + count_chunks(position, query_len)):
                chunk_ptr = state_chunk_ptr(chunks_ptr, chunk)
                start = tl.load(chunk_ptr + CHUNK_FIRST_TOKEN)
                end = start + tl.load(chunk_ptr + CHUNK_NUM_TOKENS)
                for token in tl.range(start, end, num_stages=4):
                    state = _advance(
                        state, token, ptrs, strides, weights, mask_c, mask_n, NUM_CHANNELS
                    )[0]
                copy = tl.load(chunk_ptr + CHUNK_SNAPSHOT).to(tl.int64)
                tl.store(state_ptrs + copy * ENTRY_SIZE, state, mask & (copy != NO_ENTRY))
            tl.store(state_ptrs + entry * ENTRY_SIZE, state, mask)


@triton.jit
def _advance(
    state: tl.tensor,  # [BLOCK_C, BLOCK_N]
    token: tl.tensor,
    ptrs: tl.tuple,  # to x, dt, B, C and the output of token 0
    strides: tl.tuple,
    weights: tl.tuple,
    mask_c: tl.tensor,
    mask_n: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Store one token's output. Returns the new state, and the token's x, time step and B."""
    A, dt_bias, D, dt_min, dt_max = weights
    token = tl.cast(token, tl.int64)
    x = tl.load(ptrs[0] + token * strides[0], mask_c, 0.0).to(tl.float32)
    dt = tl.load(ptrs[1] + token * strides[1], mask_c, 0.0).to(tl.float32)
    B = tl.load(ptrs[2] + token * strides[2], mask_n, 0.0).to(tl.float32)
    C = tl.load(ptrs[3] + token * strides[3], mask_n, 0.0).to(tl.float32)
    dt = time_step(dt + dt_bias, dt_min, dt_max)
    state = state * tl.exp(dt * A) + dt * x * B
    tl.store(ptrs[4] + token * NUM_CHANNELS, tl.sum(state * C, 1, keep_dims=True) + D * x, mask_c)
    return state, x, dt, B
