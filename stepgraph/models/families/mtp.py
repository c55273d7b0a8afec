"""DeepSeek-V3's multi-token prediction: the layer that a checkpoint holds after its last one."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.deepseek import DeepSeekV2
from stepgraph.models.families.eagle import DraftHead
from stepgraph.models.families.llama import norm
from stepgraph.models.layers.linear import Linear

_BESIDE_THE_LAYER = ("embed_tokens.", "enorm.", "hnorm.", "eh_proj.", "shared_head.")


class PredictionLayer(DraftHead, DeepSeekV2):
    """Of several such layers it takes the first, and uses that for every draft."""

    renames: ClassVar = {"shared_head.norm.": "norm.", "shared_head.head.": "lm_head."}

    def __init__(self, config: ModelConfig) -> None:
        alone = {"num_hidden_layers": 1, "tie_word_embeddings": False}
        fields = config.fields | alone | {"layer_index": config.num_hidden_layers}
        super().__init__(ModelConfig(fields, config.max_model_len))
        size, self.prefix = config.hidden_size, f"model.layers.{config.num_hidden_layers}."
        self.enorm, self.hnorm = norm(config, size), norm(config, size)
        self.eh_proj = Linear(2 * size, size)

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """It is given the target's config, which the target's class has read."""
        return ModelConfig(config.fields)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return super().mlp(config, config.layer_index)

    def own_name(self, stored: str) -> str | None:
        if not stored.startswith(self.prefix):
            return None
        name = stored.removeprefix(self.prefix)
        return super().own_name(name if name.startswith(_BESIDE_THE_LAYER) else f"layers.0.{name}")

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        both = [self.enorm(self.embed_tokens(tokens)), self.hnorm(batch.hidden)]
        x = self.eh_proj(torch.cat(both, -1))
        return self.norm(self.layers[0](x, self.rotary, batch))
