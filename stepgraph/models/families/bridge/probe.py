"""Discovering a transformers model's attention layers, by running a few tokens through it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.models.families.bridge.attention import AttentionHandler
from stepgraph.models.layers.attention import Attention

_SUPPORTED_OPTIONS = {"scaling", "softcap", "sliding_window", "dropout", "is_causal"}
_IGNORED_OPTIONS = {"position_ids", "cache_position", "position_embeddings", "layer_idx"}


@dataclasses.dataclass
class AttentionProbe(AttentionHandler):
    """Records the `Attention` layer that each calling module needs.

    In place of attention it computes a function of each token alone, so any mixing of tokens
    that shows in the output happened outside attention.
    """

    max_model_len: int
    layers: dict[nn.Module, Attention] = dataclasses.field(default_factory=dict)
    window: int | None = None

    def for_mask(self, mask_function: Callable[..., Tensor]) -> "AttentionProbe":
        return dataclasses.replace(self, window=_window_of(mask_function, self.max_model_len))

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        _, num_heads, _, head_dim = query.shape
        num_kv_heads = key.shape[1]
        for name in options.keys() - _SUPPORTED_OPTIONS - _IGNORED_OPTIONS:
            if options[name] is not None and not isinstance(options[name], bool):
                raise ValueError(f"its attention takes {name!r}")
        if self.window is None:
            raise ValueError("its attention is not causal, or not over a sliding window")
        if module in self.layers:
            raise ValueError("one of its layers attends more than once")
        if key.shape != value.shape or key.shape[2] != query.shape[2]:
            raise ValueError("its queries, keys and values differ in size or in number")
        self.layers[module] = Attention(
            num_heads,
            num_kv_heads,
            head_dim,
            scale=options.get("scaling"),
            window=self.window,
            softcap=options.get("softcap"),
        )
        # The output depends on queries and keys too, so that mixing of tokens in them also shows.
        output = query.tanh() + (key.tanh() + value).repeat_interleave(num_heads // num_kv_heads, 1)
        return output.transpose(1, 2)


def _window_of(mask_function: Callable[..., Tensor], max_model_len: int) -> int | None:
    """The mask's sliding window: 0 if it is plain causal, and None if it is neither."""
    keys = torch.arange(max_model_len, device="cpu")
    zero = torch.zeros((), dtype=torch.long, device="cpu")
    sample = torch.linspace(0, max_model_len - 1, 13, dtype=torch.float64, device="cpu")
    queries = sample.long()[:, None]
    visible = mask_function(zero, zero, queries, keys[None])  # batch 0, head 0
    window = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        return None
    return window if window < max_model_len else 0
