"""Multi-token prediction (MTP): a drafter that is stored in its target's checkpoint."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.config import FULL, ModelConfig
from stepgraph.models.families.deepseek import DeepSeekV2
from stepgraph.models.families.deepseek_v32 import DeepSeekV32
from stepgraph.models.families.eagle import DraftHead
from stepgraph.models.families.glm4_moe import Glm4MoE
from stepgraph.models.families.llama import norm
from stepgraph.models.families.qwen3_5 import Qwen35, Qwen35MoE
from stepgraph.models.families.qwen3_next import Qwen3Next
from stepgraph.models.layers.linear import Linear

# A checkpoint stores these under the MTP layer's name. Here they are outside the decoder layer.
_TOP_LEVEL_MODULES = ("embed_tokens.", "enorm.", "hnorm.", "eh_proj.", "shared_head.")


class TrailingLayerMTP(DraftHead):
    """A mixin for the first layer after a checkpoint's decoder layers. It drafts every position."""

    renames: ClassVar = {"shared_head.norm.": "norm.", "shared_head.head.": "lm_head."}

    def __init__(self, config: ModelConfig) -> None:
        overrides = {
            "num_hidden_layers": 1,
            "tie_word_embeddings": False,
            "layer_index": config.num_hidden_layers,
        }
        super().__init__(ModelConfig(config.fields | overrides, config.max_model_len))
        size = config.hidden_size
        self.prefix = f"model.layers.{config.num_hidden_layers}."
        self.enorm = norm(config, size)
        self.hnorm = norm(config, size)
        self.eh_proj = Linear(2 * size, size)

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """The config is the target's, which the target's class has already resolved."""
        return ModelConfig(config.fields)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return super().mlp(config, config.layer_index)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        if not checkpoint_name.startswith(self.prefix):
            return None
        name = checkpoint_name.removeprefix(self.prefix)
        if not name.startswith(_TOP_LEVEL_MODULES):
            name = f"layers.0.{name}"
        return super().map_weight_name(name)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        inputs = [self.enorm(self.embed_tokens(tokens)), self.hnorm(batch.hidden)]
        x = self.eh_proj(torch.cat(inputs, -1))
        return self.norm(self.layers[0](x, self.rotary, batch))


class DeepSeekMTP(TrailingLayerMTP, DeepSeekV2):
    """With MLA."""


class DeepSeekV32MTP(TrailingLayerMTP, DeepSeekV32):
    """With sparse MLA, and an indexer of its own."""


class Glm4MoEMTP(TrailingLayerMTP, Glm4MoE):
    """With GLM's attention. From GLM-4.6 on, the embedding and LM head are the target's."""


class Qwen3NextMTP(DraftHead, Qwen3Next):
    """The tensors under `mtp.`: one attention layer. The embedding and LM head are the target's."""

    def __init__(self, config: ModelConfig) -> None:
        overrides = {"num_hidden_layers": 1, "layer_types": [FULL], "tie_word_embeddings": False}
        overrides |= {"mlp_only_layers": [], "decoder_sparse_step": 1}  # these count the target's
        super().__init__(ModelConfig(config.fields | overrides, config.max_model_len))
        self.pre_fc_norm_embedding = self.make_norm(config)
        self.pre_fc_norm_hidden = self.make_norm(config)
        # Qwen's and AutoRound's exports leave it in 16 bits, so dummy weights must too.
        self.fc = Linear(2 * config.hidden_size, config.hidden_size, packable=False)

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """The config is the target's, which the target's class has already resolved."""
        return ModelConfig(config.fields)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """Only the first layer drafts, at every position."""
        name = checkpoint_name.removeprefix("mtp.")
        is_later_layer = name.startswith("layers.") and not name.startswith("layers.0.")
        return None if name == checkpoint_name or is_later_layer else name

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        embedding = self.pre_fc_norm_embedding(self.embed_tokens(tokens))
        x = self.fc(torch.cat([embedding, self.pre_fc_norm_hidden(batch.hidden)], -1))
        return self.norm(self.layers[0](x, self.rotary, batch))


class Qwen35MTP(Qwen3NextMTP, Qwen35):
    """With Qwen3.5's dense MLP."""


class Qwen35MoEMTP(Qwen3NextMTP, Qwen35MoE):
    """With Qwen3.5's experts."""
