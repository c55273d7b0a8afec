"""The GEMV of MXFP4 experts in bfloat16, on tensor cores. It is Gluon, so only a GPU tests it.

Without them, a value costs over three instructions, which take longer than reading it does.

A program has 16 rows of an expert's weight, and its warps share their columns. `mma.m16n8k16` wants
two rows from each thread, and four threads for each pair of rows. Which columns a thread supplies
does not matter, if it supplies the same ones of `x`. So each loads whole packs from global memory,
and no value moves between threads. All eight columns of the right operand are the one token.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels import tiles
from stepgraph.kernels.gpu import INTERPRETED
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.mxfp4 import GROUP_SIZE
from stepgraph.kernels.linear.mxfp4_bits import DEFERRED_SCALE, dequantize_ptx, multiplier_bits
from stepgraph.kernels.linear.norm_activation import activate, activate_gated
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import MXFP4
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def supports(x: Tensor, projection: Projection) -> bool:
    return (
        projection.weight.format == MXFP4
        and x.dtype == torch.bfloat16
        and x.data_ptr() % 16 == 0
        and not INTERPRETED.value
    )


def gemv_mxfp4(
    x: Tensor, projection: Projection, topk_ids: Tensor, topk_weights: Tensor | None = None
) -> Tensor:
    """As `gemv` for experts: [num_pairs, out_features]."""
    weight = projection.weight
    num_pairs = topk_ids.numel()
    output = x.new_empty((num_pairs, projection.out_features))
    _gemv_mxfp4[(cdiv(weight.num_rows, 16), num_pairs)](
        x_ptr=x.view(torch.int32),
        weight_ptr=weight.data,
        scales_ptr=weight.scales,
        bias_ptr=projection.bias,
        topk_ids_ptr=topk_ids,
        topk_weights_ptr=topk_weights,
        out_ptr=output,
        factor=float(projection.factor),
        N=projection.out_features,
        NUM_PACKS=weight.in_features // GROUP_SIZE,
        X_REPEATS=num_pairs // len(x),
        ACTIVATION=projection.activation,
        GATED=projection.gated,
        LIMIT=projection.limit,
        num_warps=tiles.warps_for_mxfp4_gemv(weight),
        **pdl_options(),
    )
    return output


@gluon.jit
def _gemv_mxfp4(
    # Pointers. An expert's weight has num_rows = N rows, or 2 * N if GATED.
    x_ptr: gl.tensor,  # [num_pairs / X_REPEATS, NUM_PACKS, 16] int32, of two bfloat16 each
    weight_ptr: gl.tensor,  # [num_experts, num_rows, NUM_PACKS, 4] int32
    scales_ptr: gl.tensor,  # [num_experts, num_rows, NUM_PACKS]
    bias_ptr: gl.tensor,  # [num_experts, num_rows], or None
    topk_ids_ptr: gl.tensor,  # [num_pairs] each pair's expert; the result for -1 is garbage
    topk_weights_ptr: gl.tensor,  # [num_pairs] routing weights; None for the up projection
    out_ptr: gl.tensor,  # [num_pairs, N]
    # Scalars
    factor: gl.tensor,  # multiplies the result
    # Constants
    N: gl.constexpr,  # output features
    NUM_PACKS: gl.constexpr,  # in a row
    X_REPEATS: gl.constexpr,  # pairs for each row of `x`: top_k for the up projection, else 1
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    LIMIT: gl.constexpr,  # see `activate_gated`
    USE_PDL: gl.constexpr,
) -> None:
    """One program multiplies two halves of eight rows by one pair's input.

    In a gated layer they are gate rows and their up rows. Grid: (tiles of rows, pairs).
    """
    # Tensors are [rows of a half, packs, a pack's int32].
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 4], [8, 4, 1], [1, gl.num_warps(), 1], [2, 1, 0])
    PACKS_AT_ONCE: gl.constexpr = 4 * gl.num_warps()
    NUM_TURNS: gl.constexpr = (NUM_PACKS + PACKS_AT_ONCE - 1) // PACKS_AT_ONCE
    # As in `gemv.py`, the up projection waits for the routing on behalf of the down projection.
    pdl_wait(USE_PDL and topk_weights_ptr is None)
    pdl_launch_dependents(USE_PDL)
    pair = gl.program_id(1)
    expert = gl.load(topk_ids_ptr + pair)
    if topk_weights_ptr is not None:
        factor *= gl.load(topk_weights_ptr + pair)

    offs_half = gl.arange(0, 8, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    offs_pack = gl.arange(0, PACKS_AT_ONCE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    offs_pack = offs_pack[None, :][:, :, None]
    offs_word = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    offs_n = gl.program_id(0) * (8 if GATED else 16) + offs_half
    expert_start = gl.maximum(expert, 0).to(gl.int64) * (2 * N if GATED else N)
    first_rows = expert_start + gl.minimum(offs_n, N - 1)
    second_rows = first_rows + N if GATED else expert_start + gl.minimum(offs_n + 8, N - 1)

    # Load the whole tile before waiting for the kernel that writes `x`.
    tile = ()
    for turn in gl.static_range(NUM_TURNS):
        start = turn * PACKS_AT_ONCE
        mask = (offs_pack < NUM_PACKS - start) & (expert >= 0)
        for half in gl.static_range(2):
            rows = second_rows if half else first_rows
            offs = rows[:, None][:, :, None] * NUM_PACKS + offs_pack
            word_ptrs = weight_ptr + (offs * 4 + offs_word) + start * 4
            words = gl.load(word_ptrs, mask, eviction_policy="evict_first")
            scales = gl.load(scales_ptr + offs + start, mask, 0)
            tile += ((words, scales),)  # type: ignore[assignment]
    if bias_ptr is not None:
        first_bias = gl.load(bias_ptr + first_rows).to(gl.float32)
        second_bias = gl.load(bias_ptr + second_rows).to(gl.float32)
    pdl_wait(USE_PDL and topk_weights_ptr is not None)

    zeros = gl.zeros((8, PACKS_AT_ONCE, 4), gl.float32, LAYOUT)
    acc = (zeros, zeros, zeros, zeros)
    x_ptrs = x_ptr + ((pair // X_REPEATS * NUM_PACKS + offs_pack) * 16 + offs_word)
    for turn in gl.static_range(NUM_TURNS):
        start = turn * PACKS_AT_ONCE
        mask = offs_pack < NUM_PACKS - start  # any words are finite, so zeros in `x` cancel them
        acc = _multiply_packs(acc, tile[2 * turn], tile[2 * turn + 1], x_ptrs + start * 16, mask)

    # Four threads hold each sum.
    sums = gl.sum(gl.join(gl.sum(acc[0], 2), gl.sum(acc[2], 2)), 1) * (DEFERRED_SCALE / 4)
    first, second = gl.split(sums)
    first = gl.convert_layout(first, offs_n.type.layout, assert_trivial=True)
    second = gl.convert_layout(second, offs_n.type.layout, assert_trivial=True)
    if bias_ptr is not None:
        first += first_bias
        second += second_bias
    out_ptrs = out_ptr + pair * N + offs_n
    if GATED:
        gl.store(out_ptrs, activate_gated(first, second, ACTIVATION, LIMIT) * factor, offs_n < N)
    else:
        gl.store(out_ptrs, activate(first, ACTIVATION) * factor, offs_n < N)
        gl.store(out_ptrs + 8, activate(second, ACTIVATION) * factor, offs_n + 8 < N)


@gluon.jit
def _multiply_packs(
    acc: gl.tuple,  # the four registers of `mma`, two for each half's row
    first: gl.tuple,  # the words and the scales of the first half of the rows
    second: gl.tuple,
    x_ptrs: gl.tensor,  # the two inputs for the first values in each int32 of the weight
    mask: gl.tensor,
) -> gl.tuple:
    return gl.inline_asm_elementwise(
        _multiply_ptx(),
        "=f,=f,=f,=f,0,1,2,3,r,r,r,r,r,r,r,r",
        [
            acc[0],
            acc[1],
            acc[2],
            acc[3],
            first[0],
            multiplier_bits(first[1].to(gl.int32)) * 0x10001,  # in both halves
            second[0],
            multiplier_bits(second[1].to(gl.int32)) * 0x10001,
            gl.load(x_ptrs, mask, 0),
            gl.load(x_ptrs + 4, mask, 0),
            gl.load(x_ptrs + 8, mask, 0),
            gl.load(x_ptrs + 12, mask, 0),
        ],
        (gl.float32, gl.float32, gl.float32, gl.float32),
        is_pure=False,
        pack=1,
    )


@gluon.constexpr_function
def _multiply_ptx() -> str:
    """For the operands that `_multiply_packs` lists, which start at $4."""
    mma = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    acc = "{$0, $1, $2, $3}"
    lines = [
        dequantize_ptx("a", "$8", "$9"),
        dequantize_ptx("b", "$10", "$11"),
        f"{mma} {acc}, {{a0, b0, a1, b1}}, {{$12, $13}}, {acc};",
        f"{mma} {acc}, {{a2, b2, a3, b3}}, {{$14, $15}}, {acc};",
    ]
    return "{ " + " ".join(lines) + " }"
