"""The causal convolution: one kernel for a step's decode rows, and one for its prefill rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent.calls import Conv, StateWork
from stepgraph.kernels.recurrent.conv_steps import (
    copy_ring,
    finish_conv,
    l2_normalize,
    load_conv_weights,
    load_earlier_inputs,
    store_inputs,
    sum_earlier_taps,
)
from stepgraph.kernels.recurrent.fields import (
    CHUNK_FIRST_TOKEN,
    CHUNK_NUM_TOKENS,
    CHUNK_ROW,
    CHUNK_SIZE,
    CHUNK_SNAPSHOT,
    NO_ENTRY,
    NUM_DECODE_ROWS,
    STATE_ENTRY,
    STATE_FIRST_CHUNK,
    STATE_FIRST_TOKEN,
    STATE_POSITION,
    STATE_QUERY_LEN,
    STATE_SNAPSHOT,
    STATE_SOURCE,
    state_chunk_ptr,
    state_row_ptr,
)
from stepgraph.kernels.recurrent.grids import programs_for_chunks, programs_for_decodes

_DECODE_CHANNELS = 512
_PREFILL_CHANNELS = 128
_PREFILL_TOKENS = 16


def causal_conv(x: Tensor, conv: Conv, work: StateWork) -> Tensor:
    output = x.new_empty(x.shape)
    if not work.is_decode_step:
        conv_prefill(x, conv, work, output)
    num_tiles = cdiv(x.shape[1], _DECODE_CHANNELS)
    _conv_decode[(num_tiles, programs_for_decodes(work, num_tiles))](
        rows_ptr=work.rows,
        out_ptr=output,
        BLOCK_T=next_power_of_2(work.decode_query_len(len(x))),
        BLOCK_C=_DECODE_CHANNELS,
        **conv_arguments(x, conv),
        **pdl_options(),
    )
    return output


def conv_prefill(
    x: Tensor,
    conv: Conv,
    work: StateWork,
    output: Tensor,
    num_key_heads: int = 0,
    key_dim: int = _PREFILL_CHANNELS,
) -> None:
    """Write the prefill rows' tokens of `output`.

    With `num_key_heads`, the channels start with gated delta net's queries and keys.
    """
    block_c = next_power_of_2(key_dim)
    num_tiles = 2 * num_key_heads + cdiv(x.shape[1] - 2 * num_key_heads * key_dim, block_c)
    _conv_prefill[(num_tiles, programs_for_chunks(work, num_tiles))](
        rows_ptr=work.rows,
        chunks_ptr=work.chunks,
        out_ptr=output,
        NUM_KEY_HEADS=num_key_heads,
        KEY_DIM=key_dim,
        BLOCK_EARLIER=next_power_of_2(conv.weight.shape[2]),
        BLOCK_C=block_c,
        BLOCK_T=_PREFILL_TOKENS,
        num_stages=1,
        **conv_arguments(x, conv),
        **pdl_options(),
    )


def conv_arguments(x: Tensor, conv: Conv) -> dict[str, Any]:
    """Those that every kernel with a convolution takes."""
    return {
        "x_ptr": x,
        "weight_ptr": conv.weight,
        "bias_ptr": conv.bias,
        "conv_ring_ptr": conv.ring,
        "x_stride": x.stride(0),
        "NUM_CHANNELS": x.shape[1],
        "KERNEL_SIZE": conv.weight.shape[2],
        "CONV_RING_LEN": conv.ring.shape[1],
        "ACTIVATION": conv.activation,
    }


@triton.jit
def _conv_decode(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    weight_ptr: tl.tensor,  # [NUM_CHANNELS, KERNEL_SIZE]
    bias_ptr: tl.tensor,  # [NUM_CHANNELS], or None
    conv_ring_ptr: tl.tensor,  # [entries, CONV_RING_LEN, NUM_CHANNELS]
    rows_ptr: tl.tensor,  # the row counts, then each `StateRow`
    out_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    # Strides
    x_stride: tl.tensor,
    # Constants
    NUM_CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    CONV_RING_LEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_T: tl.constexpr,  # the query length, padded
    BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program convolves BLOCK_C channels of one row. Grid: (tiles of channels, decode rows)."""
    ENTRY_SIZE: tl.constexpr = CONV_RING_LEN * NUM_CHANNELS
    pdl_launch_dependents(USE_PDL)
    offs_t = tl.arange(0, BLOCK_T)[:, None]
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    mask_c = channels < NUM_CHANNELS
    weights = load_conv_weights(weight_ptr, bias_ptr, channels, mask_c, KERNEL_SIZE)
    for row in range(tl.program_id(1), tl.load(rows_ptr + NUM_DECODE_ROWS), tl.num_programs(1)):
        row_ptr = state_row_ptr(rows_ptr, row)
        ring_ptr = conv_ring_ptr + tl.load(row_ptr + STATE_ENTRY).to(tl.int64) * ENTRY_SIZE
        first_token = tl.load(row_ptr + STATE_FIRST_TOKEN).to(tl.int64)
        query_len = tl.load(row_ptr + STATE_QUERY_LEN)
        position = tl.load(row_ptr + STATE_POSITION)
        snapshot = tl.load(row_ptr + STATE_SNAPSHOT).to(tl.int64)
        if snapshot != NO_ENTRY:
            snapshot_ptr = conv_ring_ptr + snapshot * ENTRY_SIZE
            copy_ring(ring_ptr, snapshot_ptr, channels, mask_c, NUM_CHANNELS, CONV_RING_LEN)
        acc = sum_earlier_taps(
            weights, ring_ptr, position, offs_t, channels, mask_c, NUM_CHANNELS, CONV_RING_LEN
        )
        pdl_wait(USE_PDL)

        mask = (offs_t < query_len) & mask_c
        x_ptrs = x_ptr + first_token * x_stride + channels
        y, inputs = finish_conv(acc, weights, x_ptrs, x_stride, offs_t, mask, BLOCK_T, ACTIVATION)
        tl.store(out_ptr + (first_token + offs_t) * NUM_CHANNELS + channels, y, mask)
        store_inputs(
            ring_ptr, position + offs_t, inputs, channels, mask, NUM_CHANNELS, CONV_RING_LEN
        )
    pdl_wait(USE_PDL)


