"""The base class of models that take images."""

from typing import ClassVar

from stepgraph.models.backbone import MODEL_PARALLEL_ARGUMENTS
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.vision.tower import VisionTower
from stepgraph.models.layers.linear import LinearBase


class VisionLanguageModel(CausalLM):
    """A mixin for a decoder that owns a vision tower, whose features are its input embeddings."""

    modality = "image"
    unsupported_arguments: ClassVar[tuple[str, ...]] = (*MODEL_PARALLEL_ARGUMENTS, "runner")
    is_mostly_for_text: ClassVar[bool] = False
    """Then a start pays nothing for images but the tower's weights, and any token id is text."""
    vision: VisionTower
    image_token_id: int

    def add_tower(self, tower: VisionTower, image_token_id: int) -> None:
        """LoRA and quantization apply to the decoder alone."""
        self.vision = tower
        self.image_token_id = image_token_id
        for module in tower.modules():
            module.supports_lora = False  # type: ignore[assignment]
            if isinstance(module, LinearBase):
                module.packable = False
