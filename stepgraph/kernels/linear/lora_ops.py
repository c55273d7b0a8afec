"""The LoRA operation that appears by name in a traced model, and its arguments."""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform

ADAPT = "stepgraph::adapt"


class AdaptCall(NamedTuple):
    """`y + B @ A @ x`, with each token's own adapter."""

    x: Tensor  # [num_tokens, in_features] the base layer's input, or [num_tokens] token ids
    y: Tensor  # [num_tokens, out_features] the base layer's result
    adapters: Adapters
    platform: str


def _adapt(call: AdaptCall) -> Tensor:
    output = call.y.new_empty(call.y.shape)
    find_platform(call.platform).adapt(
        call.x.contiguous(), call.y.contiguous(), call.adapters, output
    )
    return output


def _adapt_fake(call: AdaptCall) -> Tensor:
    return call.y.new_empty(call.y.shape)


define_named_op(ADAPT, AdaptCall, _adapt, _adapt_fake)
