"""Handing the model the rows that stand in for some of a prompt's tokens."""

from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import EmbeddingRange, Sequence
from stepgraph.runtime.scheduler.scheduler import Step


class InputEmbeddingWriter(Feature):
    """It asks only for those that a step computes, so a cached prefix costs nothing."""

    def __init__(self, given: InputEmbeddings) -> None:
        self._given, self._marked = given, False
        self._running: dict[int, list[EmbeddingRange]] = {}

    def admit(self, sequence: Sequence) -> None:
        if input_embeddings := sequence.request.input_embeddings:
            self._running[sequence.slot] = input_embeddings

    def release(self, slot: int) -> None:
        self._running.pop(slot, None)

    def before_step(self, step: Step) -> None:
        if self._marked:
            self._given.is_given.zero_()
            self._marked = False
        for slot, first, start, count in step.chunks() if self._running else ():
            for position, length, fetch in self._running.get(slot, ()):
                begin, end = max(start, position), min(start + count, position + length)
                if begin < end:
                    self._marked = True
                    self._given.put(first + begin - start, fetch(begin - position, end - position))
