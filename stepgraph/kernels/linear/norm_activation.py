"""RMSNorm, LayerNorm and activations: kernels of their own, and pieces that other kernels fuse."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.quantize import empty_result, quant_arguments, store_result
from stepgraph.kernels.linear.quantize_reference import ActivationQuant
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def apply_norm(x: Tensor, norm: Norm, quant: ActivationQuant | None = None) -> Tensor:
    _, normed = add_and_normalize(x[None], norm, quant=quant)
    return normed


def add_and_normalize(
    partials: Tensor,
    norm: Norm,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    factor: float = 1.0,
    quant: ActivationQuant | None = None,
) -> tuple[Tensor, Tensor]:
    """The split-K reduction, the residual add and the norm, in one kernel.

    `partials` is [split_k, num_tokens, hidden_size]. Returns the new residual, which is
    `(partials.sum(0) + bias) * factor + residual`, and its norm. `bias`, `factor` and split-K are
    for use with `residual`: without it, only the norm is computed. `quant` quantizes the norm.
    """
    split_k, num_tokens, hidden_size = partials.shape
    new_residual = partials[0] if residual is None else residual.new_empty(residual.shape)
    normed = empty_result(new_residual, (num_tokens, hidden_size), None, quant)
    block_n = next_power_of_2(hidden_size)
    columns_per_warp = 128 if split_k > 1 else 256
    _add_and_normalize[(num_tokens,)](
        partials_ptr=partials,
        bias_ptr=bias,
        residual_ptr=residual,
        norm_weight_ptr=norm.gain,
        norm_bias_ptr=norm.shift,
        new_residual_ptr=new_residual,
        normed_ptr=normed,
        eps=norm.eps,
        factor=factor,
        SPLIT_K=split_k,
        N=hidden_size,
        BLOCK_N=block_n,
        NORMED_STRIDE=normed.shape[1],
        NORM=norm.kind,
        num_warps=min(max(block_n // columns_per_warp, 1), 16),
        **quant_arguments(quant),
        **pdl_options(),
    )
    return new_residual, normed


def apply_activation(x: Tensor, projection: Projection) -> Tensor:
    """The epilogue of `projection` but for its bias, on cuBLAS's result [num_tokens, num_rows]."""
    num_tokens = len(x)
    N = projection.out_features
    block_n = 1024
    output = x.new_empty((num_tokens, N))
    _activation[(num_tokens * cdiv(N, block_n),)](
        x_ptr=x,
        out_ptr=output,
        factor=projection.factor,
        N=N,
        ACTIVATION=projection.activation,
        GATED=projection.gated,
        LIMIT=projection.limit,
        BLOCK_N=block_n,
        **pdl_options(),
    )
    return output


