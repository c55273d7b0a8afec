"""Mistral 3 as a text model. Its decoder is Mistral's (Small 3.1 and 3.2), or Ministral 3."""

from typing import ClassVar

from torch import Tensor

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import SLIDING, ModelConfig, uniform_window
from stepgraph.models.families.llama import SelfAttention
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.families.text_only import TextOnly
from stepgraph.models.layers.attention import split_heads
from stepgraph.models.layers.rotary import Rotary

_BETA = "llama_4_scaling_beta"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_MINISTRAL3_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _ORIGINAL_LENGTH: 16384,
    _BETA: 0.1,
}


class QueryScaledAttention(SelfAttention):
    """Queries grow with the logarithm of how many original contexts precede them, as in Llama 4."""

    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__(config, window=window)
        self.beta = float(config.rope[_BETA])
        length = config.rope.get(_ORIGINAL_LENGTH)
        self.original_length = checks.integer(f"{_ORIGINAL_LENGTH} in rope_parameters", length, 1)

    def forward(self, x: Tensor, rotary: Rotary | None, batch: Batch) -> Tensor:
        assert rotary is not None
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        scale = 1 + self.beta * (batch.positions // self.original_length).float().log1p()
        # The scale commutes with RoPE, which must come last to be fused into attention.
        query = rotary((query * scale[:, None, None]).to(query.dtype), batch.positions)
        key = rotary(key, batch.positions)
        return self.o_proj(self.attention(query, key, value, batch))


class Mistral3(TextOnly, Mistral):
    skipped_modules = ("vision_tower", "multi_modal_projector")

    @classmethod
    def with_decoder(cls, config: ModelConfig) -> type["Mistral3"]:
        """The class for the decoder that `text_config` names."""
        decoders = {"mistral": Mistral3, "ministral3": Ministral3}
        model_type = checks.mapping("text_config", config.text_config).get("model_type", "mistral")
        return decoders[checks.choice("model_type in text_config", model_type, decoders)]

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        return SelfAttention(config, window=uniform_window(config, layer, SLIDING))


class Ministral3(Mistral3):
    defaults: ClassVar = Mistral.defaults | {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(config)
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            config = ModelConfig(config.fields | {"rope_parameters": _MINISTRAL3_ROPE})
        checks.number(f"{_BETA} in rope_parameters", config.rope.get(_BETA), 0)
        return config

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        if not config.rope[_BETA]:
            return super().self_attention(config, layer)
        return QueryScaledAttention(config, uniform_window(config, layer, SLIDING))
