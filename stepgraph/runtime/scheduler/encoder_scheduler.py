"""Scheduling for an encoder, whose prompts would spend longer in `Scheduler` than on a GPU."""

import numpy as np

from stepgraph.runtime.request import Sequence
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import AdmittedSequence


class EncoderScheduler(Scheduler):
    """An encoder has no KV cache and runs each prompt in one step, so a slot is all it needs.

    A step's prompts are admitted together. They gain no token, so `token_ids` is left empty.
    """

    def get_token_ids(self, sequence: Sequence) -> np.ndarray:
        return sequence.tokens

    def release(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._free_slot(sequence)

    def _schedule_prefills(
        self, token_budget: int, may_admit: bool
    ) -> tuple[dict[int, int], list[AdmittedSequence]]:
        chunks: dict[int, int] = {}
        admitted: list[AdmittedSequence] = []
        first_admission_id = self._num_admissions + 1
        while self._waiting and self._free_slots:
            sequence = self._waiting.peek()
            if sequence.finish_reason:
                self._waiting.remove(sequence, is_admitted=False)
                continue
            length = len(sequence.tokens)
            if length > token_budget:
                break
            if not self._reserve_slot(sequence):
                continue
            self._num_admissions += 1
            sequence.mark_started(self._num_admissions)
            sequence.slot = self._free_slots.pop()
            self.running[sequence.slot] = sequence
            chunks[sequence.slot] = length
            token_budget -= length
            admitted.append(AdmittedSequence(sequence, 0, 0))

        slots = np.fromiter(chunks, np.intp)
        self.lengths[slots] = list(chunks.values())
        self._optimistic_lengths[slots] = self.lengths[slots]
        self._num_computed[slots] = 0
        self._admission_ids[slots] = np.arange(first_admission_id, self._num_admissions + 1)
        return chunks, admitted
