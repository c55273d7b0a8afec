"""Running a user's `Proposer`, on the host."""

import numpy as np

from stepgraph.config import checks
from stepgraph.proposers import Proposer
from stepgraph.runtime.engine.feature import Settle
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Step
from stepgraph.runtime.speculation.drafter import Drafter, DrafterContext


class CustomDrafter(Drafter):
    def __init__(self, context: DrafterContext, proposer: Proposer) -> None:
        super().__init__(context)
        self._proposer = proposer

    def before_forward(self, step: Step, settle: Settle) -> None:
        if step.decode_query_len == 1:
            return
        scheduler, context = settle(), self._context
        counts, cells = np.ones(len(step.slots), np.int32), []
        for row in (scheduler.still_running(step) & (step.query_lens > 1)).nonzero()[0].tolist():
            slot = int(step.slots[row])
            tokens = scheduler.tokens_of(scheduler.running[slot]).view()
            tokens.flags.writeable = False
            drafts = self._drafts(tokens, int(step.query_lens[row]) - 1)
            counts[row] += len(drafts)
            cells += [(slot, position, x) for position, x in enumerate(drafts, len(tokens))]
        device = context.state.tokens.device
        context.packet.schedule[1 : 1 + len(counts), 1] = upload(counts, device)
        if cells:
            slots, positions, ids = upload(np.array(cells).T, device)
            context.state.tokens[slots, positions] = ids

    def _drafts(self, tokens: np.ndarray, most: int) -> list[int]:
        name = f"what {type(self._proposer).__name__}.propose returns"
        proposed = self._proposer.propose(tokens, most)
        ids = checks.listed(
            name, proposed.tolist() if hasattr(proposed, "tolist") else proposed, most
        )
        highest = self._context.limits.vocab_size - 1
        return [checks.integer(f"an id in {name}", token, 0, highest) for token in ids]
