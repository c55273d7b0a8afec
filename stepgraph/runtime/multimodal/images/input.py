"""Reading a call's images in threads, and replacing their placeholders with tokens."""

import contextlib
import functools
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from stepgraph.compile.thread_pool import ThreadPool
from stepgraph.models.families.vision.model import VisionLanguageModel
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.engine.prompt import Prompt
from stepgraph.runtime.multimodal.images.processor import ImageLayout, ImageProcessor, PromptImage
from stepgraph.runtime.multimodal.images.reader import ImageItem, ImageReader
from stepgraph.runtime.request import Request

MAX_IMAGES_PER_PROMPT = 1024
_MAX_THREADS = 16
_MAX_PROCESSORS = 64
"""How many sets of prompts' `mm_processor_kwargs` have their processor cached."""


def image_threads(name: str) -> ThreadPool:
    """Decoding, hashing and resizing all release the GIL."""
    return ThreadPool(min(_MAX_THREADS, os.cpu_count() or 1), name)


class _Reading(NamedTuple):
    processor: ImageProcessor
    result: Future[tuple[ImageItem, ImageLayout]]


class ImageInput(Modality):
    """Owns the threads that decode each image once, so that a bad one is refused before it runs.

    They keep a file's bytes, and not its pixels.
    """

    name = "image"
    is_optional = True
    takes_processor_options = True

    def __init__(
        self,
        model: VisionLanguageModel,
        processor: ImageProcessor,
        block_size: int,
        max_image_tokens: int,
    ) -> None:
        self.image_token = processor.image_token
        self.chat_template = processor.chat_template
        self._image_token_id = model.image_token_id
        self._is_mostly_for_text = model.is_mostly_for_text
        self._processor = processor
        self._processors: dict[str, ImageProcessor] = {}
        self._block_size = block_size
        self._max_image_tokens = max_image_tokens

    @functools.cached_property
    def _reader(self) -> ImageReader:
        return ImageReader()

    @functools.cached_property
    def _threads(self) -> ThreadPool:
        return image_threads("stepgraph image reader")

    def start_reading(
        self, prompt: Prompt, started: dict[int, Any], cleanup: contextlib.ExitStack
    ) -> None:
        if len(prompt.media) > MAX_IMAGES_PER_PROMPT:
            raise ValueError(
                f"it has {len(prompt.media)} images, and the limit is {MAX_IMAGES_PER_PROMPT}"
            )
        processor = self._processor_with(prompt.processor_options)
        readings = []
        for source in prompt.media:
            # Two threads must not read one object: Pillow decodes an open file on first use.
            if id(source) not in started:
                read = self._threads.submit(self._reader.read, source)
                cleanup.callback(read.cancel)
                started[id(source)] = (source, read)  # with it, so that its id is not reused
            laid_out = self._threads.submit(_lay_out, started[id(source)][1], processor)
            cleanup.callback(laid_out.cancel)
            readings.append(_Reading(processor, laid_out))
        prompt.media = readings

    def attach(
        self, tokens: np.ndarray, items: list[_Reading]
    ) -> tuple[np.ndarray, Sequence[PromptImage]]:
        """Replace each placeholder with its image's tokens."""
        if self._is_mostly_for_text and not items:
            return tokens, ()
        placeholders = np.flatnonzero(tokens == self._image_token_id)
        if len(placeholders) != len(items):
            raise ValueError(
                f"the prompt has {len(placeholders)} of the placeholder {self.image_token}, and "
                f"multi_modal_data has {len(items)} images; write one for each image"
            )
        parts = []
        images = []
        text_start = 0
        num_added = 0  # how much longer the earlier images have made the prompt
        for placeholder, (processor, result) in zip(placeholders.tolist(), items, strict=True):
            item, layout = result.result()
            self._check_size(item, layout)
            parts += [tokens[text_start:placeholder], layout.token_ids]
            positions = np.flatnonzero(layout.token_ids == self._image_token_id)
            start, last = (placeholder + num_added + positions[[0, -1]]).tolist()
            key = item.digest + processor.digest
            images.append(PromptImage(item, processor, layout, key, start, last + 1))
            text_start = placeholder + 1
            num_added += len(layout.token_ids) - 1
        return np.concatenate([*parts, tokens[text_start:]]), images

    def check(self, request: Request) -> None:
        """Add each image to the block hashes. They are chained, so its first block is enough."""
        keys = request.block_extra_keys
        for image in request.media:
            block = image.start // self._block_size
            keys += [b""] * (block + 1 - len(keys))
            keys[block] += image.key

    def _processor_with(self, options: dict[str, Any]) -> ImageProcessor:
        if not options:
            return self._processor
        key = repr(options)
        processor = self._processors.get(key)
        if processor is None:
            if len(self._processors) >= _MAX_PROCESSORS:
                self._processors.clear()
            processor = self._processor.with_options(options)
            self._processors[key] = processor
        return processor

    def _check_size(self, item: ImageItem, layout: ImageLayout) -> None:
        if layout.num_tokens > self._max_image_tokens:
            width, height = item.size
            raise ValueError(
                f"an image of {width} by {height} pixels takes {layout.num_tokens} tokens, and the "
                f"vision tower has memory for {self._max_image_tokens}; shrink it, as "
                "mm_processor_kwargs can"
            )


def _lay_out(read: Future[ImageItem], processor: ImageProcessor) -> tuple[ImageItem, ImageLayout]:
    """Threads take jobs in order, so `read` is running or done."""
    item = read.result()
    return item, processor.layout(item.size)
