"""Which images the next step encodes, and so where its prefill chunks end."""

from collections.abc import Container

from stepgraph.runtime.engine.failures import Ranks, RequestFailures
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.images.pixel_queue import PixelQueue
from stepgraph.runtime.multimodal.images.processor import PromptImage
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.scheduler.step import Step


class ImageGate(Feature):
    """The scheduler's `PrefillGate`. It lets a chunk reach an image only once its pixels exist.

    A step encodes up to `step_budget` image tokens, or one larger image. It does not wait for
    pixels while another call's requests could decode. Among one call's it does: nobody sees that
    wait, and their batches then do not depend on timing.
    """

    def __init__(
        self,
        pixels: PixelQueue,
        encoded: Container[bytes],
        step_budget: float,
        failures: RequestFailures,
        ranks: Ranks | None,
    ) -> None:
        """With `ranks` it always waits, since their schedulers must decide alike."""
        self._pixels = pixels
        self._encoded = encoded
        self._step_budget = step_budget
        self._failures = failures
        self._ranks = ranks
        self._call_ids: dict[int, int] = {}
        """Of the running sequences, by slot."""
        self._planned: dict[bytes, int] = {}
        """The tokens of each image that the next step's budget covers, by key."""
        self._failed: list[Request] = []
        """They end when the outputs of the step in flight arrive."""

    def expect(self, sequence: Sequence) -> None:
        if sequence.request.media:
            self._pixels.add(sequence.request)

    def limit_chunk(self, sequence: Sequence, start: int, end: int, required_end: int) -> int:
        request = sequence.request
        for image in request.media:
            if image.start >= end:
                break
            if image.end <= start:
                image.is_awaited = False
            elif image.key not in self._encoded and image.key not in self._planned:
                is_due = image.start < required_end or self._can_encode(request, image)
                if not (is_due and self._wait_for_pixels(request, image)):
                    return max(start, image.start)
                self._planned[image.key] = image.layout.num_tokens
        return end

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        self._call_ids[slot] = sequence.request.call_id
        return True

    def release(self, slot: int) -> None:
        self._call_ids.pop(slot, None)

    def before_step(self, step: Step) -> None:
        self._planned.clear()
        if self._failed:
            self._failed = [request for request in self._failed if not request.finished]

    def on_idle(self) -> None:
        self._call_ids.clear()
        self.on_cache_reset()

    def on_cache_reset(self) -> None:
        """An interrupt drops the steps in flight with their failures, so those are tried again."""
        self._planned.clear()
        self._failed.clear()

    def _can_encode(self, request: Request, image: PromptImage) -> bool:
        num_tokens = sum(self._planned.values()) + image.layout.num_tokens
        if self._planned and num_tokens > self._step_budget:
            return False
        if self._pixels.start(request, image).done() or self._ranks:
            return True
        return all(call_id == request.call_id for call_id in self._call_ids.values())

    def _wait_for_pixels(self, request: Request, image: PromptImage) -> bool:
        """False fails the request. After scheduling, its blocks would be in the prefix cache."""
        if request in self._failed:
            return False
        error = self._pixels.wait(request, image)
        if self._ranks and self._ranks.all_reduce_max([int(error is not None)]) == [1]:
            error = error or RuntimeError("see the log of the rank on which it failed")
        if error is None:
            return True
        self._failures.record([request], "preprocessing an image", error)
        self._failed.append(request)
        return False
