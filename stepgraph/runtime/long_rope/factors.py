"""Choosing LongRoPE's factors for each sequence, as transformers does for one that runs alone.

A sequence takes the short factors while the model reads at most `short_context` of its tokens.
From then on all its tokens take the long ones, so it is computed again, as after a preemption.
"""

from typing import Any

import numpy as np
from torch import Tensor

from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step

_NEVER = np.iinfo(np.int32).max


class LongRopeScheduler(Scheduler):
    """Owns each sequence's choice of factors, and requeues those that outgrow the short ones."""

    def __init__(self, short_context: int, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._short_context = short_context
        self._switch_lengths = np.full(self.limits.max_num_seqs, _NEVER, np.int32)
        """By slot, the length at which a sequence's last token needs the long factors."""

    def add(self, sequence: Sequence) -> None:
        if sequence.prefill_length > self._short_context and not sequence.long_rope:
            sequence.block_hashes = []  # they were for keys rotated with the short factors
            sequence.long_rope = True
        super().add(sequence)

    def schedule(self) -> Step | None:
        for slot in (self.lengths >= self._switch_lengths).nonzero()[0].tolist():
            sequence = self.running.get(slot)
            if sequence and not sequence.is_prompt_only:
                self.release(sequence)
                self.add(sequence)
        step = super().schedule()
        if step:
            for scheduled in step.admitted:
                sequence = scheduled.sequence
                switch_length = _NEVER if sequence.long_rope else self._short_context + 1
                self._switch_lengths[sequence.slot] = switch_length
            # Keep steps in flight and drafts from running past the switch.
            np.minimum(self._max_lengths, self._switch_lengths, out=self._max_lengths)
        return step


class LongRopeFlags(Feature):
    """Owns the flags that tell the model which tokens of a step take the long factors."""

    def __init__(self, token_is_long: Tensor, max_num_seqs: int) -> None:
        self._token_is_long = token_is_long  # [max_num_batched_tokens]
        self._slot_is_long = np.zeros(max_num_seqs, np.int32)

    def admit(self, sequence: Sequence) -> None:
        self._slot_is_long[sequence.slot] = sequence.long_rope

    def before_step(self, step: Step) -> None:
        # With drafts, every row is padded to `decode_query_len`.
        query_lens = step.query_lens if step.decode_query_len == 1 else step.decode_query_len
        flags = self._slot_is_long[step.slots].repeat(query_lens)
        self._token_is_long[: len(flags)] = upload(flags, self._token_is_long.device)
