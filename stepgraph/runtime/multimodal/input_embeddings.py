"""Copying each step's input embeddings into the model's buffer."""

from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import EmbeddingRange, Sequence
from stepgraph.runtime.scheduler.step import Step


class InputEmbeddingWriter(Feature):
    """Owns the running sequences' embedding ranges, and writes those that a step computes.

    Nothing is fetched for tokens in the prefix cache, so their images are never encoded.
    """

    def __init__(self, buffer: InputEmbeddings) -> None:
        self._buffer = buffer
        self._mask_is_dirty = False
        self._ranges_by_slot: dict[int, list[EmbeddingRange]] = {}

    def admit(self, sequence: Sequence) -> None:
        ranges = sequence.request.input_embeddings
        if ranges:
            self._ranges_by_slot[sequence.slot] = ranges

    def release(self, slot: int) -> None:
        self._ranges_by_slot.pop(slot, None)

    def before_step(self, step: Step) -> None:
        if self._mask_is_dirty:
            self._buffer.mask.zero_()
            self._mask_is_dirty = False
        if not self._ranges_by_slot:
            return
        for slot, first_token, chunk_start, query_len in step.prefill_chunks():
            for range_start, range_length, fetch in self._ranges_by_slot.get(slot, ()):
                # The positions that are both in this prefill chunk and in the range.
                begin = max(chunk_start, range_start)
                end = min(chunk_start + query_len, range_start + range_length)
                if begin < end:
                    self._mask_is_dirty = True
                    embeddings = fetch(begin - range_start, end - range_start)
                    self._buffer.write(first_token + begin - chunk_start, embeddings)
