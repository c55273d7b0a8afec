"""The write-back into the streams, fused with the projection that gives the next coefficients.

The projection has few outputs and many inputs, so it uses split-K. Each program leaves a *partial
result* for each of its tokens: its columns' part of the logits, and then their sum of squares.
`read.py` adds those up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.hyper_connections import tiles
from stepgraph.kernels.hyper_connections.reference import StreamWrite
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def write_streams(streams: Tensor, write: StreamWrite) -> Tensor:
    written, _ = write_and_project(streams, write, None)
    return written


def write_and_project(
    streams: Tensor, write: StreamWrite | None, fn: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The streams after any `write`, and the partial results [num_tokens, num_splits, block_n]."""
    num_tokens, num_streams, hidden_size = streams.shape
    config = tiles.for_write(num_tokens, streams.itemsize)
    num_splits = cdiv(hidden_size, config.block_k * config.tiles_per_split)
    num_logits = 0 if fn is None else len(fn)
    block_n = max(16, next_power_of_2(num_logits + 1))
    written = streams if write is None else torch.empty_like(streams)
    partials = streams.new_empty((num_tokens, num_splits, block_n), dtype=torch.float32)
    _write_streams[(num_splits, cdiv(num_tokens, config.block_m))](
        streams_ptr=streams,
        output_ptr=None if write is None else write.output,
        mix_ptr=None if write is None else write.mix,
        fn_ptr=fn,
        written_ptr=written,
        partials_ptr=partials,
        num_tokens=num_tokens,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        NUM_LOGITS=num_logits,
        BLOCK_M=config.block_m,
        BLOCK_N=block_n,
        BLOCK_K=config.block_k,
        TILES_PER_SPLIT=config.tiles_per_split,
        NUM_STAGES=config.num_stages,
        num_warps=config.num_warps,
        **pdl_options(),
    )
    return written, partials


