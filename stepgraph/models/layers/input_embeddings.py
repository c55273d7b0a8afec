"""Input embeddings: vectors from the engine that replace the embeddings of some tokens."""

import torch
from torch import Tensor, nn

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.basic import Embedding


class InputEmbeddings(nn.Module):
    """Owns a step's input embeddings, and hooks the model's token embedding to substitute them."""

    embeddings: Tensor  # [max_tokens, hidden_size]
    mask: Tensor  # [max_tokens, 1]: whether a token of the step takes its row of `embeddings`

    def __init__(self, model: Backbone, vocab_size: int, max_tokens: int) -> None:
        super().__init__()
        layer = _find_token_embedding(model, vocab_size)
        self.embeddings = layer.weight.new_zeros((max_tokens, layer.weight.shape[1]))
        self.mask = self.embeddings.new_zeros((max_tokens, 1), dtype=torch.bool)
        layer.input_embeddings = self
        layer.register_forward_hook(_substitute_input_embeddings)

    def write(self, first_token: int, embeddings: Tensor) -> None:
        """Use `embeddings` [num_tokens, hidden_size] for the step's tokens from `first_token`."""
        tokens = slice(first_token, first_token + len(embeddings))
        if self.embeddings.is_cuda and not embeddings.is_cuda:
            embeddings = embeddings.pin_memory()
        self.embeddings[tokens].copy_(embeddings, non_blocking=True)
        self.mask[tokens].fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        # Index with a clamp: a slice would specialize the trace on the buffer's size, and
        # Inductor autotunes with more tokens than the buffer has.
        tokens = torch.arange(x.shape[-2], device=x.device).clamp(max=len(self.embeddings) - 1)
        return torch.where(self.mask[tokens], self.embeddings[tokens], x)


def _find_token_embedding(model: Backbone, vocab_size: int) -> Embedding | nn.Embedding:
    for module in model.modules():
        if isinstance(module, Embedding) and module.num_embeddings >= vocab_size:
            return module
        if isinstance(module, nn.Embedding) and len(module.weight) >= vocab_size:
            return module
    raise ValueError(f"{type(model).__name__} has no Embedding layer for its tokens")


def _substitute_input_embeddings(
    module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    return module.input_embeddings(output)  # type: ignore[operator]
