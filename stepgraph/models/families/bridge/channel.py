"""The way from the top of a transformers model down to its attention calls.

The one argument that every model hands down is the attention mask, so a channel travels as that. A
model that uses its mask for anything else fails on it, rather than computing something wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from stepgraph.kernels.batch import Batch

IMPLEMENTATION = "stepgraph"


class Channel:
    ndim, shape = 0, (0,)  # what transformers asks of a mask on the way

    def view(self, *shape: int) -> "Channel":
        return self

    def for_mask(self, mask_function: Callable[..., Tensor]) -> "Channel":
        return self

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, size] each, to [1, tokens, heads, size]."""
        raise NotImplementedError


class Paged(Channel):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        heads = (x[0].transpose(0, 1) for x in (query, key, value))
        output = module.paged_attention(*heads, self.batch)  # type: ignore[operator]
        return torch.unflatten(output, 1, (query.shape[1], query.shape[3]))[None]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Channel):
        raise ValueError("it makes an attention mask of its own")
    return attention_mask.attend(module, query, key, value, options), None


def _mask(attention_mask: Any, mask_function: Callable[..., Tensor], **_: Any) -> Channel | None:
    return attention_mask.for_mask(mask_function) if isinstance(attention_mask, Channel) else None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
