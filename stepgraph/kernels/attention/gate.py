"""Gated attention's output gate: the output is multiplied by `sigmoid(gate)`.

In a decode step the split-KV kernels do that before their final store. In a mixed step several
kernels write the output, so the kernel here follows them.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def gate_arguments(gate: Tensor | None) -> dict[str, Any]:
    """For a kernel that can apply a gate. Triton compiles an argument that is None away."""
    if gate is None:
        return {"gate_ptr": None, "gate_token_stride": None, "gate_head_stride": None}
    token_stride, head_stride, _ = gate.stride()
    return {"gate_ptr": gate, "gate_token_stride": token_stride, "gate_head_stride": head_stride}


def apply_gate(output: Tensor, gate: Tensor) -> None:
    """In place. Both are [num_tokens, num_heads, head_dim], and `output` is contiguous."""
    num_tokens, num_heads, head_dim = output.shape
    block_n = 1024
    _attention_gate[(num_tokens, cdiv(num_heads * head_dim, block_n))](
        out_ptr=output,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_N=block_n,
        **gate_arguments(gate),
        **pdl_options(),
    )


@triton.jit
def _attention_gate(
    # Pointers
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] read and written
    gate_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    # Strides
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    # Constants
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program gates BLOCK_N features of one token. Grid: (tokens, tiles of features)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < NUM_HEADS * HEAD_DIM
    out_ptrs = out_ptr + token * (NUM_HEADS * HEAD_DIM) + offs_n
    head_ptrs = gate_ptr + token * gate_token_stride + offs_n // HEAD_DIM * gate_head_stride
    pdl_wait(USE_PDL)

    gate = tl.load(head_ptrs + offs_n % HEAD_DIM, mask, 0.0)
    tl.store(out_ptrs, gated(tl.load(out_ptrs, mask, 0.0), gate), mask)


@triton.jit
def load_gate(
    gate_ptr: tl.tensor,  # [QUERY_LEN, NUM_HEADS, HEAD_DIM] the row's gate
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    first_head: tl.tensor,
    # Constants
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, BLOCK_D], for GROUP_SIZE consecutive heads of each of QUERY_LEN tokens."""
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    head = first_head + offs_m % GROUP_SIZE
    head_ptrs = gate_ptr + offs_m // GROUP_SIZE * token_stride + head * head_stride
    mask = (offs_m < QUERY_LEN * GROUP_SIZE) & (offs_d < HEAD_DIM)
    return tl.load(head_ptrs + offs_d, mask, 0.0)


@triton.jit
def gated(output: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """In float32."""
    return output.to(tl.float32) * tl.sigmoid(gate.to(tl.float32))
