"""`eagle`, `eagle3` and `mtp`: a head that drafts from the target's hidden states.

At each position the head reads the target's hidden state there, and the next token. Hidden states
last only one step, so the head runs after every step of the target, over the same batch.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.step.speculation_reference import QueryRange
from stepgraph.models.families.eagle import DraftHead
from stepgraph.runtime.scheduler.step import Step
from stepgraph.runtime.speculation.drafter import DrafterContext
from stepgraph.runtime.speculation.learned import LearnedDrafter

# The two graphs that can follow a step. The second is for when no drafts are wanted next.
_FULL_FORWARD = "follow"
_KV_ONLY = "fill cache"


class HeadDrafter(LearnedDrafter):
    """Owns the head's output at each slot's last token, from which the first draft is sampled."""

    _model: DraftHead

    def __init__(self, context: DrafterContext, model: DraftHead, compiled: CompiledModel) -> None:
        super().__init__(context, model, compiled, model.token_ids)
        shape = (context.limits.max_num_seqs + 1, model.output_size)
        self._last_hidden = context.buffers.hidden.new_zeros(shape)
        """[max_num_seqs + 1, hidden_size] Padding rows write to the extra row."""

    def after_step(self, step: Step) -> None:
        if self.is_in_step:
            return
        part = _FULL_FORWARD if self._context.draft_policy.may_draft_next else _KV_ONLY
        self._context.graphs.replay_or_run(
            self._forward_key(step)._replace(part=part), self._run_head
        )

    def after_verify(self, key: StepKey) -> None:
        self._run_head(key._replace(part=_FULL_FORWARD))

    def warm_up(self) -> None:
        super().warm_up()
        context = self._context
        context.buffers.clear()
        for key in context.graphs.policy.forward_keys():
            context.graphs.replay_or_run(key._replace(part=_FULL_FORWARD), self._run_head)
            if key.decode_query_len == 1:
                context.graphs.replay_or_run(key._replace(part=_KV_ONLY), self._run_head)

    def dummy_run(self, largest: StepKey) -> None:
        self._run_head(largest._replace(part=_FULL_FORWARD))

    def _draft_hidden(self, key: StepKey, draft_position: int, previous: Tensor | None) -> Tensor:
        queries = QueryRange(shift=draft_position - 1, lookahead=1, draft=draft_position)
        tokens, batch = self._prepare_inputs(key, 1, queries)
        if previous is None:
            slots = batch.rows[:, 0]
            return torch.index_select(self._last_hidden, 0, slots)
        return self._compiled.forward(tokens, replace(batch, hidden=previous))

    def _run_head(self, key: StepKey) -> None:
        """Run the head over the batch that the target has just run.

        Positions after a rejected draft get wrong keys and values, which the next step overwrites.
        """
        batch = self._target_batch(key)
        next_tokens = self._next_tokens(batch)
        if key.part == _KV_ONLY:
            self._compiled.fill_caches(next_tokens, batch)
            return
        hidden = self._compiled.forward(next_tokens, batch)
        last_tokens = self._context.buffers.last_token_indices[: key.num_rows]
        self._last_hidden[self._slots_of(batch)] = torch.index_select(hidden, 0, last_tokens)

    def _target_batch(self, key: StepKey) -> Batch:
        """The batch that the target has just run, with the hidden states that the head reads."""
        buffers = self._context.buffers
        batch = buffers.batch(key.num_tokens, key.num_rows, key.decode, key.shares_prefixes)
        hidden = self._model.combine_hidden_states(buffers.hidden[: key.num_tokens])
        return replace(batch, hidden=hidden)

    def _next_tokens(self, batch: Batch) -> Tensor:
        return self._context.state.tokens[:, 1:][batch.owners, batch.positions]

    @staticmethod
    def _slots_of(batch: Batch) -> Tensor:
        """[num_rows] with -1 for padding."""
        query_lens = batch.rows[:, 2]
        return torch.where(query_lens > 0, batch.rows[:, 0], -1)
