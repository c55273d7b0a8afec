"""`ngram` and `suffix`: drafts that a kernel looks up in tokens that came before."""

import numpy as np
from torch import Tensor

from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.step.ngram_lookup_reference import Lookup
from stepgraph.runtime.engine.feature import Settle
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Step
from stepgraph.runtime.speculation.drafter import DeviceDrafter, DrafterContext

CORPUS_TOKENS = 2**20


class NGramDrafter(DeviceDrafter):
    def __init__(
        self, context: DrafterContext, lookup: Lookup, corpus: Tensor | None = None
    ) -> None:
        super().__init__(context)
        self._lookup, self._corpus = lookup, corpus

    def _draft(self, key: StepKey) -> None:
        context = self._context
        schedule = context.packet.schedule
        context.platform.look_up_drafts(
            schedule, context.state, self._corpus, self._lookup, key.rows
        )


class SuffixDrafter(NGramDrafter):
    """It also searches the latest finished outputs, which it keeps in a ring on the device."""

    _corpus: Tensor

    def __init__(self, context: DrafterContext, lookup: Lookup) -> None:
        super().__init__(context, lookup, context.state.tokens.new_full((CORPUS_TOKENS,), -1))
        self._end = 0
        self._running: dict[int, Sequence] = {}
        self._released: list[Sequence] = []

    def admit(self, sequence: Sequence) -> None:
        if not sequence.request.has_cache_salt:  # or others could time what it wrote
            self._running[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        if sequence := self._running.pop(slot, None):
            self._released.append(sequence)

    def before_forward(self, step: Step, settle: Settle) -> None:
        if self._released:
            released, self._released = self._released, []
            self._keep([x for x in released if x.finish_reason in ("stop", "length")])
        super().before_forward(step, settle)

    def _keep(self, sequences: list[Sequence]) -> None:
        """With the end of its prompt, so that an output's first tokens can be found too."""
        lead, gap = self._lookup.longest, np.array([-1], np.int32)
        texts = (x.tokens[max(0, x.prompt_length - lead) :] for x in sequences)
        joined = np.concatenate([gap, *(part for text in texts for part in (text, gap))])
        joined = joined[-len(self._corpus) :]
        start = self._end if self._end + len(joined) <= len(self._corpus) else 0
        self._corpus[start : start + len(joined)] = upload(joined, self._corpus.device)
        self._end = start + len(joined) - 1
