"""Letting rows that the engine provides stand in for some tokens' embeddings."""

import torch
from torch import Tensor, nn

from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.basic import Embedding


class InputEmbeddings(nn.Module):
    """Where `is_given` holds for a token of the step, the model reads its line of `rows`."""

    def __init__(self, model: CausalLM, vocab_size: int, max_tokens: int) -> None:
        super().__init__()
        tables = (x for x in model.modules() if isinstance(x, Embedding | nn.Embedding))
        embedding = next(
            (x for x in tables if getattr(x, "entries", len(x.weight)) >= vocab_size), None
        )
        if embedding is None:
            raise ValueError(f"{type(model).__name__} has no Embedding layer for its tokens")
        self.rows = embedding.weight.new_zeros((max_tokens, embedding.weight.shape[1]))
        self.is_given = self.rows.new_zeros((max_tokens, 1), dtype=torch.bool)
        embedding.given = self
        embedding.register_forward_hook(_stand_in)

    def put(self, first: int, rows: Tensor) -> None:
        lines, crosses = slice(first, first + len(rows)), self.rows.is_cuda and not rows.is_cuda
        self.rows[lines].copy_(rows.pin_memory() if crosses else rows, non_blocking=True)
        self.is_given[lines].fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        # A slice would tie the trace to a size, and Inductor tries its kernels on more tokens.
        line = torch.arange(x.shape[-2], device=x.device).clamp(max=len(self.rows) - 1)
        return torch.where(self.is_given[line], self.rows[line], x)


def _stand_in(module: nn.Module, arguments: tuple[Tensor, ...], x: Tensor) -> Tensor:
    return module.given(x)  # type: ignore[operator]
