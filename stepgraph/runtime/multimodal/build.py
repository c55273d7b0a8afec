"""Wiring input embeddings, which images and `prompt_embeds` both need."""

from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.images.build import ImageBuilder
from stepgraph.runtime.multimodal.input_embeddings import InputEmbeddingWriter
from stepgraph.runtime.multimodal.prompt_embeddings import PromptEmbeddings


class InputEmbeddingsBuilder(FeatureBuilder):
    """Lets the model read given rows in place of tokens' embeddings: a user's, or an image's."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.enable_prompt_embeds or ImageBuilder.is_enabled(context)

    def before_compile(self, resources: DeviceResources) -> None:
        limits = self.context.plan.limits
        self._embeddings = InputEmbeddings(
            self.context.model, limits.vocab_size, limits.max_num_batched_tokens
        )

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        return [
            PromptEmbeddings(self._embeddings, self.context.config.block_size),
            InputEmbeddingWriter(self._embeddings),
        ]

    def make_request_checks(self) -> list[Feature]:
        vocab_size = self.context.plan.limits.vocab_size
        embeddings = InputEmbeddings(self.context.model, vocab_size, max_tokens=0)
        return [PromptEmbeddings(embeddings, self.context.config.block_size)]
