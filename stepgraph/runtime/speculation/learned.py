"""What drafters with a model share: a chain of forwards, each of which draws one draft.

A draft is drawn with the temperature and the noise that the target will use at its position. So
the two agree wherever their distributions do, and verifying needs no draft probabilities.
"""

import abc
from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.step.speculation_reference import Span
from stepgraph.models.causal_lm import CausalLM
from stepgraph.runtime.speculation.drafter import DeviceDrafter, DrafterContext


class LearnedDrafter(DeviceDrafter):
    """Its layers keep their keys and values in the target's blocks, beside the target's."""

    def __init__(
        self,
        context: DrafterContext,
        model: CausalLM,
        compiled: CompiledModel,
        names: Tensor | None = None,
    ) -> None:
        """`names` are the ids of the model's logits, if it has them for only some tokens."""
        super().__init__(context)
        self._model, self._compiled, self._names = model, compiled, names
        length, computed = (
            torch.zeros_like(context.state.length),
            torch.zeros_like(context.state.length),
        )
        self._own_state = replace(context.state, length=length, computed=computed)

    @abc.abstractmethod
    def _predict(self, rows: int, draft: int, previous: Tensor | None) -> Tensor:
        """Lay out the step for this draft, and return each row's hidden state for it."""

    def _draft(self, key: StepKey) -> None:
        context, buffers, hidden = self._context, self._context.buffers, None
        logits = buffers.logits[: key.rows, : self._model.lm_head.outputs]
        draws, sampled = buffers.draws(key.rows), buffers.sampled[: key.rows]
        temperature, seed = context.settings.temperature.data, context.settings.seed.data
        context.packet.apply()  # the drafts' blocks may be new
        for draft in range(key.decode_query_len - 1):
            hidden = self._predict(key.rows, draft, hidden)
            self._model.logits(hidden, logits)
            context.platform.draw(logits, draws, temperature, seed, None, sampled, self._names)
            context.platform.commit_step(self._own_state, buffers.rows[: key.rows], draws, sampled)

    def _lay_out(self, rows: int, width: int, span: Span) -> tuple[Tensor, Batch]:
        context, buffers = self._context, self._context.buffers
        tokens, batch = buffers.tokens[: rows * width], buffers.batch(rows * width, rows, True)
        draws = buffers.draws(rows)
        context.platform.prepare_spans(
            context.packet.schedule, context.state, span, tokens, batch, draws
        )
        return tokens, batch
