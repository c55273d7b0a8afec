"""Routing a transformers model's attention calls to stepgraph's attention.

The attention mask is the one argument that every model passes down to its attention, so a handler
is passed as the mask. A model that uses the mask in any other way raises an error on the handler,
instead of computing something wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from stepgraph.kernels.batch import Batch

IMPLEMENTATION = "stepgraph"


class AttentionHandler:
    """Poses as the attention mask, and receives the model's attention calls."""

    # transformers uses these, and `view`, while it prepares a mask.
    ndim = 0
    shape = (0,)

    def view(self, *shape: int) -> "AttentionHandler":
        return self

    def for_mask(self, mask_function: Callable[..., Tensor]) -> "AttentionHandler":
        """The handler for the layers that use this mask."""
        return self

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """From [1, num_heads, num_tokens, head_dim] to [1, num_tokens, num_heads, head_dim]."""
        raise NotImplementedError


class PagedAttentionHandler(AttentionHandler):
    """Runs each call on the `Attention` layer that the probe attached to the calling module."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        qkv = (x[0].transpose(0, 1) for x in (query, key, value))
        output = module.paged_attention(*qkv, self.batch)  # type: ignore[operator]
        return torch.unflatten(output, 1, (query.shape[1], query.shape[3]))[None]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, AttentionHandler):
        raise ValueError("it makes an attention mask of its own")
    return attention_mask.attend(module, query, key, value, options), None


def _mask(
    attention_mask: Any, mask_function: Callable[..., Tensor], **_: Any
) -> AttentionHandler | None:
    if not isinstance(attention_mask, AttentionHandler):
        return None
    return attention_mask.for_mask(mask_function)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
