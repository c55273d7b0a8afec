"""A sublayer's read of the streams, its RMSNorm, and the coefficients of its write-back.

It follows `write.py`, and adds up that kernel's partial results. The input does not depend on
`post` and `comb`, so other programs of the same launch compute those meanwhile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.hyper_connections import tiles
from stepgraph.kernels.hyper_connections.reference import StreamRead, StreamWrite
from stepgraph.kernels.hyper_connections.sinkhorn import sinkhorn
from stepgraph.kernels.hyper_connections.write import write_and_project
from stepgraph.kernels.linear.norm_activation import load_optional, normalize_unweighted
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def read_streams(
    streams: Tensor, write: StreamWrite | None, read: StreamRead
) -> tuple[Tensor, Tensor, Tensor]:
    streams, partials = write_and_project(streams, write, read.fn)
    num_tokens, num_streams, hidden_size = streams.shape
    _, num_splits, partial_size = partials.shape
    num_logits = len(read.fn)
    x = streams.new_empty((num_tokens, hidden_size))
    mix = streams.new_empty((num_tokens, num_logits - num_streams), dtype=torch.float32)
    block_splits = next_power_of_2(num_splits)
    block_m = tiles.tokens_per_mix_program(num_tokens, block_splits)
    block_d = next_power_of_2(hidden_size)
    num_mix_programs = cdiv(num_tokens, block_m) if mix.numel() else 0
    _read_streams[(num_mix_programs + num_tokens,)](
        streams_ptr=streams,
        partials_ptr=partials,
        base_ptr=read.base,
        scale_ptr=read.scale,
        norm_weight_ptr=read.norm_weight,
        x_ptr=x,
        mix_ptr=mix if mix.numel() else None,
        num_tokens=num_tokens,
        rms_eps=read.rms_eps,
        eps=read.eps,
        norm_eps=read.norm_eps,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        NUM_LOGITS=num_logits,
        NUM_SPLITS=num_splits,
        PARTIAL_SIZE=partial_size,
        SINKHORN_ITERS=read.sinkhorn_iters,
        BLOCK_M=block_m,
        BLOCK_STREAMS=next_power_of_2(num_streams),
        BLOCK_SPLITS=block_splits,
        BLOCK_D=block_d,
        num_warps=4,  # every warp repeats Sinkhorn's iteration, and an SM runs four at once
        **pdl_options(),
    )
    return streams, x, mix


@triton.jit(do_not_specialize=["num_tokens"])
def _read_streams(
    # Pointers
    streams_ptr: tl.tensor,  # [num_tokens, NUM_STREAMS, HIDDEN_SIZE]
    partials_ptr: tl.tensor,  # [num_tokens, NUM_SPLITS, PARTIAL_SIZE] logits, then sum of squares
    base_ptr: tl.tensor,  # [NUM_LOGITS]
    scale_ptr: tl.tensor,  # [3] for pre, post and comb
    norm_weight_ptr: tl.tensor,  # [HIDDEN_SIZE]
    x_ptr: tl.tensor,  # [num_tokens, HIDDEN_SIZE] the sublayer's input
    mix_ptr: tl.tensor,  # [num_tokens, NUM_LOGITS - NUM_STREAMS] post, then comb; None for the head
    # Scalars, as in `StreamRead`
    num_tokens: tl.tensor,
    rms_eps: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    # Constants
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    PARTIAL_SIZE: tl.constexpr,
    SINKHORN_ITERS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # tokens whose post and comb one program computes
    BLOCK_STREAMS: tl.constexpr,  # NUM_STREAMS, padded
    BLOCK_SPLITS: tl.constexpr,  # NUM_SPLITS, padded
    BLOCK_D: tl.constexpr,  # HIDDEN_SIZE, padded
    USE_PDL: tl.constexpr,
) -> None:
    """The first programs compute post and comb. Each of the others computes one token's input.

    Grid: (token tiles + tokens,). The last tokens come first, since their streams are still in L2.
    """
    NUM_INPUTS: tl.constexpr = NUM_STREAMS * HIDDEN_SIZE
    pdl_launch_dependents(USE_PDL)
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    if token < num_tokens:
        stream = tl.arange(0, BLOCK_STREAMS)
        split = tl.arange(0, BLOCK_SPLITS)
        offs_d = tl.arange(0, BLOCK_D)
        mask_streams = stream < NUM_STREAMS
        mask_splits = split < NUM_SPLITS
        mask_d = offs_d < HIDDEN_SIZE
        pre_base = tl.load(base_ptr + stream, mask_streams, 0.0)
        pre_scale = tl.load(scale_ptr)
        norm_weight = load_optional(norm_weight_ptr, offs_d, mask_d, 1.0)
        pdl_wait(USE_PDL)

        split_ptrs = partials_ptr + (token * NUM_SPLITS + split) * PARTIAL_SIZE
        pre_ptrs = split_ptrs[:, None] + stream[None, :]
        pre_partials = tl.load(pre_ptrs, mask_splits[:, None] & mask_streams[None, :], 0.0)
        split_squares = tl.load(split_ptrs + NUM_LOGITS, mask_splits, 0.0)
        stream_ptrs = streams_ptr + token * NUM_INPUTS + stream[:, None] * HIDDEN_SIZE + offs_d
        streams = tl.load(stream_ptrs, mask_streams[:, None] & mask_d[None, :], 0.0)

        inverse_rms = tl.rsqrt(tl.sum(split_squares) / NUM_INPUTS + rms_eps)
        pre = tl.sigmoid(tl.sum(pre_partials, 0) * inverse_rms * pre_scale + pre_base) + eps
        x = tl.sum(pre[:, None] * streams.to(tl.float32), 0).to(streams.dtype)
        x = normalize_unweighted(x, mask_d, norm_eps, HIDDEN_SIZE, "rms") * norm_weight
        tl.store(x_ptr + token * HIDDEN_SIZE + offs_d, x, mask_d)
    elif mix_ptr is not None:
        tokens = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
        splits = tl.arange(0, BLOCK_SPLITS)[None, :, None]
        offs_n = tl.arange(0, PARTIAL_SIZE)[None, :]
        base = tl.load(base_ptr + offs_n, offs_n < NUM_LOGITS, 0.0)
        scale = tl.where(offs_n < 2 * NUM_STREAMS, tl.load(scale_ptr + 1), tl.load(scale_ptr + 2))
        mask_m = tokens < num_tokens
        pdl_wait(USE_PDL)

        partial_index = tokens[:, None, None] * NUM_SPLITS + splits
        partial_ptrs = partials_ptr + partial_index * PARTIAL_SIZE + offs_n[:, None, :]
        mask = mask_m[:, None, None] & (splits < NUM_SPLITS) & (offs_n <= NUM_LOGITS)[:, None, :]
        sums = tl.sum(tl.load(partial_ptrs, mask, 0.0), 1)
        sum_squares = tl.sum(tl.where(offs_n == NUM_LOGITS, sums, 0.0), 1, keep_dims=True)
        logits = sums * tl.rsqrt(sum_squares / NUM_INPUTS + rms_eps) * scale + base

        comb_logits: tl.tuple = ()
        for index in tl.static_range(2 * NUM_STREAMS, NUM_LOGITS):
            comb_logits += (tl.sum(tl.where(offs_n == index, logits, 0.0), 1),)
        comb = sinkhorn(comb_logits, eps, NUM_STREAMS, SINKHORN_ITERS)
        mix = 2 * tl.sigmoid(logits)
        for index in tl.static_range(NUM_STREAMS * NUM_STREAMS):
            mix = tl.where(offs_n == 2 * NUM_STREAMS + index, comb[index][:, None], mix)
        mix_ptrs = mix_ptr + tokens[:, None] * (NUM_LOGITS - NUM_STREAMS) + (offs_n - NUM_STREAMS)
        tl.store(mix_ptrs, mix, mask_m[:, None] & (offs_n >= NUM_STREAMS) & (offs_n < NUM_LOGITS))
