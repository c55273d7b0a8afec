"""Reading a step's input embeddings, from buffers that have room for the largest step.

They are operations so that a trace does not depend on that room, and needs no Inductor for them.
"""

import torch
from torch import Tensor

from stepgraph.kernels.custom_op import define_op


def _substitute(x: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
    """`x`, with the first columns of `embeddings` for the tokens that `mask` selects."""
    num_tokens, size = x.shape[-2:]
    selected = torch.where(mask[:num_tokens], embeddings[:num_tokens, :size], x)
    return selected.contiguous()


def _add(x: Tensor, embeddings: Tensor, mask: Tensor, first_column: int) -> Tensor:
    """`x`, plus `embeddings` from `first_column` on for the tokens that `mask` selects."""
    num_tokens, size = x.shape
    added = x + embeddings[:num_tokens, first_column : first_column + size]
    return torch.where(mask[:num_tokens], added, x).contiguous()


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


define_op("stepgraph::substitute_embeddings", _substitute, _like_x)
define_op("stepgraph::add_embeddings", _add, _like_x)
