"""Wiring image prompts."""

import os
from typing import Any

from stepgraph.config import EngineConfig, checks
from stepgraph.models.families.vision_language import VisionLanguageModel
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.encoder_memory import profile_encoder
from stepgraph.runtime.multimodal.images.images import Images
from stepgraph.runtime.multimodal.images.reader import ImageReader

_DEFAULT_IMAGE_CACHE_BYTES = 2**29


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
        profile_encoder(images.dummy_run, resources.budget)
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
