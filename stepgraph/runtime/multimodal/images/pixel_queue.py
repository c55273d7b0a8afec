"""Decoding and preprocessing images in threads, ahead of the steps that need them."""

import functools
from collections import deque
from collections.abc import Container
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from stepgraph.compile.thread_pool import ThreadPool
from stepgraph.runtime.multimodal.images.input import image_threads
from stepgraph.runtime.multimodal.images.processor import PromptImage
from stepgraph.runtime.multimodal.images.reader import ImageReader
from stepgraph.runtime.request import Request

MAX_BYTES_AHEAD = 2**29


class _Job(NamedTuple):
    request: Request
    image: PromptImage
    pixels: Future[Tensor]


class PixelQueue:
    """Owns the images that await the tower, and up to `MAX_BYTES_AHEAD` of their pixels.

    They are processed in the order of their arrival, but for those that a step asks for sooner.
    Only the step loop calls it.
    """

    def __init__(self, encoded: Container[bytes]) -> None:
        """`encoded` has the keys of the images that need no pixels."""
        self._encoded = encoded
        self._waiting: deque[tuple[Request, PromptImage]] = deque()
        self._jobs: dict[bytes, _Job] = {}
        self._num_bytes = 0

    @functools.cached_property
    def _reader(self) -> ImageReader:
        return ImageReader()

    @functools.cached_property
    def _threads(self) -> ThreadPool:
        return image_threads("stepgraph image processor")

    def add(self, request: Request) -> None:
        for image in request.media:
            if not image.is_awaited:
                image.is_awaited = True
                self._waiting.append((request, image))
        self._start_what_fits()

    def start(self, request: Request, image: PromptImage) -> Future[Tensor]:
        """Its pixels. They may go past the limit by what one step encodes."""
        if image.key not in self._jobs:
            image.is_awaited = True
            pixels = self._threads.submit(_process, self._reader, image)
            self._jobs[image.key] = _Job(request, image, pixels)
            self._num_bytes += image.pixel_bytes
        return self._jobs[image.key].pixels

    def take(self, request: Request, image: PromptImage) -> Tensor:
        """Its pixels, which the queue then forgets."""
        pixels = self.start(request, image)
        self._remove(image.key)
        image.is_awaited = False
        return pixels.result()

    def wait(self, request: Request, image: PromptImage) -> BaseException | None:
        """Wait for its pixels, or return what went wrong. The next call then tries again."""
        error = self.start(request, image).exception()
        if error is not None:
            self._remove(image.key)
        return error

    def refill(self) -> None:
        """Drop the pixels that no step will take, as after an abort or a prefix cache hit."""
        for key, job in list(self._jobs.items()):
            if not _is_needed(job.request, job.image):
                job.pixels.cancel()
                self._remove(key)
        self._start_what_fits()

    def _start_what_fits(self) -> None:
        while self._waiting:
            request, image = self._waiting[0]
            if _is_needed(request, image) and image.key not in self._encoded:
                if self._jobs and self._num_bytes + image.pixel_bytes > MAX_BYTES_AHEAD:
                    return
                self.start(request, image)
            else:
                image.is_awaited = False
            self._waiting.popleft()

    def _remove(self, key: bytes) -> None:
        self._num_bytes -= self._jobs.pop(key).image.pixel_bytes


def _is_needed(request: Request, image: PromptImage) -> bool:
    return image.is_awaited and not request.finished


def _process(reader: ImageReader, image: PromptImage) -> Tensor:
    return image.processor.pixels(reader.pixels(image.item), image.layout)