@triton.jit
def _add_and_normalize(
    # Pointers
    partials_ptr: tl.tensor,  # [SPLIT_K, num_tokens, N]
    bias_ptr: tl.tensor,  # [N] the linear layer's, or None
    residual_ptr: tl.tensor,  # [num_tokens, N], or None
    norm_weight_ptr: tl.tensor,  # [N], or None
    norm_bias_ptr: tl.tensor,  # [N], or None
    new_residual_ptr: tl.tensor,  # [num_tokens, N] written only if there is a residual
    normed_ptr: tl.tensor,  # [num_tokens, NORMED_STRIDE] written; quantized if it is of 8 bits
    static_scale_ptr: tl.tensor,  # see `store_result`
    # Scalars
    eps: tl.tensor,
    factor: tl.tensor,  # multiplies the linear layer's result, before the residual is added
    # Constants
    SPLIT_K: tl.constexpr,
    N: tl.constexpr,  # the hidden size
    BLOCK_N: tl.constexpr,  # N, rounded up to a power of two
    NORMED_STRIDE: tl.constexpr,
    NORM: tl.constexpr,  # a `Norm.kind`
    QUANT_GROUP: tl.constexpr,  # see `store_result`
    USE_PDL: tl.constexpr,
) -> None:
    """One program sums a token's partials, adds its residual and normalizes it. Grid: (tokens,)."""
    pdl_launch_dependents(USE_PDL)
    offs_n = tl.arange(0, BLOCK_N)
    mask = offs_n < N
    offs = tl.program_id(0).to(tl.int64) * N + offs_n
    norm_weight = load_norm_weight(norm_weight_ptr, offs_n, mask, NORM)
    norm_bias = load_optional(norm_bias_ptr, offs_n, mask, 0.0)
    x = load_optional(bias_ptr, offs_n, mask, 0.0)
    pdl_wait(USE_PDL)

    for split in tl.static_range(SPLIT_K):
        partial_ptrs = partials_ptr + split * tl.num_programs(0) * N + offs
        x += tl.load(partial_ptrs, mask=mask, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x = x * factor + tl.load(residual_ptr + offs, mask=mask, other=0.0)
        x = x.to(new_residual_ptr.dtype.element_ty)  # the norm sees what is stored
        tl.store(new_residual_ptr + offs, x, mask=mask)
    normed = normalize_unweighted(x, mask, eps, N, NORM) * norm_weight + norm_bias
    if normed_ptr.dtype.element_ty.primitive_bitwidth == 8:
        token = tl.full((1, 1), tl.program_id(0), tl.int64)
        row_ptr = normed_ptr + token * NORMED_STRIDE
        store_result(row_ptr, token >= 0, normed[None, :], 0, N, static_scale_ptr, QUANT_GROUP)
    else:
        tl.store(normed_ptr + offs, normed, mask=mask)


@triton.jit
def _activation(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, N]; if GATED, [num_tokens, 2 * N] with the gate half first
    out_ptr: tl.tensor,  # [num_tokens, N]
    # Scalars
    factor: tl.tensor,  # multiplies the result
    # Constants
    N: tl.constexpr,  # output features
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,  # see `activate_gated`
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program activates BLOCK_N features of one token. Grid: (tokens * tiles of N,)."""
    NUM_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pdl_launch_dependents(USE_PDL)
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    offs_n = tl.program_id(0) % NUM_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptrs = x_ptr + token * (2 * N if GATED else N) + offs_n
    pdl_wait(USE_PDL)

    mask = offs_n < N
    y = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(x_ptrs + N, mask=mask, other=0.0).to(tl.float32)
        y = activate_gated(y, up, ACTIVATION, LIMIT)
    else:
        y = activate(y, ACTIVATION)
    tl.store(out_ptr + token * N + offs_n, y * factor, mask=mask)


@triton.jit
def load_optional(
    ptr: tl.tensor, offs: tl.tensor, mask: tl.tensor, DEFAULT: tl.constexpr
) -> tl.tensor:
    """Load an optional tensor as float32, with 0 where masked. If `ptr` is None, all `DEFAULT`."""
    if ptr is None:
        return tl.full(offs.shape, DEFAULT, tl.float32)
    else:
        return tl.load(ptr + offs, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_norm_weight(
    ptr: tl.tensor, offs: tl.tensor, mask: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    """What a norm of this kind multiplies by, in float32. If `ptr` is None, all 1."""
    weight = load_optional(ptr, offs, mask, 1.0)
    if ptr is not None and NORM == "zero_centered_rms":
        weight += 1.0
    return weight


@triton.jit
def normalize_unweighted(
    x: tl.tensor, mask: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    """RMSNorm or LayerNorm along the last dimension, in float32, without the weight and bias.

    `mask` marks the `SIZE` real columns. The others must be 0.
    """
    x = x.to(tl.float32)
    if NORM == "layer":
        x = tl.where(mask, x - tl.sum(x, -1, keep_dims=True) / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + eps)


@triton.jit
def activate_gated(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,  # clamps `gate` from above and `up` on both sides; or None
) -> tl.tensor:
    gate, up = gate_operands(gate, up, ACTIVATION, LIMIT)
    return activate(gate, ACTIVATION) * up


@triton.jit
def gate_operands(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The input of a gated layer's activation, and what its result is multiplied by."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    if ACTIVATION == "swiglu_oai":
        up += 1.0
    return gate, up


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply the named activation function. "" is the identity."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x *= tl.maximum(x, 0.0)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "swiglu_oai":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / sqrt(2)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 * y), so the constant is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x
