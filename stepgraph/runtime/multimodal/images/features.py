"""Encoding the images that a step reads, and caching their features (vLLM's encoder cache)."""

import functools
import itertools
from collections import OrderedDict

import numpy as np
from torch import Tensor

from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.images.encoder import ImageEncoder
from stepgraph.runtime.multimodal.images.pixel_queue import PixelQueue
from stepgraph.runtime.request import EmbeddingRange, Request, Sequence
from stepgraph.runtime.scheduler.step import Step


class ImageFeatures(Feature):
    """Owns an LRU cache of features, and fills it before the steps that read it."""

    def __init__(
        self, encoder: ImageEncoder, image_token_id: int, cache_bytes: int, warms_up: bool
    ) -> None:
        self.cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self.pixels = PixelQueue(encoded=self.cache)
        self._encoder = encoder
        self._image_token_id = image_token_id
        self._max_cache_bytes = cache_bytes
        self._warms_up = warms_up
        self._cache_bytes = 0
        self._running: dict[int, Request] = {}
        """By slot."""

    def check(self, request: Request) -> None:
        """Register each image's input embeddings."""
        for image in request.media:
            tokens = request.prompt_token_ids[image.start : image.end]
            positions = image.start + np.flatnonzero(tokens == self._image_token_id)
            # Separator tokens between tiles split an image's tokens into contiguous runs.
            breaks = (np.flatnonzero(np.diff(positions) > 1) + 1).tolist()
            for start, end in itertools.pairwise([0, *breaks, len(positions)]):
                fetch = functools.partial(self._feature_slice, image.key, start)
                request.input_embeddings.append(
                    EmbeddingRange(int(positions[start]), end - start, fetch)
                )

    def admit(self, sequence: Sequence) -> None:
        self._running[sequence.slot] = sequence.request

    def release(self, slot: int) -> None:
        self._running.pop(slot, None)

    def before_step(self, step: Step) -> None:
        """Encode the images that the step's chunks read, and that are not cached."""
        if step.num_decodes == len(step.slots):
            return
        layouts = {}
        pixels = []
        for slot, _, start, length in step.prefill_chunks():
            request = self._running[slot]
            for image in request.media:
                is_read = image.start < start + length and start < image.end
                if is_read and image.key not in self.cache and image.key not in layouts:
                    layouts[image.key] = image.layout
                    pixels.append(self.pixels.take(request, image))
        if layouts:
            encoded = self._encoder.encode(list(layouts.values()), pixels)
            self.cache.update(zip(layouts, encoded, strict=True))
            self._cache_bytes += sum(features.nbytes for features in encoded)
        self.pixels.refill()

    def after_step(self, step: Step) -> None:
        # The newest image stays even over budget, since the next prefill chunk may need it.
        while self._cache_bytes > self._max_cache_bytes and len(self.cache) > 1:
            _, evicted = self.cache.popitem(last=False)
            self._cache_bytes -= evicted.nbytes

    def warm_up(self) -> None:
        if self._warms_up:
            self._encoder.warm_up()

    def on_idle(self) -> None:
        self.pixels.refill()

    def on_cache_reset(self) -> None:
        self.cache.clear()
        self._cache_bytes = 0

    def _feature_slice(self, key: bytes, offset: int, begin: int, end: int) -> Tensor:
        self.cache.move_to_end(key)
        return self.cache[key][offset + begin : offset + end]
