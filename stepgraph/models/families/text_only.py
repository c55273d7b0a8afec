"""Running only the language model of a multimodal checkpoint."""

from typing import Any, ClassVar

from stepgraph.config import checks
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig, outer_fields


class TextOnly(CausalLM):
    """A mixin for a decoder whose checkpoint may also hold encoders, which are not loaded.

    Such a checkpoint has the decoder's fields in `text_config`. Its weights are under
    `model.language_model.` or, in transformers' older layout, `language_model.model.`.
    """

    checkpoint_prefixes = ("model.", "language_model.", "model.")
    skipped_modules: ClassVar[tuple[str, ...]]
    """The checkpoint's encoders and projectors."""

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        return super().read_config(cls.decoder_config(config))

    @classmethod
    def decoder_config(cls, config: ModelConfig) -> ModelConfig:
        """The fields that a checkpoint of the decoder alone would have."""
        if config.get("text_config") is None:
            return config
        text = checks.mapping("text_config", config.text_config)
        return ModelConfig(text | outer_fields(config) | cls.head_fields(config))

    @classmethod
    def head_fields(cls, outer: ModelConfig) -> dict[str, Any]:
        """In transformers the LM head belongs to the outer model, so these override the text's."""
        return {"tie_word_embeddings": outer.get("tie_word_embeddings", True)}

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        if any(module in self.skipped_modules for module in checkpoint_name.split(".")):
            return None
        return super().map_weight_name(checkpoint_name)
