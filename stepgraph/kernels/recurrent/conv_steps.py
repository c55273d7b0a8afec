"""The causal convolution, as device functions of the kernels that run it.

An output is a sum over the token's own input and the `kernel_size - 1` before it. Those from before
the row come from the sequence's ring, and the rest from the step. The first part does not depend on
the previous kernel, so it is computed before `pdl_wait`.

`offs_t` counts from the row's first token, and broadcasts with `channels` to a tile's shape.
`mask_c` marks the channels that exist. A `ring_ptr` points to one entry.
"""

import triton
import triton.language as tl

from stepgraph.kernels.linear.norm_activation import activate, load_optional
from stepgraph.kernels.recurrent import linear_attention_reference

_L2_NORM_EPS = tl.constexpr(linear_attention_reference.L2_NORM_EPS)


@triton.jit
def load_earlier_inputs(
    ring_ptr: tl.tensor,
    position: tl.tensor,  # of the row's first token
    offs_t: tl.tensor,
    channels: tl.tensor,
    mask_c: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    RING_LEN: tl.constexpr,
) -> tl.tensor:
    """The inputs where `offs_t` is negative, and 0 elsewhere and before the sequence's start."""
    mask = (offs_t < 0) & (position + offs_t >= 0) & mask_c
    return tl.load(ring_ptr + (position + offs_t) % RING_LEN * NUM_CHANNELS + channels, mask, 0.0)


@triton.jit
def store_inputs(
    ring_ptr: tl.tensor,
    positions: tl.tensor,
    inputs: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    RING_LEN: tl.constexpr,
) -> None:
    ring_ptrs = ring_ptr + positions % RING_LEN * NUM_CHANNELS + channels
    tl.store(ring_ptrs, inputs, mask & (positions >= 0))


@triton.jit
def load_conv_weights(
    weight_ptr: tl.tensor,  # [NUM_CHANNELS, KERNEL_SIZE]
    bias_ptr: tl.tensor,  # [NUM_CHANNELS], or None
    channels: tl.tensor,
    mask_c: tl.tensor,
    KERNEL_SIZE: tl.constexpr,
) -> tl.tuple:
    """The taps, from that of the token's own input back, and then the bias."""
    weights = ()
    for lag in tl.static_range(KERNEL_SIZE):
        tap = tl.load(weight_ptr + channels * KERNEL_SIZE + (KERNEL_SIZE - 1 - lag), mask_c, 0.0)
        weights += (tap.to(tl.float32),)  # type: ignore[assignment]
    return weights + (load_optional(bias_ptr, channels, mask_c, 0.0),)  # noqa: RUF005


@triton.jit
def sum_earlier_taps(
    weights: tl.tuple,  # from `load_conv_weights`
    ring_ptr: tl.tensor,
    position: tl.tensor,
    offs_t: tl.tensor,
    channels: tl.tensor,
    mask_c: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    RING_LEN: tl.constexpr,
) -> tl.tensor:
    """What the inputs from before the row add to each output."""
    acc = tl.zeros_like(offs_t + channels).to(tl.float32)
    for lag in tl.static_range(1, len(weights) - 1):
        acc += weights[lag] * load_earlier_inputs(
            ring_ptr, position, offs_t - lag, channels, mask_c, NUM_CHANNELS, RING_LEN
        )
    return acc


@triton.jit
def finish_conv(
    acc: tl.tensor,  # from `sum_earlier_taps`
    weights: tl.tuple,
    x_ptrs: tl.tensor,  # the channels of the row's first token
    x_stride: tl.tensor,
    offs_t: tl.tensor,
    mask: tl.tensor,  # the row's tokens and the channels that exist
    MAX_QUERY_LEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The outputs in float32, which are 0 outside `mask`, and the tokens' own inputs."""
    KERNEL_SIZE: tl.constexpr = len(weights) - 1
    x_ptrs += offs_t.to(tl.int64) * x_stride
    inputs = tl.load(x_ptrs, mask, 0.0)
    acc += inputs * weights[0] + weights[KERNEL_SIZE]
    for lag in tl.static_range(1, min(KERNEL_SIZE, MAX_QUERY_LEN)):
        acc += weights[lag] * tl.load(x_ptrs - lag * x_stride, mask & (offs_t >= lag), 0.0)
    return tl.where(mask, activate(acc, ACTIVATION), 0.0), inputs


@triton.jit
def copy_ring(
    from_ptr: tl.tensor,
    to_ptr: tl.tensor,
    channels: tl.tensor,
    mask_c: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    RING_LEN: tl.constexpr,
) -> None:
    """A decode row's snapshot. It needs none of the positions that the step writes meanwhile."""
    for index in range(RING_LEN):
        offs = index * NUM_CHANNELS + channels
        tl.store(to_ptr + offs, tl.load(from_ptr + offs, mask_c), mask_c)


@triton.jit
def l2_normalize(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_NORM_EPS)
