"""Wiring image prompts."""

import math
from dataclasses import replace

from stepgraph.config import CompilationMode
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.step.mrope_reference import GRID_FIELDS
from stepgraph.models.families.qwen_vl import QwenVL
from stepgraph.models.families.vision.model import VisionLanguageModel
from stepgraph.models.families.vision_language import TiledModel
from stepgraph.models.layers.rotary import MRotary
from stepgraph.runtime.builder import BuildContext, DeviceResources, ExplainSections, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.images.encoder import ImageEncoder
from stepgraph.runtime.multimodal.images.features import ImageFeatures
from stepgraph.runtime.multimodal.images.gate import ImageGate
from stepgraph.runtime.multimodal.images.input import MAX_IMAGES_PER_PROMPT, ImageInput
from stepgraph.runtime.multimodal.images.mrope import ImageGrids
from stepgraph.runtime.multimodal.images.processor import ImageProcessor
from stepgraph.runtime.multimodal.images.qwen_processor import QwenProcessor
from stepgraph.runtime.multimodal.images.reader import import_pillow
from stepgraph.runtime.multimodal.images.tile_processor import TileProcessor
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.runner.slot_memory import SlotMemory

_DEFAULT_IMAGE_CACHE_BYTES = 2**29
_BATCH_PATCHES = 32768
"""Enough to saturate a GPU. More would only take memory from the KV cache."""
_MAX_TOWER_SHARE = 1 / 4
_MAX_CACHE_SHARE = 1 / 8
"""Of the memory that the weights leave. The first caps the size of an image on a full GPU."""


class ImageBuilder(FeatureBuilder):
    """The vision tower is a second compiled program."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return isinstance(context.model, VisionLanguageModel)

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert isinstance(context.model, VisionLanguageModel)
        self._model = context.model
        self._is_on_demand = _compiles_on_demand(context, self._model)
        if not self._model.is_mostly_for_text:
            import_pillow("Image")
        self._processor = _load_processor(context)
        batch_tokens = _BATCH_PATCHES // self._model.vision.patches_per_token
        largest_image = min(self._processor.max_tokens(), context.plan.limits.max_model_len)
        self._max_tokens = max(batch_tokens, largest_image)
        """Of a batch of images, and so of one image."""

    def compile(self, resources: DeviceResources) -> None:
        self._reserve_memory(resources.budget)
        self._encoder = ImageEncoder(
            self._model.vision,
            self._processor,
            replace(resources.compiler, kernel_server=None),  # it serves only the steps' kernels
            self._max_tokens,
            is_batched=not self.context.config.batch_invariant,
        )
        if not self._is_on_demand:
            self._encoder.compiled  # noqa: B018  (the property compiles it)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        limits = self.context.plan.limits
        features = ImageFeatures(
            self._encoder,
            self._model.image_token_id,
            self._cache_bytes,
            warms_up=not self._is_on_demand,
        )
        gate = ImageGate(
            features.pixels,
            encoded=features.cache,
            # A prompt that cannot be chunked needs all its images at once.
            step_budget=limits.max_num_batched_tokens if limits.chunked_prefill else math.inf,
            failures=self.context.failures,
            ranks=self.context.topology.replica_group,
        )
        self.context.wiring.prefill_gate = gate
        return [*self.make_request_checks(), gate, features]

    def explain(self) -> ExplainSections:
        when = "for the first image" if self._is_on_demand else "at the start"
        lines = [("tower compiled", when), ("most tokens of an image", str(self._max_tokens))]
        return {"Images": lines}

    def make_request_checks(self) -> list[Feature]:
        block_size = self.context.config.block_size
        image_input = ImageInput(self._model, self._processor, block_size, self._max_tokens)
        self.context.wiring.modality = image_input
        return [image_input]

    def _reserve_memory(self, budget: MemoryBudget) -> None:
        """By a bound, since the tower may not run before the KV cache is allocated."""
        plan = self.context.plan
        ranks = self.context.topology.replica_group
        remaining = min(ranks.all_gather_object(budget.remaining)) if ranks else budget.remaining
        if self._is_on_demand:  # it may never see an image, so the KV cache keeps more
            remaining //= 3
        cache_bytes = self.context.config.image_cache_bytes
        if cache_bytes is None:
            cache_bytes = min(_DEFAULT_IMAGE_CACHE_BYTES, int(_MAX_CACHE_SHARE * remaining))
        self._cache_bytes = cache_bytes
        budget.usage["image features"] = cache_bytes

        tower = self._model.vision
        step_tokens = plan.limits.max_num_batched_tokens
        self._max_tokens = min(self._max_tokens, max(step_tokens, plan.limits.max_model_len))
        if plan.device.type != "cuda":
            return
        token_bytes = tower.patches_per_token * tower.activation_elements() * plan.dtype.itemsize
        num_fitting = max(1, int(_MAX_TOWER_SHARE * remaining) // token_bytes)
        self._max_tokens = min(self._max_tokens, num_fitting)
        step_bytes = step_tokens * tower.feature_size * plan.dtype.itemsize
        budget.usage["the tower's activations"] = self._max_tokens * token_bytes + step_bytes


class MRopeBuilder(FeatureBuilder):
    """Adds a kernel to every step, which finds each token's cosines and sines for all layers."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return isinstance(getattr(context.model, "rotary", None), MRotary)

    def declare_tables(self, memory: SlotMemory) -> None:
        max_images = min(MAX_IMAGES_PER_PROMPT, self.context.plan.limits.max_model_len)
        self._grids = memory.table(1 + max_images * GRID_FIELDS)

    def before_compile(self, resources: DeviceResources) -> None:
        plan = self.context.plan
        rotary = self.context.model.rotary
        assert isinstance(rotary, MRotary)
        cos_sin = rotary.allocate(plan.limits.max_num_batched_tokens)
        grids = self._grids.data

        def prepare_mrope(batch: Batch) -> None:
            plan.platform.prepare_mrope(batch, grids, rotary.table, rotary.axes, cos_sin)

        self.context.wiring.input_builders.append(prepare_mrope)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        return [ImageGrids(self._grids)]


def _compiles_on_demand(context: BuildContext, model: VisionLanguageModel) -> bool:
    """Whether the tower is compiled for the first image, and not at the start."""
    config = context.config
    settings = context.plan.compile
    expects_images = config.mm_processor_kwargs or config.limit_mm_per_prompt
    must_compile_now = settings.dump_path or settings.mode is CompilationMode.STOCK_TORCH_COMPILE
    return model.is_mostly_for_text and not (expects_images or must_compile_now)


def _load_processor(context: BuildContext) -> ImageProcessor:
    processor: ImageProcessor
    if isinstance(context.model, QwenVL):
        processor = QwenProcessor.load(context.checkpoint, context.model)
    else:
        assert isinstance(context.model, TiledModel)
        processor = TileProcessor.load(context.config, context.model, context.plan.dtype)
    options = context.config.mm_processor_kwargs
    return processor.with_options(options) if options else processor
