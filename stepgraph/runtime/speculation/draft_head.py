"""`eagle`, `eagle3` and `mtp`: a head that drafts from the target's hidden states.

At each position it reads the target's state there, and the token after it. The states are not
kept, so it follows every step over the same batch.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.step.speculation_reference import Span
from stepgraph.models.families.eagle import DraftHead
from stepgraph.runtime.scheduler.scheduler import Step
from stepgraph.runtime.speculation.drafter import DrafterContext
from stepgraph.runtime.speculation.learned import LearnedDrafter

_FOLLOW, _FILL = "follow", "fill cache"


class HeadDrafter(LearnedDrafter):
    _model: DraftHead

    def __init__(self, context: DrafterContext, model: DraftHead, compiled: CompiledModel) -> None:
        super().__init__(context, model, compiled, model.token_ids)
        head = model.lm_head.weight
        self._newest = head.new_zeros((context.limits.max_num_seqs + 1, head.shape[1]))
        """Its output at each slot's newest token, for the first draft. Padding writes the last."""

    def after_step(self, step: Step) -> None:
        part = _FOLLOW if self._context.draft_policy.ready else _FILL
        self._context.graphs.play(self._forward_of(step)._replace(part=part), self._follow)

    def warm_up(self) -> None:
        super().warm_up()
        context = self._context
        context.buffers.clear()
        for key in context.graphs.policy.forwards():
            for part in (_FOLLOW, _FILL) if key.decode_query_len == 1 else (_FOLLOW,):
                context.graphs.play(key._replace(part=part), self._follow)

    def dummy_run(self, largest: StepKey) -> None:
        self._follow(largest._replace(part=_FOLLOW))

    def _predict(self, rows: int, draft: int, previous: Tensor | None) -> Tensor:
        tokens, batch = self._lay_out(rows, 1, Span(draft - 1, 1, draft))
        if previous is None:
            return torch.index_select(self._newest, 0, batch.rows[:, 0])
        return self._compiled.forward(tokens, replace(batch, hidden=previous))

    def _follow(self, key: StepKey) -> None:
        """Places after a wrong draft get wrong keys, which the next step writes over."""
        buffers = self._context.buffers
        batch = buffers.batch(key.tokens, key.rows, key.decode)
        tokens = self._context.state.tokens[:, 1:][batch.owners, batch.positions]
        batch = replace(batch, hidden=self._model.absorb(buffers.hidden[: key.tokens]))
        if key.part == _FILL:
            self._compiled.fill_caches(tokens, batch)
            return
        hidden = self._compiled.forward(tokens, batch)
        slots = torch.where(batch.rows[:, 2] > 0, batch.rows[:, 0], -1)
        self._newest[slots] = torch.index_select(hidden, 0, buffers.last_tokens[: key.rows])
