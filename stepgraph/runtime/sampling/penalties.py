"""The repetition, frequency and presence penalties, from counts that never leave the device."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling.penalties_reference import PenaltyTables
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import empty_vocab_matrix
from stepgraph.runtime.sampling.stage import SamplerStage

_NO_PENALTIES = (1, 0, 0)


class Penalties(SamplerStage):
    """Owns each slot's penalties and token counts, laid out as `PenaltyTables` describes."""

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self._platform = platform
        self._tables = tables
        self._penalties = memory.table(4, torch.float32)  # [slots, 4]
        self._first_sample_position = memory.table()  # [slots] 0 for no penalties
        self.counts = empty_vocab_matrix(
            limits.max_num_seqs, limits.vocab_size, torch.int32, device
        )

    def wanted_by(self, request: Request) -> bool:
        return _penalties_of(request) != _NO_PENALTIES

    def admit(self, sequence: Sequence) -> None:
        if not self.wanted_by(sequence.request):
            self._first_sample_position.set(sequence.slot, 0)
            return
        # The kernel rebuilds the slot's counts when it samples this position.
        self._first_sample_position.set(sequence.slot, len(sequence.tokens))
        prompt_has_ids = sequence.request.prompt_embeds is None
        self._penalties.set_row(sequence.slot, [*_penalties_of(sequence.request), prompt_has_ids])

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        self._platform.penalize(logits, draws, self._tables.history, self._penalty_tables())

    def after_commit(self, logits: Tensor, draws: SampleRows) -> None:
        self._platform.count_tokens(draws, self._tables.history, self._penalty_tables())

    def _penalty_tables(self) -> PenaltyTables:
        return PenaltyTables(self._penalties.data, self._first_sample_position.data, self.counts)


def _penalties_of(request: Request) -> tuple[float, float, float]:
    params = request.params
    return params.repetition_penalty, params.frequency_penalty, params.presence_penalty
