"""The repetition, frequency and presence penalties, from counts that never leave the device."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling.logit_ops_reference import PenaltyTables
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import vocabulary_rows
from stepgraph.runtime.sampling.stage import Stage


class Penalties(Stage):
    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self._platform, self._tables = platform, tables
        self._strengths, self._first_draw = memory.table(4, torch.float32), memory.table()
        self.counts = vocabulary_rows(limits.max_num_seqs, limits.vocab_size, torch.int32, device)

    def wanted_by(self, request: Request) -> bool:
        return _strengths(request) != (1, 0, 0)

    def admit(self, sequence: Sequence) -> None:
        wanted = self.wanted_by(sequence.request)
        self._first_draw.set(sequence.slot, len(sequence.tokens) if wanted else 0)
        if wanted:
            has_ids = sequence.request.embeddings is None
            self._strengths.set_row(sequence.slot, [*_strengths(sequence.request), has_ids])

    def apply(self, scores: Tensor, draws: Draws) -> None:
        self._platform.penalize(scores, draws, self._tables.history, self._penalties)

    def report(self, logits: Tensor, draws: Draws) -> None:
        self._platform.count_tokens(draws, self._tables.history, self._penalties)

    @property
    def _penalties(self) -> PenaltyTables:
        return PenaltyTables(self._strengths.data, self._first_draw.data, self.counts)


def _strengths(request: Request) -> tuple[float, float, float]:
    params = request.params
    return params.repetition_penalty, params.frequency_penalty, params.presence_penalty
