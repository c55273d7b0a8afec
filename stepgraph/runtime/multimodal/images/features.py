"""Which images each step encodes, and the cache of their features (vLLM's encoder cache)."""

import functools
import itertools
from collections import OrderedDict

import numpy as np
from torch import Tensor

from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.images.encoder import ImageEncoder
from stepgraph.runtime.multimodal.images.pixel_queue import PixelQueue
from stepgraph.runtime.multimodal.images.processor import PromptImage
from stepgraph.runtime.request import EmbeddingRange, Request, Sequence
from stepgraph.runtime.scheduler.step import Step


class ImageFeatures(Feature):
    """Owns an LRU cache of features, and fills it before the steps that read it.

    It is also the scheduler's `PrefillGate`. A step encodes up to `step_budget` image tokens, or
    one larger image. It does not wait for pixels while another call's requests could decode. Among
    one call's it does: nobody sees that wait, and their batches then do not depend on timing.
    """

    def __init__(
        self,
        encoder: ImageEncoder,
        image_token_id: int,
        cache_bytes: int,
        step_budget: float,
        always_waits: bool,
        warms_up: bool,
    ) -> None:
        """`always_waits` is for ranks whose schedulers must decide alike."""
        self._encoder = encoder
        self._image_token_id = image_token_id
        self._max_cache_bytes = cache_bytes
        self._step_budget = step_budget
        self._always_waits = always_waits
        self._warms_up = warms_up
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._cache_bytes = 0
        self._pixels = PixelQueue(encoded=self._cache)
        self._running: dict[int, Request] = {}
        """By slot."""
        self._planned: dict[bytes, int] = {}
        """The tokens of each image that the next step's budget covers, by key."""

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

    def expect(self, sequence: Sequence) -> None:
        if sequence.request.media:
            self._pixels.add(sequence.request)

    def limit_chunk(self, sequence: Sequence, start: int, end: int, must_advance: bool) -> int:
        request = sequence.request
        for image in request.media:
            if image.start >= end:
                break
            if image.end <= start:
                image.is_awaited = False
            elif image.key not in self._cache and image.key not in self._planned:
                is_forced = must_advance and image.start <= start
                if not (is_forced or self._can_encode(request, image)):
                    return max(start, image.start)
                self._planned[image.key] = image.layout.num_tokens
        return end

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        self._running[slot] = sequence.request
        return True

    def release(self, slot: int) -> None:
        self._running.pop(slot, None)

    def before_step(self, step: Step) -> None:
        """Encode the images that the step's chunks read, and that are not cached."""
        self._planned.clear()
        if step.num_decodes == len(step.slots):
            return
        layouts = {}
        pixels = []
        for slot, _, start, length in step.prefill_chunks():
            request = self._running[slot]
            for image in request.media:
                is_read = image.start < start + length and start < image.end
                if is_read and image.key not in self._cache and image.key not in layouts:
                    layouts[image.key] = image.layout
                    pixels.append(self._pixels.take(request, image))
        if layouts:
            encoded = self._encoder.encode(list(layouts.values()), pixels)
            self._cache.update(zip(layouts, encoded, strict=True))
            self._cache_bytes += sum(features.nbytes for features in encoded)
        self._pixels.refill()

    def after_step(self, step: Step) -> None:
        # The newest image stays even over budget, since the next prefill chunk may need it.
        while self._cache_bytes > self._max_cache_bytes and len(self._cache) > 1:
            _, evicted = self._cache.popitem(last=False)
            self._cache_bytes -= evicted.nbytes

    def warm_up(self) -> None:
        if self._warms_up:
            self._encoder.warm_up()

    def on_idle(self) -> None:
        self._running.clear()
        self._pixels.refill()

    def on_cache_reset(self) -> None:
        self._cache.clear()
        self._cache_bytes = 0

    def _can_encode(self, request: Request, image: PromptImage) -> bool:
        num_tokens = sum(self._planned.values()) + image.layout.num_tokens
        if self._planned and num_tokens > self._step_budget:
            return False
        if self._pixels.start(request, image).done() or self._always_waits:
            return True
        return all(other.call_id == request.call_id for other in self._running.values())

    def _feature_slice(self, key: bytes, offset: int, begin: int, end: int) -> Tensor:
        self._cache.move_to_end(key)
        return self._cache[key][offset + begin : offset + end]
