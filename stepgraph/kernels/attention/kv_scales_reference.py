"""The KV cache's scales in plain PyTorch, around attention that knows nothing of them.

The cache holds key / k_scale and value / v_scale. Multiplying the query by k_scale restores the
scores, before any soft cap, and multiplying the output by v_scale restores the output.
"""

import torch
from torch import Tensor

from stepgraph.kernels.attention.calls import AttentionCall
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.paged_reference import NO_ROPE, norm_and_rotate


def multiply(x: Tensor, scale: Tensor) -> Tensor:
    """In float32, so that the scale is not rounded to the dtype of `x`."""
    return (x.float() * scale).to(x.dtype)


def scale_inputs(call: AttentionCall) -> AttentionCall:
    """The call without `kv_scales`. QK-norm would undo the scaling, so it and RoPE go first."""
    assert call.kv_scales is not None
    rope = call.rope
    query = norm_and_rotate(call.query, rope.query_gain, rope, call.layer.positions)
    scaled = call._replace(query=multiply(query, call.kv_scales[0]), rope=NO_ROPE, kv_scales=None)
    if call.key is None or call.value is None:
        return scaled
    inverses = call.kv_scales.reciprocal()
    key = norm_and_rotate(call.key, rope.key_gain, rope, call.layer.positions)
    return scaled._replace(key=multiply(key, inverses[0]), value=multiply(call.value, inverses[1]))


def scale_mla_inputs(
    query: Tensor, compressed: Tensor, mla: MLAParams, scale: Tensor
) -> tuple[Tensor, Tensor, MLAParams]:
    """One scale serves the whole cache entry. The latent gets it from its norm's weight."""
    inverse = scale.reciprocal()
    latent_dim = mla.gain.shape[0]
    k_rope = multiply(compressed[:, latent_dim:], inverse)
    compressed = torch.cat([compressed[:, :latent_dim], k_rope], 1)
    mla = MLAParams(multiply(mla.gain, inverse), mla.eps, mla.table, mla.interleaved, mla.expansion)
    return multiply(query, scale), compressed, mla
