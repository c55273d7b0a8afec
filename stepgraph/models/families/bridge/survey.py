"""Finding out, from a few tokens, what attention a transformers model asks for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.models.families.bridge.channel import Channel
from stepgraph.models.layers.attention import Attention

_UNDERSTOOD = {"scaling", "softcap", "sliding_window", "dropout", "is_causal"}
_BOOKKEEPING = {"position_ids", "cache_position", "position_embeddings", "layer_idx"}


@dataclasses.dataclass
class Survey(Channel):
    """Notes the layer that each call needs. In its own attention, a token sees only itself."""

    longest: int
    layers: dict[nn.Module, Attention] = dataclasses.field(default_factory=dict)
    window: int | None = None

    def for_mask(self, mask_function: Callable[..., Tensor]) -> "Survey":
        return dataclasses.replace(self, window=_window_of(mask_function, self.longest))

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        (_, heads, _, size), kv_heads = query.shape, key.shape[1]
        for name in options.keys() - _UNDERSTOOD - _BOOKKEEPING:
            if options[name] is not None and not isinstance(options[name], bool):
                raise ValueError(f"its attention takes {name!r}")
        if self.window is None:
            raise ValueError("its attention is not causal, or not over a sliding window")
        if module in self.layers:
            raise ValueError("one of its layers attends more than once")
        if key.shape != value.shape or key.shape[2] != query.shape[2]:
            raise ValueError("its queries, keys and values differ in size or in number")
        scale, softcap = options.get("scaling"), options.get("softcap")
        self.layers[module] = Attention(heads, kv_heads, size, scale, self.window, softcap)
        # Queries and keys count too, so that a token's leak into another's is seen there as well.
        mixed = query.tanh() + (key.tanh() + value).repeat_interleave(heads // kv_heads, 1)
        return mixed.transpose(1, 2)


def _window_of(mask_function: Callable[..., Tensor], longest: int) -> int | None:
    """0 for a plain causal mask, and None for one that is not a window either."""
    keys = torch.arange(longest, device="cpu")
    first = torch.zeros((), dtype=torch.long, device="cpu")
    queries = torch.linspace(0, longest - 1, 13, dtype=torch.float64, device="cpu").long()[:, None]
    visible = mask_function(first, first, queries, keys[None])
    window = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        return None
    return window if window < longest else 0
