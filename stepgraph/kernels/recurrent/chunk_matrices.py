"""The part of linear attention's prefill that needs no state, for all chunks in parallel.

Within a chunk, with decay[i, j] from token j to token i, and the state S before the chunk:

    output = decay from the start * Q @ S.T + (Q @ K.T * decay, causal) @ U

The causal product is `scores`. In Mamba-2, U is V, and `scores` includes dt. Under the delta rule
each update depends on those before it, which is a triangular system (the WY representation):

    U = inverse(I + beta * K @ K.T * decay, strictly causal) * beta @ (V - decay * K @ S.T)

The factor before the last `@` is `inverse`, with beta included.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent import tiles
from stepgraph.kernels.recurrent.calls import ScanParams, StateWork
from stepgraph.kernels.recurrent.fields import (
    CHUNK_FIRST_TOKEN,
    CHUNK_NUM_TOKENS,
    CHUNK_SIZE,
    state_chunk_ptr,
)
from stepgraph.kernels.recurrent.grids import programs_for_chunks
from stepgraph.kernels.recurrent.linear_attention_reference import Heads
from stepgraph.kernels.recurrent.time_step import time_step

_LOG2_CHUNK_SIZE = tl.constexpr(CHUNK_SIZE.value.bit_length() - 1)


class ChunkMatrices(NamedTuple):
    """A token has its row of its chunk's two matrices."""

    scores: Tensor  # [num_tokens, num_heads, CHUNK_SIZE]
    inverse: Tensor | None  # like `scores`; None for Mamba-2
    # The decays from the chunk's start to each token, and then from each token to the chunk's end.
    # For Mamba-2 the second include dt.
    decays: Tensor  # [max_chunks, num_heads, 2, CHUNK_SIZE] float32


