"""The KV cache's scales in plain PyTorch, around attention that knows nothing of them.

The cache holds key / k_scale and value / v_scale. Multiplying the query by k_scale restores the
scores, before any soft cap, and multiplying the output by v_scale restores the output.
"""

import torch
from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams


def multiply(x: Tensor, scale: Tensor) -> Tensor:
    """In float32, so that the scale is not rounded to the dtype of `x`."""
    return (x.float() * scale).to(x.dtype)


def scale_inputs(
    query: Tensor, key: Tensor, value: Tensor, kv_scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs must be past QK-norm, which would undo the scaling."""
    inverses = kv_scales.reciprocal()
    return multiply(query, kv_scales[0]), multiply(key, inverses[0]), multiply(value, inverses[1])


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
