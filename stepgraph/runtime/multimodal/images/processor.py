"""What the engine needs of an image processor, and a processed prompt's images."""

import abc
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepgraph.runtime.multimodal.images.reader import ImageItem


class ImageLayout(NamedTuple):
    """What a processor will make of an image. It depends only on the image's size."""

    token_ids: np.ndarray
    """What replaces its placeholder: its image tokens, and any separators between its tiles."""
    grid: tuple[int, int]
    """The rows and columns of its image tokens. With tiles, a row is a tile."""
    pixel_shape: tuple[int, ...]

    @property
    def num_tokens(self) -> int:
        return math.prod(self.grid)


class ImageProcessor(abc.ABC):
    """A checkpoint's preprocessing, with fixed settings. Any thread may call it."""

    image_token: str
    chat_template: Any
    """None leaves the tokenizer's."""
    pixel_dtype: torch.dtype
    digest: bytes
    """Of its settings."""

    @abc.abstractmethod
    def with_options(self, options: dict[str, Any]) -> "ImageProcessor":
        """A processor with these `mm_processor_kwargs` on top, or a `ValueError`."""

    @abc.abstractmethod
    def max_tokens(self) -> int:
        """The most image tokens that it gives one image."""

    @abc.abstractmethod
    def layout(self, size: tuple[int, int]) -> ImageLayout:
        """For an image of (width, height), or a `ValueError` if it cannot take that size."""

    @abc.abstractmethod
    def pixels(self, image: Any, layout: ImageLayout) -> Tensor:
        """From a Pillow image in RGB to a dense tensor on the host, of `layout.pixel_shape`."""

    def normalize(self, pixels: Tensor) -> Tensor:
        """The rest of its work, on the device. Every `with_options` does it alike."""
        return pixels


@dataclass(eq=False, slots=True)
class PromptImage:
    """One image of a prompt. `Request.media` lists them in order."""

    item: ImageItem
    processor: ImageProcessor
    layout: ImageLayout
    key: bytes
    """Images with equal keys have equal features."""
    start: int
    end: int
    """Its image tokens lie in the prompt between these two."""
    is_awaited: bool = False
    """Whether a step to come may need its pixels."""

    @property
    def pixel_bytes(self) -> int:
        return math.prod(self.layout.pixel_shape) * self.processor.pixel_dtype.itemsize