def chunk_matrices(
    qkv: Tensor, dt: Tensor, beta: Tensor | None, params: ScanParams, heads: Heads, work: StateWork
) -> ChunkMatrices:
    """`qkv` is the convolution's result."""
    num_tokens, num_heads = dt.shape
    shape = (num_tokens, num_heads, CHUNK_SIZE.value)
    matrices = ChunkMatrices(
        scores=qkv.new_empty(shape),
        inverse=None if beta is None else qkv.new_empty(shape),
        decays=qkv.new_empty(
            (len(work.chunks) - 1, num_heads, 2, CHUNK_SIZE.value), dtype=torch.float32
        ),
    )
    # Mamba-2 has little to do for each head, so some share the product of queries and keys.
    heads_per_program = math.gcd(num_heads // heads.num_key_heads, 4) if beta is None else 1
    programs_per_chunk = num_heads // heads_per_program
    _chunk_matrices[(programs_per_chunk, programs_for_chunks(work, programs_per_chunk))](
        qkv_ptr=qkv,
        dt_ptr=dt,
        beta_ptr=beta,
        A_log_ptr=params.A_log,
        dt_bias_ptr=params.dt_bias,
        chunks_ptr=work.chunks,
        scores_ptr=matrices.scores,
        inverse_ptr=matrices.inverse,
        decays_ptr=matrices.decays,
        dt_min=params.dt_min,
        dt_max=params.dt_max,
        dt_stride=dt.stride(0),
        beta_stride=0 if beta is None else beta.stride(0),
        NUM_CHANNELS=qkv.shape[1],
        HEADS_PER_PROGRAM=heads_per_program,
        num_warps=4,
        num_stages=1,
        **tiles.head_constants(heads),
        **pdl_options(),
    )
    return matrices


@triton.jit
def _chunk_matrices(
    # Inputs
    qkv_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS]
    dt_ptr: tl.tensor,  # [num_tokens, NUM_HEADS]
    beta_ptr: tl.tensor,  # like dt_ptr; None for Mamba-2
    A_log_ptr: tl.tensor,  # [NUM_HEADS]
    dt_bias_ptr: tl.tensor,  # [NUM_HEADS]
    chunks_ptr: tl.tensor,  # the chunk count, then each `StateChunk`
    # Outputs: see `ChunkMatrices`
    scores_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    # Scalars
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    # Strides
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    # Constants
    NUM_CHANNELS: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    QUERY_START: tl.constexpr,  # among the channels
    KEY_START: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,  # they share a key head
    BLOCK_K: tl.constexpr,  # KEY_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes one chunk's matrices for a few heads. Grid: (tiles of heads, chunks)."""
    pdl_launch_dependents(USE_PDL)
    first_head = tl.program_id(0) * HEADS_PER_PROGRAM
    offs_t = tl.arange(0, CHUNK_SIZE)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    key_columns = first_head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_DIM + offs_k
    distance = offs_t[:, None] - offs_t[None, :]
    num_chunks = tl.load(chunks_ptr)
    pdl_wait(USE_PDL)

    for chunk in range(tl.program_id(1), num_chunks, tl.num_programs(1)):
        chunk_ptr = state_chunk_ptr(chunks_ptr, chunk)
        tokens = tl.load(chunk_ptr + CHUNK_FIRST_TOKEN).to(tl.int64) + offs_t
        mask_t = offs_t < tl.load(chunk_ptr + CHUNK_NUM_TOKENS)
        key_ptrs = qkv_ptr + tokens[:, None] * NUM_CHANNELS + key_columns
        mask = mask_t[:, None] & (offs_k < KEY_DIM)
        q = tl.load(key_ptrs + QUERY_START, mask, 0.0)
        k = tl.load(key_ptrs + KEY_START, mask, 0.0)
        query_scores = chunk_dot(q, tl.trans(k))

        for i in tl.static_range(HEADS_PER_PROGRAM):
            head = first_head + i
            dt = tl.load(dt_ptr + tokens * dt_stride + head, mask_t, 0.0).to(tl.float32)
            dt = tl.where(mask_t, time_step(dt + tl.load(dt_bias_ptr + head), dt_min, dt_max), 0.0)
            log_decays = -tl.exp(tl.load(A_log_ptr + head)) * dt
            cumulative = tl.cumsum(log_decays, 0)
            between = cumulative[:, None] - cumulative[None, :]
            decays = tl.exp(tl.where(distance >= 0, between, float("-inf")))
            scores = query_scores * decays
            # The minimum is the last element. A separate sum could round differently.
            to_end = tl.exp(tl.min(cumulative) - cumulative)
            matrix_offs = (tokens[:, None] * NUM_HEADS + head) * CHUNK_SIZE + offs_t[None, :]
            if beta_ptr is None:
                scores *= dt[None, :]
                to_end *= dt
            tl.store(scores_ptr + matrix_offs, scores, mask_t[:, None])
            decay_ptrs = decays_ptr + (chunk * NUM_HEADS + head) * (2 * CHUNK_SIZE) + offs_t
            tl.store(decay_ptrs, tl.exp(cumulative))
            tl.store(decay_ptrs + CHUNK_SIZE, to_end)

            if beta_ptr is not None:
                beta = tl.load(beta_ptr + tokens * beta_stride + head, mask_t, 0.0)
                beta = tl.sigmoid(beta.to(tl.float32))
                lower = chunk_dot(k, tl.trans(k)) * decays * beta[:, None]
                inverse = _invert_unit_lower(lower, k.dtype) * beta[None, :]
                tl.store(inverse_ptr + matrix_offs, inverse, mask_t[:, None])


@triton.jit
def _invert_unit_lower(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of I plus the part of `lower` below its diagonal.

    It doubles the inverted blocks on the diagonal: [[A, 0], [C, B]] has -inv(B) @ C @ inv(A) below
    them. All values stay within [-1, 1], so float16 serves, which is more exact than bfloat16.
    """
    OPERAND: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    row = tl.arange(0, CHUNK_SIZE)[:, None]
    column = tl.arange(0, CHUNK_SIZE)[None, :]
    lower = tl.where(row > column, lower, 0.0).to(OPERAND)
    # Its highest bit is the size of the two blocks that an element lies between.
    differing_bits = row ^ column
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -lower, 0.0))
    inverse = inverse.to(OPERAND)
    for level in range(1, _LOG2_CHUNK_SIZE):
        between = tl.where(differing_bits >> level == 1, lower, 0.0)
        left = chunk_dot(inverse, between).to(OPERAND)
        inverse -= chunk_dot(left, inverse).to(OPERAND)
    return inverse


@triton.jit
def chunk_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """On tensor cores. Three TF32 products are about as exact as one in float32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="tf32x3")
    else:
        return tl.dot(a, b, acc)
