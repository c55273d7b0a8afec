"""Telling the device where each sequence's images lie, from which it builds M-RoPE's positions."""

from stepgraph.kernels.step.mrope_reference import ImageGrid
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.slot_memory import Table


class ImageGrids(Feature):
    """Owns the table of each slot's `ImageGrid`s. They hold for any token, a draft's too."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def admit(self, sequence: Sequence) -> None:
        images = sequence.request.media
        if not images:
            self._table.set(sequence.slot, 0)
            return
        row = [len(images)]
        num_skipped = 0  # how far positions lag behind tokens
        for image in images:
            row += ImageGrid(image.start, image.start - num_skipped, *image.layout.grid)
            num_skipped += image.layout.num_tokens - max(image.layout.grid)
        self._table.set_row(sequence.slot, row)