@triton.jit
def _conv_prefill(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    weight_ptr: tl.tensor,  # [NUM_CHANNELS, KERNEL_SIZE]
    bias_ptr: tl.tensor,  # [NUM_CHANNELS], or None
    conv_ring_ptr: tl.tensor,  # [entries, CONV_RING_LEN, NUM_CHANNELS]
    rows_ptr: tl.tensor,  # the row counts, then each `StateRow`
    chunks_ptr: tl.tensor,  # the chunk count, then each `StateChunk`
    out_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    # Strides
    x_stride: tl.tensor,
    # Constants
    NUM_CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    CONV_RING_LEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,  # of queries and of keys, which are normalized; or 0
    KEY_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,  # tokens at a time
    BLOCK_EARLIER: tl.constexpr,  # at least KERNEL_SIZE - 1
    BLOCK_C: tl.constexpr,  # a tile of channels is one query head, one key head, or this many
    USE_PDL: tl.constexpr,
) -> None:
    """One program convolves one tile of channels for CHUNK_SIZE tokens of one row.

    Its tokens count from the row's start, unlike its chunk's. So only a row's first program reads
    the ring, and that one can also write it. Grid: (tiles of channels, chunks).
    """
    ENTRY_SIZE: tl.constexpr = CONV_RING_LEN * NUM_CHANNELS
    pdl_launch_dependents(USE_PDL)
    tile = tl.program_id(0)
    is_head = tile < 2 * NUM_KEY_HEADS
    num_heads_before = tl.minimum(tile, 2 * NUM_KEY_HEADS)
    offs_c = tl.arange(0, BLOCK_C)[None, :]
    channels = num_heads_before * KEY_DIM + (tile - num_heads_before) * BLOCK_C + offs_c
    mask_c = (channels < NUM_CHANNELS) & (offs_c < tl.where(is_head, KEY_DIM, BLOCK_C))
    weights = load_conv_weights(weight_ptr, bias_ptr, channels, mask_c, KERNEL_SIZE)
    num_chunks = tl.load(chunks_ptr)
    pdl_wait(USE_PDL)

    for chunk in range(tl.program_id(1), num_chunks, tl.num_programs(1)):
        chunk_ptr = state_chunk_ptr(chunks_ptr, chunk)
        row_ptr = state_row_ptr(rows_ptr, tl.load(chunk_ptr + CHUNK_ROW))
        source_ptr = conv_ring_ptr + tl.load(row_ptr + STATE_SOURCE).to(tl.int64) * ENTRY_SIZE
        first_token = tl.load(row_ptr + STATE_FIRST_TOKEN)
        query_len = tl.load(row_ptr + STATE_QUERY_LEN)
        position = tl.load(row_ptr + STATE_POSITION)
        index = chunk - tl.load(row_ptr + STATE_FIRST_CHUNK)
        row_x_ptr = x_ptr + first_token.to(tl.int64) * x_stride

        for start in range(
            index * CHUNK_SIZE, tl.minimum((index + 1) * CHUNK_SIZE, query_len), BLOCK_T
        ):
            offs_t = start + tl.arange(0, BLOCK_T)[:, None]
            acc = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
            if start < KERNEL_SIZE - 1:
                acc = sum_earlier_taps(
                    weights,
                    source_ptr,
                    position,
                    offs_t,
                    channels,
                    mask_c,
                    NUM_CHANNELS,
                    CONV_RING_LEN,
                )
            in_row = (offs_t < query_len) & mask_c
            y = finish_conv(
                acc,
                weights,
                row_x_ptr + channels,
                x_stride,
                offs_t,
                in_row,
                KERNEL_SIZE,
                ACTIVATION,
            )[0]
            if is_head:
                y = l2_normalize(y) * tl.where(tile < NUM_KEY_HEADS, KEY_DIM**-0.5, 1.0)
            tl.store(
                out_ptr + (first_token + offs_t).to(tl.int64) * NUM_CHANNELS + channels, y, in_row
            )

        # First the chunk's snapshot, and then, in the row's first program, the row's own entry.
        entry = tl.load(chunk_ptr + CHUNK_SNAPSHOT)
        end = tl.load(chunk_ptr + CHUNK_FIRST_TOKEN) + tl.load(chunk_ptr + CHUNK_NUM_TOKENS)
        end -= first_token
        for _ in tl.static_range(2):
            if entry != NO_ENTRY:
                lag = 1 + tl.arange(0, BLOCK_EARLIER)[:, None]
                mask = (lag < KERNEL_SIZE) & mask_c
                last_t = end - lag
                last_ptrs = row_x_ptr + last_t.to(tl.int64) * x_stride + channels
                inputs = tl.load(last_ptrs, mask & (last_t >= 0), 0.0) + load_earlier_inputs(
                    source_ptr, position, last_t, channels, mask, NUM_CHANNELS, CONV_RING_LEN
                )
                tl.debug_barrier()  # every thread must have read the ring
                ring_ptr = conv_ring_ptr + entry.to(tl.int64) * ENTRY_SIZE
                store_inputs(
                    ring_ptr, position + last_t, inputs, channels, mask, NUM_CHANNELS, CONV_RING_LEN
                )
            entry = tl.where(index == 0, tl.load(row_ptr + STATE_ENTRY), NO_ENTRY)
            end = query_len
