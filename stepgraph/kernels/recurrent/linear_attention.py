"""Gated delta net and Mamba-2: which kernels a step runs. The reference has the mathematics.

- Decode rows take one kernel, `decode.py`, which also does the convolution.
- Prefill rows take three: the convolution, `chunk_matrices.py` for all chunks in parallel, and
  `chunk_scan.py`, which carries the state from chunk to chunk.
"""

from torch import Tensor

from stepgraph.kernels.recurrent.calls import Conv, ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.chunk_matrices import chunk_matrices
from stepgraph.kernels.recurrent.chunk_scan import chunk_scan
from stepgraph.kernels.recurrent.conv import conv_prefill
from stepgraph.kernels.recurrent.decode import linear_attention_decode
from stepgraph.kernels.recurrent.linear_attention_reference import heads_of


def linear_attention(
    x: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    conv: Conv,
    params: ScanParams,
    state: ScanState,
    work: StateWork,
) -> Tensor:
    heads = heads_of(state, has_delta_rule=beta is not None)
    output = x.new_empty((len(x), heads.num_value_heads * heads.value_dim))
    if not work.is_decode_step:
        qkv = x.new_empty(x.shape)
        if beta is None:
            conv_prefill(x, conv, work, qkv)
        else:
            conv_prefill(x, conv, work, qkv, heads.num_key_heads, heads.key_dim)
        matrices = chunk_matrices(qkv, dt, beta, params, heads, work)
        chunk_scan(qkv, matrices, params.D, heads, state.checkpoints, work, output)
    linear_attention_decode(x, dt, beta, conv, params, heads, state, work, output)
    return output
