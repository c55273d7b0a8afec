"""Input embeddings: vectors from the engine that replace the embeddings of some tokens."""

import torch
from torch import Tensor, nn

from stepgraph.kernels.step import input_embeddings_ops  # noqa: F401  (defines the operations)
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.basic import Embedding


class DeepStack(nn.Module):
    """Adds one of an image's further sets of features to the residual stream, at its tokens.

    They follow the input embeddings in the same rows, in the order of the model's layers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.source: InputEmbeddings | None = None
        self.first_column = 0

    def forward(self, x: Tensor) -> Tensor:
        source = self.source
        if source is None:
            return x
        return torch.ops.stepgraph.add_embeddings(
            x, source.embeddings, source.mask, self.first_column
        )


class InputEmbeddings(nn.Module):
    """Owns a step's input embeddings, and hooks the model's token embedding to substitute them."""

    embeddings: Tensor  # [max_tokens, hidden_size], and as much again for each `DeepStack`
    mask: Tensor  # [max_tokens, 1]: whether a token of the step takes its row of `embeddings`

    def __init__(self, model: Backbone, vocab_size: int, max_tokens: int) -> None:
        super().__init__()
        layer = _find_token_embedding(model, vocab_size)
        self.hidden_size = layer.weight.shape[1]
        width = self.hidden_size
        for deepstack in [x for x in model.modules() if isinstance(x, DeepStack)]:
            deepstack.source = self
            deepstack.first_column = width
            width += self.hidden_size
        self.embeddings = layer.weight.new_zeros((max_tokens, width))
        self.mask = self.embeddings.new_zeros((max_tokens, 1), dtype=torch.bool)
        layer.input_embeddings = self
        layer.register_forward_hook(_substitute_input_embeddings)

    def write(self, first_token: int, embeddings: Tensor) -> None:
        """Use `embeddings` for the step's tokens from `first_token`. Missing columns are zeros."""
        num_tokens, width = embeddings.shape
        tokens = slice(first_token, first_token + num_tokens)
        if self.embeddings.is_cuda and not embeddings.is_cuda:
            embeddings = embeddings.pin_memory()
        self.embeddings[tokens, :width].copy_(embeddings, non_blocking=True)
        if width < self.embeddings.shape[1]:
            self.embeddings[tokens, width:].zero_()
        self.mask[tokens].fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.stepgraph.substitute_embeddings(x, self.embeddings, self.mask)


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
