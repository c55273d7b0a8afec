"""A persistent, warp-specialized GEMM, for a gated layer or an MoE layer's experts in a long step.

cuBLAS can neither apply a gated activation nor gather an expert's tokens. Here each SM runs one
program of three warpgroups: the `producer` fills a ring buffer in shared memory, and two
`consumer`s multiply its tiles. All three walk the same `output_tiles`.

Triton's interpreter cannot run Gluon, so only a GPU tests this folder.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from stepgraph.kernels.gpu import INTERPRETED, architecture, num_sms
from stepgraph.kernels.linear.hopper.consumer import consume
from stepgraph.kernels.linear.hopper.output_tiles import BLOCK_K, BLOCK_M, HALF_N, Problem
from stepgraph.kernels.linear.hopper.producer import produce
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.ring_buffer import TILE_LAYOUT, allocate_ring
from stepgraph.kernels.warpgroups import WARPGROUP_THREADS

_NUM_STAGES = gl.constexpr(4)
"""They take 192 KiB."""


def supports(x: Tensor, projection: Projection) -> bool:
    """`x` stands for the input's dtype and alignment."""
    weight = projection.weight
    K = weight.in_features
    return (
        architecture() == 90
        and not INTERPRETED.value
        and x.itemsize == 2
        and weight.format == UNQUANTIZED
        and projection.bias is None
        and (projection.factor == 1 if projection.gated else not projection.activation)
        and K % BLOCK_K.value == 0
        and (x.data_ptr() | weight.data.data_ptr() | projection.out_features) % 16 == 0
        and weight.data.is_contiguous()
    )


def gated_gemm(x: Tensor, projection: Projection) -> Tensor:
    """`activation(gate) * up`."""
    output = x.new_empty((len(x), projection.out_features))
    launch(x, projection, output)
    return output


def launch(
    x: Tensor,
    projection: Projection,
    output: Tensor,
    counts: Tensor | None = None,
    pair_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> None:
    """The last three are for experts, as in `moe/grouped_gemm.py`.

    A projection that is not gated needs `topk_weights`, which take its factor.
    """
    K = x.shape[1]
    assert projection.gated == (topk_weights is None)
    is_grouped = pair_ids is not None
    # Warpgroups cannot be handed None, so what a layer lacks is a tensor that is never used.
    _hopper_gemm[(num_sms(),)](
        x=x if is_grouped else _describe(x),
        weight_desc=_describe(projection.weight.data.view(-1, K)),
        counts_ptr=output if counts is None else counts,
        pair_ids_ptr=output if pair_ids is None else pair_ids,
        topk_weights_ptr=output if topk_weights is None else topk_weights,
        out_ptr=output,
        num_tokens=len(x) if pair_ids is None else pair_ids.shape[1],
        factor=float(projection.factor),
        K=K,
        N=projection.out_features,
        NUM_EXPERTS=0 if counts is None else len(counts),
        X_REPEATS=len(output) // len(x),
        ACTIVATION=projection.activation,
        GATED=projection.gated,
        MUL_ROUTED_WEIGHT=topk_weights is not None,
        num_warps=4,
        maxnreg=168,  # the mean of the three warpgroups' registers
        **pdl_options(),
    )


def _describe(matrix: Tensor) -> TensorDescriptor:
    """For TMA. A tile of the input has the shape of half a tile of the weight."""
    return TensorDescriptor.from_tensor(matrix, [HALF_N.value, BLOCK_K.value], TILE_LAYOUT.value)


@gluon.jit(do_not_specialize=["num_tokens"])
def _hopper_gemm(
    x: gl.tensor,  # a descriptor of [num_tokens, K], or for experts a pointer
    weight_desc: tma.tensor_descriptor,  # [rows of all experts, K]: N each, or 2 * N if GATED
    # Pointers
    counts_ptr: gl.tensor,  # see `Problem`
    pair_ids_ptr: gl.tensor,
    topk_weights_ptr: gl.tensor,  # [num_pairs] routing weights, if MUL_ROUTED_WEIGHT
    out_ptr: gl.tensor,  # [num_tokens or num_pairs, N]
    # Scalars
    num_tokens: gl.tensor,
    factor: gl.tensor,  # multiplies the routing weights
    # Constants
    K: gl.constexpr,  # input features
    N: gl.constexpr,  # output features
    NUM_EXPERTS: gl.constexpr,  # 0 for a dense layer
    X_REPEATS: gl.constexpr,  # rows of the output for each row of `x`
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    MUL_ROUTED_WEIGHT: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """One program computes one output tile after another.

    Grid: (SMs,).
    """
    DTYPE: gl.constexpr = out_ptr.dtype.element_ty
    problem = Problem(counts_ptr, pair_ids_ptr, num_tokens)
    # A stage is a tile of each operand, under one barrier. All TMA copies make one arrival.
    NUM_ARRIVALS: gl.constexpr = 1 + (WARPGROUP_THREADS if NUM_EXPERTS else 0)
    ring = allocate_ring(DTYPE, _NUM_STAGES, 2 * HALF_N, BLOCK_K, 2, NUM_ARRIVALS)
    x_tiles = gl.allocate_shared_memory(DTYPE, [_NUM_STAGES, BLOCK_M, BLOCK_K], TILE_LAYOUT)
    outputs = (out_ptr, topk_weights_ptr, factor)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)

    # fmt: off
    gl.warp_specialize(
        [
            (consume, (problem, ring, x_tiles, outputs,
                       K, N, NUM_EXPERTS, ACTIVATION, GATED, MUL_ROUTED_WEIGHT, 0)),
            (consume, (problem, ring, x_tiles, outputs,
                       K, N, NUM_EXPERTS, ACTIVATION, GATED, MUL_ROUTED_WEIGHT, 1)),
            (produce, (problem, ring, x_tiles, x, weight_desc,
                       K, N, NUM_EXPERTS, X_REPEATS, GATED)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72],
    )
    # fmt: on
