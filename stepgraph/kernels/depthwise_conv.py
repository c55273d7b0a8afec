"""`stepgraph::depthwise_conv`: one node in a trace, yet plain arithmetic that Inductor fuses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph import torch_private


def depthwise_conv(x: Tensor, weight: Tensor, owners: Tensor) -> Tensor:
    """A centered convolution over tokens, in float32. A token reads zeros outside its own row.

    `x` is [num_tokens, channels], `weight` is [an odd width, channels], and `owners` holds each
    token's slot.
    """
    # The arithmetic would take half of a conformer's trace.
    if torch_private.needs_only_shapes(x):
        return x.new_empty(x.shape, dtype=torch.float32)
    taps = weight.float().unbind()
    margin = len(taps) // 2
    padded = F.pad(x, (0, 0, margin, margin))
    padded_owners = F.pad(owners, (margin, margin))
    y = x.new_zeros((), dtype=torch.float32)
    for shift, tap in enumerate(taps):
        tokens = slice(shift, shift + x.shape[0])
        is_same_row = padded_owners[tokens] == owners
        y = y + torch.where(is_same_row[:, None], padded[tokens], 0) * tap
    return y


_NAME = "stepgraph::depthwise_conv"
torch.library.define(_NAME, torch.library.infer_schema(depthwise_conv, mutates_args=()))
torch.library.impl(_NAME, "CompositeImplicitAutograd", depthwise_conv)
