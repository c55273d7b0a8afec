"""The PyTorch reference for the gated RMSNorm that follows a scan."""

import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.recurrent.calls import GatedNorm


def gated_rms_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    """`x` and `gate` are [num_tokens, num_channels]."""
    groups = (-1, norm.group_size)
    y = x.float().unflatten(1, groups)
    gate = F.silu(gate.float()).unflatten(1, groups)
    if norm.norm_before_gate:
        y = F.rms_norm(y, groups[1:], None, norm.eps) * gate
    else:
        y = F.rms_norm(y * gate, groups[1:], None, norm.eps)
    return (y * norm.weight.view(groups)).flatten(1).to(x.dtype)
