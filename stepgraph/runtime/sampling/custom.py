"""Running a user's `LogitsProcessor` as a stage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.kernels.batch import Draws
from stepgraph.kernels.eager import outside_graphs
from stepgraph.logits_processors import LogitsProcessor, Rows
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import CUSTOM, Stage


class CustomStage(Stage):
    level = CUSTOM

    def __init__(
        self,
        kind: Any,
        memory: SlotMemory,
        tables: SequenceTables,
        limits: Limits,
        device: torch.device,
    ) -> None:
        if not (isinstance(kind, type) and issubclass(kind, LogitsProcessor)):
            checks.refuse("an entry of logits_processors", "a subclass of LogitsProcessor", kind)
        self._processor = kind(limits.max_num_seqs, limits.vocab_size, device)
        self._tables, self._active = tables, memory.table()

    def wanted_by(self, request: Request) -> bool:
        return request.feature_state[self]

    def check(self, request: Request) -> None:
        request.feature_state[self] = bool(self._processor.wanted_by(request.params))

    def admit(self, sequence: Sequence) -> None:
        self._active.set(sequence.slot, self.wanted_by(sequence.request))
        if self.wanted_by(sequence.request):
            self._processor.admit(sequence.slot, sequence.request.params)

    def apply(self, scores: Tensor, draws: Draws) -> None:
        process: Callable[..., None] = self._process
        if not self._processor.capturable:
            process = outside_graphs(process)
        process(scores, draws.slots, draws.positions)

    def _process(self, scores: Tensor, slots: Tensor, positions: Tensor) -> None:
        owners, history = slots.clamp(min=0).long(), self._tables.history
        active = (slots >= 0) & (self._active.data[owners] != 0)
        rows = Rows(owners, active, positions, history.prompt_length[owners], history.tokens)
        self._processor.apply(scores, rows)