@triton.jit(do_not_specialize=["num_tokens"])
def _write_streams(
    # Pointers
    streams_ptr: tl.tensor,  # [num_tokens, NUM_STREAMS, HIDDEN_SIZE]
    output_ptr: tl.tensor,  # [num_tokens, HIDDEN_SIZE] the sublayer's; None to write nothing
    mix_ptr: tl.tensor,  # [num_tokens, 1 + NUM_STREAMS, NUM_STREAMS] post, then the rows of comb
    fn_ptr: tl.tensor,  # [NUM_LOGITS, NUM_STREAMS, HIDDEN_SIZE]; None to project nothing
    written_ptr: tl.tensor,  # like streams_ptr
    partials_ptr: tl.tensor,  # [num_tokens, splits, BLOCK_N]
    # Scalars
    num_tokens: tl.tensor,
    # Constants
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # tokens in a tile
    BLOCK_N: tl.constexpr,  # NUM_LOGITS + 1, padded
    BLOCK_K: tl.constexpr,  # columns of each stream in a tile
    TILES_PER_SPLIT: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program writes and projects some columns of all the streams, for BLOCK_M tokens.

    Grid: (splits, token tiles). Each stream is a tile of its own in a tuple, so that mixing the
    streams moves no value between threads.
    """
    DTYPE: tl.constexpr = streams_ptr.dtype.element_ty
    MIX_SIZE: tl.constexpr = (1 + NUM_STREAMS) * NUM_STREAMS
    SPLIT_K: tl.constexpr = TILES_PER_SPLIT * BLOCK_K
    pdl_launch_dependents(USE_PDL)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    mask_m = token < num_tokens
    split_start = tl.program_id(0) * SPLIT_K
    if fn_ptr is not None and TILES_PER_SPLIT == 1:
        weights = _load_weights(
            fn_ptr, split_start, DTYPE, NUM_STREAMS, HIDDEN_SIZE, NUM_LOGITS, BLOCK_N, BLOCK_K
        )
    pdl_wait(USE_PDL)

    if output_ptr is not None:
        mix: tl.tuple = ()
        for index in tl.static_range(MIX_SIZE):
            mix += (tl.load(mix_ptr + token * MIX_SIZE + index, mask_m, 0.0),)
    logits = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    sum_squares = tl.zeros((BLOCK_M,), tl.float32)
    for tile in tl.range(TILES_PER_SPLIT, num_stages=NUM_STAGES):
        start_k = split_start + tile * BLOCK_K
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        mask = mask_m & (offs_k < HIDDEN_SIZE)
        offs = token * (NUM_STREAMS * HIDDEN_SIZE) + offs_k
        streams: tl.tuple = ()
        for stream in tl.static_range(NUM_STREAMS):
            streams += (tl.load(streams_ptr + offs + stream * HIDDEN_SIZE, mask, 0.0),)
        if output_ptr is not None:
            output = tl.load(output_ptr + token * HIDDEN_SIZE + offs_k, mask, 0.0)
        if fn_ptr is not None and TILES_PER_SPLIT > 1:
            weights = _load_weights(
                fn_ptr, start_k, DTYPE, NUM_STREAMS, HIDDEN_SIZE, NUM_LOGITS, BLOCK_N, BLOCK_K
            )

        squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for stream in tl.static_range(NUM_STREAMS):
            x = streams[stream]
            if output_ptr is not None:
                mixed = mix[stream] * output.to(tl.float32)
                for source in tl.static_range(NUM_STREAMS):
                    comb = mix[(1 + source) * NUM_STREAMS + stream]
                    mixed += comb * streams[source].to(tl.float32)
                x = mixed.to(DTYPE)  # the projection sees what is stored
                tl.store(written_ptr + offs + stream * HIDDEN_SIZE, x, mask)
            if fn_ptr is not None:
                squares += x.to(tl.float32) * x.to(tl.float32)
                x = _keep_layout(x)
                for term in tl.static_range(len(weights[stream])):
                    logits = tl.dot(x, weights[stream][term], logits, input_precision="ieee")
        sum_squares += tl.sum(squares, 1)

    if fn_ptr is not None:
        offs_n = tl.arange(0, BLOCK_N)[None, :]
        partial_ptrs = partials_ptr + (token * tl.num_programs(0) + tl.program_id(0)) * BLOCK_N
        tl.store(partial_ptrs + offs_n, logits, mask_m & (offs_n < NUM_LOGITS))
        tl.store(partial_ptrs + NUM_LOGITS, sum_squares[:, None], mask_m)


@triton.jit
def _load_weights(
    fn_ptr: tl.tensor,
    start_k: tl.tensor,
    DTYPE: tl.constexpr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """For each stream, the terms whose sum is its tile of weights, each [BLOCK_K, BLOCK_N].

    With a DTYPE of 16 bits there are two, which keep at least 16 of float32's 24 bits.
    """
    offs_k = start_k + tl.arange(0, BLOCK_K)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    weight_ptrs = fn_ptr + offs_n * (NUM_STREAMS * HIDDEN_SIZE) + offs_k
    mask = (offs_k < HIDDEN_SIZE) & (offs_n < NUM_LOGITS)
    weights: tl.tuple = ()
    for stream in tl.static_range(NUM_STREAMS):
        weights += (tl.load(weight_ptrs + stream * HIDDEN_SIZE, mask, 0.0),)
    terms: tl.tuple = ()
    for stream in tl.static_range(NUM_STREAMS):
        high = weights[stream].to(DTYPE)
        if tl.float32 == DTYPE:
            terms += ((high,),)
        else:
            low = (weights[stream] - high.to(tl.float32)).to(DTYPE)
            terms += ((_keep_layout(low), _keep_layout(high)),)
    return terms


@triton.jit
def _keep_layout(x: tl.tensor) -> tl.tensor:
    """`x` itself, which is an operand of `tl.dot`.

    Triton would otherwise pass all that `x` is computed from through shared memory, one by one.
    """
    if INTERPRETED:
        return x
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;",
        "=r,r",
        [x],
        x.dtype,
        is_pure=False,
        pack=32 // x.dtype.primitive_bitwidth,
    )
