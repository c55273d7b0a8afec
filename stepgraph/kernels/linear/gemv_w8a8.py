"""The arithmetic of the GEMV for W8A8, on the chunks of 8 values that `gemv_quantized.py` loads.

A GEMV has no use for tensor cores, but it quantizes its activations as the GEMMs do, so that a
token's result does not depend on the size of its step. Every program does that for itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.linear.norm_activation import load_norm_weight
from stepgraph.kernels.linear.quantize import dynamic_scale, first_scale_ptrs, reciprocal, round_to
from stepgraph.kernels.linear.weight import FP8, Weight

_HEADROOM = tl.constexpr(256.0)
"""Activations are divided by this, so that sums of products of 8-bit values fit in float16."""


def w8a8_words(weight: Weight, dtype: torch.dtype) -> Tensor:
    """`weight.data` as the GEMV loads it. It multiplies int32 words of FP8 values in float16."""
    if weight.format == FP8 and dtype.itemsize == 2 and not INTERPRETED.value:
        return weight.data.view(torch.int32)
    return weight.data


@triton.jit
def prepare_w8a8_activations(
    x_row_ptr: tl.tensor,  # one token's K input features: floats, or quantized activations
    norm_weight_ptr: tl.tensor,  # [K], or None
    static_scale_ptr: tl.tensor,  # [1], or None
    eps: tl.tensor,
    words: tl.tensor,  # from `load_quantized_rows`; only its shape is used
    K: tl.constexpr,
    FORMAT: tl.constexpr,  # "fp8" or "int8"
    GROUP_SIZE: tl.constexpr,  # activations that share a scale; K or more if all do
    NORM: tl.constexpr,  # one of `RMS_KINDS`, or "" for none
) -> tuple[tl.tensor, tl.tensor]:
    """The quantized values [chunks, 1, 8] in float16, and their scales [chunks, 1] or [1, 1]."""
    NUM_CHUNKS: tl.constexpr = words.shape[0]
    DTYPE: tl.constexpr = tl.int8 if FORMAT == "int8" else tl.float8e4nv
    chunk_starts = tl.arange(0, NUM_CHUNKS)[:, None] * 8
    offs_k = chunk_starts[:, :, None] + tl.arange(0, 8)[None, None, :]
    mask = chunk_starts[:, :, None] < K
    x = tl.load(x_row_ptr + offs_k, mask=mask, other=0.0)
    if x.dtype == DTYPE:
        scale_ptr = first_scale_ptrs(x_row_ptr, K)
        if GROUP_SIZE >= K:
            scales = tl.full((1, 1), tl.load(scale_ptr), tl.float32)
        else:
            scales = tl.load(scale_ptr + chunk_starts // GROUP_SIZE, chunk_starts < K, other=0.0)
        values = x
    else:
        x = x.to(tl.float32)
        inv_rms = tl.full((1, 1), 1.0, tl.float32)
        if NORM != "":
            inv_rms = tl.rsqrt(tl.sum(tl.sum(x * x, 2), 0, keep_dims=True) / K + eps)
        x *= load_norm_weight(norm_weight_ptr, offs_k, mask, NORM)
        if static_scale_ptr is None:
            largest = _max_of_group(tl.max(tl.abs(x), 2), GROUP_SIZE // 8)
            scales = dynamic_scale(largest * inv_rms, DTYPE)
        else:
            scales = tl.full((1, 1), tl.load(static_scale_ptr), tl.float32)
        values = round_to(x * (inv_rms * reciprocal(scales))[:, :, None], DTYPE)
    # The ptxas of Triton 3.6 converts some FP8 zeros to 0.5 if it knows that a load is masked.
    values = tl.where(mask, values.to(tl.float16) * (1 / _HEADROOM), 0.0)
    return values, scales * _HEADROOM


@triton.jit
def _max_of_group(per_chunk: tl.tensor, CHUNKS_PER_GROUP: tl.constexpr) -> tl.tensor:
    NUM_CHUNKS: tl.constexpr = per_chunk.shape[0]
    if CHUNKS_PER_GROUP >= NUM_CHUNKS:
        return tl.max(per_chunk, 0, keep_dims=True)
    else:
        groups = tl.reshape(per_chunk, (NUM_CHUNKS // CHUNKS_PER_GROUP, CHUNKS_PER_GROUP))
        largest = tl.broadcast_to(tl.max(groups, 1, keep_dims=True), groups.shape)
        return tl.reshape(largest, (NUM_CHUNKS, 1))


@triton.jit
def w8a8_dot(tile: tl.tuple, activations: tl.tuple) -> tl.tensor:
    """[1, BLOCK_N]: the result of `load_quantized_rows` times `prepare_w8a8_activations`'."""
    words, scales, _ = tile
    x, x_scales = activations
    if words.dtype == tl.int32:
        chunk_sums = _dot_in_float16(words, x)
    else:
        chunk_sums = tl.sum(words.to(tl.float32) * x.to(tl.float32), 2)
    if x_scales.shape[0] == 1 and scales.shape[0] == 1:
        return tl.sum(chunk_sums, 0, keep_dims=True) * x_scales * scales
    else:
        return tl.sum(chunk_sums * x_scales * scales, 0, keep_dims=True)


@triton.jit
def _dot_in_float16(words: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Each chunk's sum. Float16 holds a product of FP8 values, and an instruction takes two."""
    NUM_CHUNKS: tl.constexpr = x.shape[0]
    bits = x.to(tl.uint16, bitcast=True).to(tl.uint32)
    low, high = tl.split(tl.reshape(bits, (NUM_CHUNKS, 1, 2, 2, 2)))
    first_pairs, second_pairs = tl.split(low | high << 16)
    x0, x2 = tl.split(first_pairs)
    x1, x3 = tl.split(second_pairs)
    first_word, second_word = tl.split(words)
    return tl.inline_asm_elementwise(
        """{
        .reg .b16 h<4>;
        .reg .b32 w<4>, sum;
        mov.b32 {h0, h1}, $1;
        mov.b32 {h2, h3}, $2;
        cvt.rn.f16x2.e4m3x2 w0, h0;
        cvt.rn.f16x2.e4m3x2 w1, h1;
        cvt.rn.f16x2.e4m3x2 w2, h2;
        cvt.rn.f16x2.e4m3x2 w3, h3;
        mul.rn.f16x2 sum, w0, $3;
        fma.rn.f16x2 sum, w1, $4, sum;
        fma.rn.f16x2 sum, w2, $5, sum;
        fma.rn.f16x2 sum, w3, $6, sum;
        mov.b32 {h0, h1}, sum;
        add.rn.f16 h0, h0, h1;
        cvt.f32.f16 $0, h0;
        }""",
        "=f,r,r,r,r,r,r",
        (first_word, second_word, x0, x1, x2, x3),
        tl.float32,
        is_pure=True,
        pack=1,
    )
