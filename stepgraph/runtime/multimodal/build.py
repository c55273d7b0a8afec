"""Wiring the prompts that bring more than token ids: audio, images and prompt embeddings."""

import os
from collections.abc import Callable
from typing import Any

import torch

from stepgraph.config import EngineConfig, checks
from stepgraph.models.families.vision_language import VisionLanguageModel
from stepgraph.models.families.whisper.init_tokens import start_token
from stepgraph.models.families.whisper.model import Whisper
from stepgraph.models.families.whisper.spectrogram import check_feature_extractor
from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.models.loading.generation_config import read_generation_config
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.audio import MAX_CLIPS_PER_BATCH, Audio
from stepgraph.runtime.multimodal.audio_input import AudioInput
from stepgraph.runtime.multimodal.image_reader import ImageReader
from stepgraph.runtime.multimodal.images import Images
from stepgraph.runtime.multimodal.input_embeddings import InputEmbeddingWriter
from stepgraph.runtime.multimodal.prompt_embeddings import PromptEmbeddings
from stepgraph.runtime.runner.memory_budget import MemoryBudget

_DEFAULT_IMAGE_CACHE_BYTES = 2**29


class AudioBuilder(FeatureBuilder):
    """Whisper's encoder is a second compiled program."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return isinstance(context.model, Whisper)

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert isinstance(context.model, Whisper)
        self._model = context.model

    def compile(self, resources: DeviceResources) -> None:
        encoder = self._model.encoder
        self._encoder = resources.compiler.compile(
            encoder,
            dump_folder="encoder",
            hidden=resources.buffers.hidden[:1],
            max_tokens=MAX_CLIPS_PER_BATCH * encoder.num_frames,
        )

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        audio_input = self.make_request_checks()
        audio = Audio(self._model, self._encoder.forward, resources.buffers)
        _profile_encoder(audio.dummy_run, resources.budget)
        return [*audio_input, audio]

    def make_request_checks(self) -> list[Feature]:
        context = self.context
        model_config = context.plan.model_config
        num_samples = self._model.encoder.num_samples
        check_feature_extractor(context.checkpoint, model_config.num_mel_bins, num_samples)
        generation = read_generation_config(
            context.checkpoint, model_config, context.config.generation_config
        )
        audio_input = AudioInput(start_token(generation, model_config), num_samples)
        context.wiring.modality = audio_input
        return [audio_input]


class ImageBuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return isinstance(context.model, VisionLanguageModel)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        cache_bytes = self.context.config.image_cache_bytes
        if cache_bytes is None:
            cache_bytes = min(_DEFAULT_IMAGE_CACHE_BYTES, resources.budget.remaining // 8)
        images = self._make_modality(cache_bytes)
        resources.budget.usage["image features"] = cache_bytes
        _profile_encoder(images.dummy_run, resources.budget)
        return [images]

    def make_request_checks(self) -> list[Feature]:
        return [self._make_modality(cache_bytes=0)]

    def _make_modality(self, cache_bytes: int) -> Images:
        config = self.context.config
        model = self.context.model
        assert isinstance(model, VisionLanguageModel)
        options = config.mm_processor_kwargs or {}
        images = Images(
            model,
            reader=ImageReader(),
            processor=_load_processor(model, config, options),
            processor_options=options,
            block_size=config.block_size,
            cache_bytes=cache_bytes,
        )
        self.context.wiring.modality = images
        return images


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


def _profile_encoder(dummy_run: Callable[[], None], budget: MemoryBudget) -> None:
    if budget.device.type == "cuda":
        torch.cuda.empty_cache()
        budget.measure("compiler")
        dummy_run()
        budget.measure("the encoder's activations")


def _load_processor(
    model: VisionLanguageModel, config: EngineConfig, options: dict[str, Any]
) -> Any:
    try:
        processor = model.load_processor(
            os.path.expanduser(config.model),
            revision=config.revision,
            access=config.hub_access,
            trust_remote_code=config.trust_remote_code,
        )
        known = processor.image_processor.to_dict()
    except Exception as error:  # each of its files fails with another type
        raise ValueError(f"cannot load the image processor of {config.model!r}: {error}") from error
    unknown = options.keys() - known.keys()
    if unknown:
        name = min(unknown)
        raise ValueError(f"mm_processor_kwargs has no {name!r}; {checks.nearest(name, known)}")
    return processor
