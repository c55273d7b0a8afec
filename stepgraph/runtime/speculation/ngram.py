"""`ngram` and `suffix`: drafts that a kernel looks up in tokens that came before."""

import numpy as np
from torch import Tensor

from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.step.ngram_lookup_reference import NgramParams
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step
from stepgraph.runtime.speculation.drafter import DeviceDrafter, DrafterContext

CORPUS_TOKENS = 2**20
_SEPARATOR = -1


class NGramDrafter(DeviceDrafter):
    """Prompt lookup: drafts what followed an earlier match of a sequence's last tokens."""

    def __init__(
        self, context: DrafterContext, lookup: NgramParams, corpus: Tensor | None = None
    ) -> None:
        super().__init__(context)
        self._lookup = lookup
        self._corpus = corpus

    def draft(self, key: StepKey) -> None:
        context = self._context
        schedule = context.packet.schedule
        context.platform.look_up_drafts(
            schedule, context.state, self._corpus, self._lookup, key.num_rows
        )


class SuffixDrafter(NGramDrafter):
    """Also searches the corpus: a ring buffer on the device with the latest finished outputs."""

    _corpus: Tensor  # [CORPUS_TOKENS] with a separator before and after each output

    def __init__(self, context: DrafterContext, lookup: NgramParams) -> None:
        corpus = context.state.tokens.new_full((CORPUS_TOKENS,), _SEPARATOR)
        super().__init__(context, lookup, corpus)
        self._write_position = 0
        self._running: dict[int, Sequence] = {}
        self._released: list[Sequence] = []

    def admit(self, sequence: Sequence) -> None:
        # A salted request stays out of the corpus, or timing would reveal its output to others.
        if not sequence.request.has_cache_salt:
            self._running[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        sequence = self._running.pop(slot, None)
        if sequence:
            self._released.append(sequence)

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        if self._released:
            finished = [x for x in self._released if x.finish_reason in ("stop", "length")]
            self._released = []
            self._add_to_corpus(finished)
        super().before_forward(step, scheduler)

    def _add_to_corpus(self, sequences: list[Sequence]) -> None:
        separator = np.array([_SEPARATOR], np.int32)
        parts = [separator]
        for sequence in sequences:
            # Include the end of the prompt, so that the output's first tokens can be drafted too.
            first = max(0, sequence.prompt_length - self._lookup.longest)
            parts += [sequence.tokens[first:], separator]
        tokens = np.concatenate(parts)[-len(self._corpus) :]
        start = self._write_position
        if start + len(tokens) > len(self._corpus):
            start = 0
        self._corpus[start : start + len(tokens)] = upload(tokens, self._corpus.device)
        self._write_position = start + len(tokens) - 1  # the next write shares the last separator
