"""The base of drafters that run a model: by default, a forward pass for each draft.

A draft is sampled with the temperature and the noise that the target will use at its position, so
the two agree wherever their distributions do. This is rejection sampling with shared noise: a
draft is accepted if it equals the target's sample, and no draft probabilities are needed.
"""

import abc
from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import Batch, SampleRows
from stepgraph.kernels.step.speculation_reference import QueryRange
from stepgraph.models.causal_lm import CausalLM
from stepgraph.runtime.speculation.drafter import DeviceDrafter, DrafterContext


class LearnedDrafter(DeviceDrafter):
    """Owns a drafting model. Its layers' keys and values go in the target's blocks."""

    def __init__(
        self,
        context: DrafterContext,
        model: CausalLM,
        compiled: CompiledModel,
        draft_to_target_ids: Tensor | None = None,
    ) -> None:
        """`draft_to_target_ids` is [draft_vocab_size], for a model with another vocabulary."""
        super().__init__(context)
        self._model = model
        self._compiled = compiled
        self._draft_to_target_ids = draft_to_target_ids
        self._draft_state = replace(
            context.state,
            length=torch.zeros_like(context.state.length),
            computed=torch.zeros_like(context.state.length),
        )
        """Shares the target's tokens, so that drafts are written there, but not its lengths."""

    @abc.abstractmethod
    def _draft_hidden(self, key: StepKey, draft_position: int, previous: Tensor | None) -> Tensor:
        """Prepare the inputs for one draft position, and return [num_rows, hidden_size] for it.

        `previous` is the result for the position before, or None at position 0.
        """

    def draft(self, key: StepKey) -> None:
        buffers = self._context.buffers
        self._context.packet.apply()  # the blocks for the drafts may be new
        hidden = None
        for draft_position in range(key.decode_query_len - 1):
            hidden = self._draft_hidden(key, draft_position, hidden)
            self._sample(hidden, buffers.sample_rows(key.num_rows), buffers.rows[: key.num_rows])

    def _sample(self, hidden: Tensor, sample_rows: SampleRows, rows: Tensor) -> None:
        """Sample a draft from each row of `hidden`, and write it among its slot's tokens."""
        context = self._context
        logits = self._logits(hidden)
        sampled = context.buffers.sampled[: len(hidden)]
        temperature = context.settings.temperature.data
        seed = context.settings.seed.data
        context.platform.draw(
            logits, sample_rows, temperature, seed, None, sampled, self._draft_to_target_ids
        )
        context.platform.commit_step(self._draft_state, rows, sample_rows, sampled)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._context.buffers.logits[: len(hidden), : self._model.lm_head.outputs]
        self._model.logits(hidden, logits)
        return logits

    def _prepare_inputs(
        self, key: StepKey, query_len: int, queries: QueryRange
    ) -> tuple[Tensor, Batch]:
        """The token ids and batch of a decode step over the tokens that `queries` selects."""
        context = self._context
        buffers = context.buffers
        num_rows = key.num_rows
        num_tokens = num_rows * query_len
        tokens = buffers.tokens[:num_tokens]
        batch = buffers.batch(
            num_tokens, num_rows, decode=True, shares_prefixes=key.shares_prefixes
        )
        context.platform.prepare_spans(
            context.packet.schedule,
            context.state,
            queries,
            tokens,
            batch,
            buffers.sample_rows(num_rows),
        )
        return tokens, batch
