"""Qwen's image processor, which resizes an image to whole tokens and cuts it into patches.

transformers' own takes seconds to import, and sends eight times the bytes to the device.
"""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.models.families.qwen_vl import QwenVL
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.image_processor_config import read_image_processor_config
from stepgraph.runtime.multimodal.images.processor import ImageLayout, ImageProcessor
from stepgraph.runtime.runner.transfer import upload

_MAX_ASPECT_RATIO = 200
_DEFAULTS = {
    "min_pixels": 56 * 56,
    "max_pixels": 28 * 28 * 1280,
    "do_resize": True,
    "resample": 3,  # Pillow's bicubic filter
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "patch_size": 14,
    "merge_size": 2,
}
_OPTIONS = ("min_pixels", "max_pixels", "size", "do_resize", "resample")
_VIDEO_OPTIONS = ("fps", "do_sample_frames")
"""Qwen's own examples pass them with images too, on which they have no effect."""
_SIZE_KEYS = {
    "shortest_edge": "min_pixels",
    "longest_edge": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
}


class QwenProcessor(ImageProcessor):
    """Its pixels are uint8, in the order that `QwenTower` takes."""

    image_token = "<|image_pad|>"
    pixel_dtype = torch.uint8

    def __init__(self, settings: dict[str, Any], image_token_id: int, chat_template: Any) -> None:
        self.chat_template = chat_template
        self._settings = settings
        self._image_token_id = image_token_id
        self._min_pixels = checks.integer("min_pixels", settings["min_pixels"], 0)
        self._max_pixels = checks.integer("max_pixels", settings["max_pixels"], 1)
        self._resizes = checks.flag("do_resize", settings["do_resize"])
        self._resample = checks.integer("resample", settings["resample"], 0, 5)
        self._patch_size = settings["patch_size"]
        self._merge_size = settings["merge_size"]
        self._token_side = self._patch_size * self._merge_size
        self._scale_and_shift = _scale_and_shift(settings)
        self.digest = hashlib.sha256(repr(settings).encode()).digest()

    @classmethod
    def load(cls, checkpoint: Checkpoint, model: QwenVL) -> "QwenProcessor":
        stated = _with_pixel_limits(read_image_processor_config(checkpoint) or {})
        settings = {name: stated.get(name, default) for name, default in _DEFAULTS.items()}
        for name in ("patch_size", "merge_size"):
            if settings[name] != getattr(model.vision, name):
                expected = f"the vision tower's, {getattr(model.vision, name)}"
                checks.refuse(f"the image processor's {name}", expected, settings[name])
        # The tokenizer reads chat_template.jinja, but not this older file.
        has_template = checkpoint.find("chat_template.json", required_offline=False)
        template = checkpoint.read_json("chat_template.json") if has_template else {}
        return cls(settings, model.image_token_id, template.get("chat_template"))

    def with_options(self, options: dict[str, Any]) -> "QwenProcessor":
        for name in options:
            if name not in _OPTIONS + _VIDEO_OPTIONS:
                known = checks.nearest(name, _OPTIONS)
                raise ValueError(f"mm_processor_kwargs has no {name!r}; {known}")
        given = _with_pixel_limits(options)
        settings = {name: given.get(name, value) for name, value in self._settings.items()}
        return QwenProcessor(settings, self._image_token_id, self.chat_template)

    def max_tokens(self) -> int:
        return max(1, self._max_pixels // self._token_side**2)

    def layout(self, size: tuple[int, int]) -> ImageLayout:
        width, height = size
        side = self._token_side
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise ValueError(
                f"the image is {width} by {height} pixels, and one side may be at most "
                f"{_MAX_ASPECT_RATIO} times the other"
            )
        if not self._resizes and (width % side or height % side):
            raise ValueError(
                f"the image is {width} by {height} pixels, and without do_resize both must be "
                f"multiples of {side}"
            )
        rows, columns = self._grid(height, width)
        num_patches = rows * columns * self._merge_size**2
        return ImageLayout(
            # They take no memory: `min_pixels` can ask for millions, which are then refused.
            token_ids=np.broadcast_to(np.int32(self._image_token_id), rows * columns),
            grid=(rows, columns),
            pixel_shape=(num_patches, self._patch_size, self._patch_size, 3),
        )

    def pixels(self, image: Any, layout: ImageLayout) -> Tensor:
        rows, columns = layout.grid
        size = (columns * self._token_side, rows * self._token_side)
        resized = np.asarray(image.resize(size, self._resample))
        token = (self._merge_size, self._patch_size)
        patches = resized.reshape(rows, *token, columns, *token, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        return torch.from_numpy(patches.copy().reshape(layout.pixel_shape))

    def normalize(self, pixels: Tensor) -> Tensor:
        # `upload` takes int32, so the floats travel as their bits.
        bits = upload(self._scale_and_shift.view(np.int32), pixels.device)
        scale, shift = bits.view(torch.float32)
        return torch.addcmul(shift, pixels, scale)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """The nearest whole tokens, or else the same aspect ratio within the limits on pixels."""
        side = self._token_side
        rows = round(height / side)
        columns = round(width / side)
        num_pixels = rows * columns * side**2
        if self._resizes and num_pixels > self._max_pixels:
            shrink = math.sqrt(height * width / self._max_pixels)
            rows = math.floor(height / shrink / side)
            columns = math.floor(width / shrink / side)
        elif self._resizes and num_pixels < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (height * width))
            rows = math.ceil(height * growth / side)
            columns = math.ceil(width * growth / side)
        return max(1, rows), max(1, columns)


def _with_pixel_limits(given: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and with `size` as `min_pixels` and `max_pixels`, unless it has those."""
    size = checks.mapping("size", given.get("size") or {})
    limits = {
        _SIZE_KEYS[checks.choice("a key of size", key, _SIZE_KEYS)]: size[key] for key in size
    }
    return limits | {name: value for name, value in given.items() if value is not None}


def _scale_and_shift(settings: dict[str, Any]) -> np.ndarray:
    """[2, channels] float32: rescaling and normalizing, as one multiplication and one addition."""
    scale = np.full(3, settings["rescale_factor"] if settings["do_rescale"] else 1.0)
    shift = np.zeros(3)
    if settings["do_normalize"]:
        scale = scale / settings["image_std"]
        shift = (shift - settings["image_mean"]) / settings["image_std"]
    return np.stack([scale, shift]).astype(np.float32)
