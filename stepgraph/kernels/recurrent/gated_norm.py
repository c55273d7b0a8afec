"""The gated RMSNorm that follows a scan."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent.calls import GatedNorm

_TILE_ELEMENTS = 1024


def gated_rms_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    num_tokens, num_channels = x.shape
    num_groups = num_channels // norm.group_size
    block_n = next_power_of_2(norm.group_size)
    block_groups = min(next_power_of_2(num_groups), cdiv(_TILE_ELEMENTS, block_n))
    output = x.new_empty(x.shape)
    _gated_rms_norm[(num_tokens, cdiv(num_groups, block_groups))](
        x_ptr=x,
        gate_ptr=gate,
        weight_ptr=norm.weight,
        out_ptr=output,
        eps=norm.eps,
        gate_stride=gate.stride(0),
        NUM_GROUPS=num_groups,
        GROUP_SIZE=norm.group_size,
        WEIGHT_STRIDE=norm.group_size if len(norm.weight) == num_channels else 0,
        NORM_BEFORE_GATE=norm.norm_before_gate,
        BLOCK_GROUPS=block_groups,
        BLOCK_N=block_n,
        num_warps=min(max(block_groups * block_n // 256, 1), 16),
        **pdl_options(),
    )
    return output


@triton.jit
def _gated_rms_norm(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, NUM_GROUPS, GROUP_SIZE]
    gate_ptr: tl.tensor,  # like x_ptr
    weight_ptr: tl.tensor,  # [NUM_GROUPS, GROUP_SIZE]
    out_ptr: tl.tensor,  # like x_ptr
    # Scalars
    eps: tl.tensor,
    # Strides
    gate_stride: tl.tensor,  # from one token to the next
    # Constants
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,  # from one group to the next: 0 if they share their weight
    NORM_BEFORE_GATE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,  # GROUP_SIZE, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program normalizes BLOCK_GROUPS groups of one token. Grid: (tokens, tiles of groups)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    mask = (group < NUM_GROUPS) & (offs_n < GROUP_SIZE)
    channel = group * GROUP_SIZE + offs_n
    offs = token * (NUM_GROUPS * GROUP_SIZE) + channel
    weight = tl.load(weight_ptr + group * WEIGHT_STRIDE + offs_n, mask, 0.0).to(tl.float32)
    pdl_wait(USE_PDL)

    x = tl.load(x_ptr + offs, mask, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + token * gate_stride + channel, mask, 0.0).to(tl.float32)
    gated = x * gate * tl.sigmoid(gate)
    measured = x if NORM_BEFORE_GATE else gated
    inverse_rms = tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / GROUP_SIZE + eps)
    tl.store(out_ptr + offs, gated * inverse_rms * weight, mask)
