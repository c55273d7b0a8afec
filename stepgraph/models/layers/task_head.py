"""The layers that a pooling task puts on a backbone: a classifier, or projections of embeddings.

They run outside the compiled model, in float32. They are never sharded, quantized or adapted.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.linear.projection_reference import ACTIVATIONS
from stepgraph.models.layers.linear import meta_parameter

HEAD_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    **ACTIVATIONS,
}


@dataclass(frozen=True)
class DenseSpec:
    name: str
    """The checkpoint's name for the linear layer."""
    out_features: int | None
    """None keeps the size of its input."""
    bias: bool = True
    activation: str = "identity"
    residual: str | None = None
    """The input is added to the result. This names its projection, for sizes that differ."""


@dataclass(frozen=True)
class LayerNormSpec:
    name: str
    bias: bool = True
    eps: float = 1e-5


@dataclass(frozen=True)
class NormalizeSpec:
    """Scaling to unit length."""


LayerSpec = DenseSpec | LayerNormSpec | NormalizeSpec


class _HeadLayer(nn.Module):
    checkpoint_names: dict[str, str]
    """By the name of each parameter."""
    out_features: int


class _Dense(_HeadLayer):
    def __init__(self, spec: DenseSpec, in_features: int) -> None:
        super().__init__()
        self.spec = spec
        self.out_features = spec.out_features or in_features
        self.weight = meta_parameter(self.out_features, in_features)
        self.bias = meta_parameter(self.out_features) if spec.bias else None
        projects_residual = spec.residual and self.out_features != in_features
        self.residual = meta_parameter(*self.weight.shape) if projects_residual else None
        self.checkpoint_names = {
            "weight": f"{spec.name}.weight",
            "bias": f"{spec.name}.bias",
            "residual": f"{spec.residual}.weight",
        }

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight.float(), _as_float(self.bias))
        y = HEAD_ACTIVATIONS[self.spec.activation](y)
        if self.residual is not None:
            return y + F.linear(x, self.residual.float())
        return y + x if self.spec.residual else y


class _LayerNorm(_HeadLayer):
    def __init__(self, spec: LayerNormSpec, size: int) -> None:
        super().__init__()
        self.eps = spec.eps
        self.out_features = size
        self.weight = meta_parameter(size)
        self.bias = meta_parameter(size) if spec.bias else None
        self.checkpoint_names = {"weight": f"{spec.name}.weight", "bias": f"{spec.name}.bias"}

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], self.weight.float(), _as_float(self.bias), self.eps)


class _Normalize(_HeadLayer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.out_features = size

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


class TaskHead(nn.Module):
    """Owns the layers for every token's hidden state, and those for a prompt's pooled vector."""

    def __init__(
        self,
        token_layers: Sequence[LayerSpec],
        pooled_layers: Sequence[LayerSpec],
        hidden_size: int,
        num_modes: int,
    ) -> None:
        """The vectors of `num_modes` pooling modes are concatenated."""
        super().__init__()
        self.on_tokens, self.token_size = _chain(token_layers, hidden_size)
        self.on_pooled, self.pooled_size = _chain(pooled_layers, num_modes * self.token_size)

    def weight_names(self) -> Iterator[tuple[str, str]]:
        """Each weight's name in the checkpoint, and in this module."""
        for path, layer in self.named_modules():
            if isinstance(layer, _HeadLayer):
                for name, _ in layer.named_parameters():
                    yield layer.checkpoint_names[name], f"{path}.{name}"


def _chain(specs: Sequence[LayerSpec], size: int) -> tuple[nn.Sequential, int]:
    """The layers, and the size of their result."""
    layers = nn.Sequential()
    layer: _HeadLayer
    for spec in specs:
        match spec:
            case DenseSpec():
                layer = _Dense(spec, size)
            case LayerNormSpec():
                layer = _LayerNorm(spec, size)
            case NormalizeSpec():
                layer = _Normalize(size)
        layers.append(layer)
        size = layer.out_features
    return layers, size


def _as_float(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()
