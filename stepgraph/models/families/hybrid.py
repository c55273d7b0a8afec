"""What the families share that mix attention with recurrent layers."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import FULL, ModelConfig
from stepgraph.models.layers.rotary import Rotary

RECURRENT = "linear_attention"
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": RECURRENT}


class HybridDecoderLayer(nn.Module):
    """Llama's layer, with either `self_attn` or a recurrent `mixer`.

    `multiplier` scales what each block adds to the residual stream.
    """

    def __init__(
        self,
        layer_type: str,
        block: nn.Module,
        mlp: nn.Module,
        make_norm: Callable[[], nn.Module],
        multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.input_layernorm = make_norm()
        self.self_attn = block if layer_type == FULL else None
        self.mixer = None if layer_type == FULL else block
        self.post_attention_layernorm = make_norm()
        self.mlp = mlp
        self.multiplier = multiplier

    def forward(self, x: Tensor, rotary: Rotary | None, batch: Batch) -> Tensor:
        normed = self.input_layernorm(x)
        if self.self_attn is not None:
            x = x + self._scaled(self.self_attn(normed, rotary, batch))
        elif self.mixer is not None:
            x = x + self._scaled(self.mixer(normed, batch))
        return x + self._scaled(self.mlp(self.post_attention_layernorm(x), batch))

    def _scaled(self, y: Tensor) -> Tensor:
        return y if self.multiplier == 1 else y * self.multiplier


def layer_types(config: ModelConfig, default: Sequence[str], known: Sequence[str]) -> list[str]:
    """The config's `layer_types` in today's spelling, or `default` if it has none."""
    stated = checks.listed("layer_types", config.get("layer_types", list(default)))
    types = [_OLD_LAYER_TYPES.get(str(name), name) for name in stated]
    if len(types) < config.num_hidden_layers or any(name not in known for name in types):
        raise ValueError(f"layer_types must have one of {', '.join(known)} for each layer")
    return types[: config.num_hidden_layers]
