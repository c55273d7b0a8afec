"""The processors of Idefics3 and LLaVA, which are transformers' own and give square tiles."""

import functools
import hashlib
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.config import EngineConfig, checks
from stepgraph.models.families.vision_language import TiledModel
from stepgraph.runtime.multimodal.images.processor import ImageLayout, ImageProcessor
from stepgraph.runtime.multimodal.images.reader import MAX_PIXELS, import_pillow

_LAYOUT_CACHE_SIZE = 4096
_MAX_EDGE = 4096
"""Of any size among the options. Idefics3's processor stops there too."""
_TILE_SIZES = ("max_image_size", "crop_size", "pad_size")
_ONLY_SHAPES = {"resample": 0, "do_rescale": False, "do_normalize": False}
"""These make the processor several times as fast, and change no shape."""


class TileProcessor(ImageProcessor):
    """Wraps transformers' processor, and owns a cache of layouts by image size."""

    def __init__(
        self, processor: Any, options: dict[str, Any], model: TiledModel, dtype: torch.dtype
    ) -> None:
        self.image_token = processor.image_token
        self.chat_template = processor.chat_template
        self.pixel_dtype = dtype
        self._processor = processor
        self._options = options
        self._model = model
        self._pillow = import_pillow("Image")
        self._settings = processor.image_processor.to_dict() | options
        settings = processor.image_processor.to_json_string(), sorted(options.items())
        self.digest = hashlib.sha256(repr(settings).encode()).digest()
        self._cached_layout = functools.lru_cache(_LAYOUT_CACHE_SIZE)(self._find_layout)

    @classmethod
    def load(cls, config: EngineConfig, model: TiledModel, dtype: torch.dtype) -> "TileProcessor":
        import_pillow("Image")
        try:
            processor = model.load_processor(
                os.path.expanduser(config.model),
                revision=config.revision,
                access=config.hub_access,
                trust_remote_code=config.trust_remote_code,
            )
        except Exception as error:  # each of its files fails with another type
            raise ValueError(
                f"cannot load the image processor of {config.model!r}: {error}"
            ) from error
        return cls(processor, {}, model, dtype)

    def with_options(self, options: dict[str, Any]) -> "TileProcessor":
        for name, value in options.items():
            if name not in self._settings:
                known = checks.nearest(name, self._settings)
                raise ValueError(f"mm_processor_kwargs has no {name!r}; {known}")
            if name == "size" or name in _TILE_SIZES:
                smallest = 1 if name == "size" else self._model.vision.tile_size
                for edge in _edges(value):
                    checks.integer(f"{name} in mm_processor_kwargs", edge, smallest, _MAX_EDGE)
        changed = TileProcessor(
            self._processor, self._options | options, self._model, self.pixel_dtype
        )
        # A bad value must show now, and not when a step waits for the pixels.
        blank = self._pillow.new("RGB", (self._model.vision.tile_size,) * 2)
        changed.layout(blank.size)
        changed._process(blank)
        return changed

    def max_tokens(self) -> int:
        """A large square has the most tiles."""
        return self.layout((2048, 2048)).num_tokens

    def layout(self, size: tuple[int, int]) -> ImageLayout:
        return self._cached_layout(size)

    def pixels(self, image: Any, layout: ImageLayout) -> Tensor:
        tiles = self._process(image)["pixel_values"]
        return tiles.reshape(layout.pixel_shape).to(self.pixel_dtype).contiguous()

    def _find_layout(self, size: tuple[int, int]) -> ImageLayout:
        """By running the processor on a blank image."""
        width, height = size
        if self._most_pixels(size) > MAX_PIXELS:
            raise ValueError(
                f"the image is {width} by {height} pixels, and so narrow that it would have over "
                f"{MAX_PIXELS:,} once resized and padded"
            )
        processed = self._process(self._pillow.new("RGB", size), **_ONLY_SHAPES)
        token_ids = processed["input_ids"][0].int().numpy()
        tiles = processed["pixel_values"].flatten(0, -4)

        tower = self._model.vision
        if tiles.shape[2:] != (tower.tile_size, tower.tile_size):
            raise ValueError(
                f"the processor makes tiles of {tiles.shape[3]} by {tiles.shape[2]} pixels, and "
                f"the model sees {tower.tile_size} by {tower.tile_size}; check mm_processor_kwargs"
            )
        num_tokens = np.count_nonzero(token_ids == self._model.image_token_id)
        if num_tokens != len(tiles) * tower.tokens_per_tile:
            raise ValueError(
                f"the processor gives an image {num_tokens} tokens, and the model sees "
                f"{tower.tokens_per_tile} in each of its {len(tiles)} tiles; check that "
                "processor_config.json belongs to this checkpoint"
            )
        return ImageLayout(token_ids, (len(tiles), tower.tokens_per_tile), tuple(tiles.shape))

    def _most_pixels(self, size: tuple[int, int]) -> int:
        """Roughly the largest that the processor makes an image on its way to tiles."""
        settings = self._settings
        tile_size = self._model.vision.tile_size
        if settings.get("do_pad") and hasattr(self._processor.image_processor, "pad_to_square"):
            return max(size) ** 2
        if not settings.get("do_resize"):
            return max(size[0], tile_size) * max(size[1], tile_size)
        if "longest_edge" in str(settings.get("size")):
            return _MAX_EDGE**2
        shortest_edge = max(tile_size, min(_edges(settings.get("size")), default=0))
        return shortest_edge**2 * max(size) // min(size)

    def _process(self, image: Any, **overrides: Any) -> Any:
        try:
            with torch.device("cpu"):
                return self._processor(
                    images=[image],
                    text=self.image_token,
                    add_special_tokens=False,
                    return_tensors="pt",
                    **self._options | overrides,
                )
        except Exception as error:  # an odd size or a bad setting can raise any type
            raise ValueError(
                f"the processor fails on an image of {image.width} by {image.height}: {error}"
            ) from error


def _edges(size: Any) -> list[Any]:
    """The numbers in a size, which transformers takes as one, as a pair or by name."""
    if isinstance(size, dict):
        size = list(size.values())
    edges = size if isinstance(size, list | tuple) else [size]
    return [edge for edge in edges if edge]
