"""`draft_model`: a smaller model, of the same vocabulary or of one that is mapped to it.

It runs only before verify steps. It first catches up: it prefills the tokens that the target has
computed without it, prompts included.
"""

import numpy as np
import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.step.speculation_reference import QueryRange
from stepgraph.models.causal_lm import CausalLM
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.step_buffers import empty_vocab_matrix
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step
from stepgraph.runtime.speculation.drafter import DrafterContext
from stepgraph.runtime.speculation.learned import LearnedDrafter
from stepgraph.runtime.speculation.vocabulary_map import VocabularyMap

FIRST_QUERY_LEN = 2
"""The first forward pass reads two tokens: if all drafts were accepted, the draft model has read
neither the last of them nor the bonus token after it."""

_Chunk = tuple[int, int, int]
"""(slot, start position, number of tokens)"""


class ModelDrafter(LearnedDrafter):
    """Owns the count of how far the draft model's KV cache is behind the target's in each slot."""

    joins_step = False  # its forwards are too large to capture again for each sampler level

    def __init__(
        self,
        context: DrafterContext,
        model: CausalLM,
        compiled: CompiledModel,
        vocabulary_map: VocabularyMap | None,
    ) -> None:
        to_target = vocabulary_map.to_target if vocabulary_map else None
        super().__init__(context, model, compiled, to_target)
        self._vocabulary_map = vocabulary_map
        if vocabulary_map:
            limits = context.limits
            max_drafts = limits.verify_query_len - 1 if limits.parallel_drafting else 1
            like = context.buffers.logits
            self._own_logits = empty_vocab_matrix(
                limits.max_verify_rows * max_drafts, model.lm_head.outputs, like.dtype, like.device
            )
            """The step's buffer is only as wide as the target's vocabulary."""
        self._num_missed = np.zeros(context.limits.max_num_seqs, np.int64)
        """By slot, the unread tokens before those that the first forward pass reads."""
        self._schedule = context.packet.schedule.new_zeros(context.packet.schedule.shape)
        """Like the packet's schedule, for catching up."""

    def admit(self, sequence: Sequence) -> None:
        self._num_missed[sequence.slot] = len(sequence.tokens)

    def needs_tokens_before_forward(self, step: Step) -> bool:
        """Whether it must catch up."""
        return step.decode_query_len > 1 and bool(self._num_missed[step.slots].any())

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        if self.needs_tokens_before_forward(step):
            self._catch_up(step, scheduler)
        self._num_missed[step.slots] += step.query_lens == 1  # rows without drafts fall behind
        super().before_forward(step, scheduler)

    def warm_up(self) -> None:
        super().warm_up()
        self._schedule[0].zero_()
        for key in self._context.graphs.policy.forward_keys():
            if not key.decode:
                self._context.graphs.replay_or_run(key._replace(part="catch up"), self._prefill)

    def dummy_run(self, largest: StepKey) -> None:
        self._prefill(largest)

    def _draft_hidden(self, key: StepKey, draft_position: int, previous: Tensor | None) -> Tensor:
        query_len = FIRST_QUERY_LEN if draft_position == 0 else 1
        queries = QueryRange(shift=draft_position + 1 - query_len, draft=draft_position)
        tokens, batch = self._prepare_inputs(key, query_len, queries)
        self._translate(tokens)
        hidden = self._compiled.forward(tokens, batch)
        return hidden[query_len - 1 :: query_len]  # each row's last token

    def _translate(self, tokens: Tensor) -> None:
        """Replace the target's token ids with the draft model's."""
        if self._vocabulary_map:
            tokens.copy_(torch.index_select(self._vocabulary_map.to_draft, 0, tokens))

    def _logits(self, hidden: Tensor) -> Tensor:
        if self._vocabulary_map is None:
            return super()._logits(hidden)
        logits = self._own_logits[: len(hidden)]
        self._model.logits(hidden, logits)
        return logits.masked_fill_(self._vocabulary_map.is_unshared, -torch.inf)

    def _catch_up(self, step: Step, scheduler: Scheduler) -> None:
        """Prefill the missed tokens of the step's rows, in batches within the token budget.

        The pool records which blocks are filled, so a prefix cache hit serves the draft model too.
        """
        limits = self._context.limits
        filled_blocks = scheduler.pool.blocks_with_draft_kv
        chunks: list[_Chunk] = []
        token_budget = limits.max_num_batched_tokens
        for slot in step.slots[scheduler.active_row_mask(step)].tolist():
            if not self._num_missed[slot]:
                continue
            end = int(scheduler.lengths[slot]) - FIRST_QUERY_LEN
            blocks = scheduler.running[slot].blocks[0][: end // limits.block_size]
            num_cached = 0
            for block in blocks:
                if block not in filled_blocks:
                    break
                num_cached += limits.block_size
            start = max(end - int(self._num_missed[slot]), num_cached)
            while start < end:
                num_tokens = min(token_budget, end - start)
                chunks.append((slot, start, num_tokens))
                start += num_tokens
                token_budget -= num_tokens
                if not token_budget:
                    self._launch_prefill(chunks)
                    chunks = []
                    token_budget = limits.max_num_batched_tokens
            filled_blocks.update(blocks)
            self._num_missed[slot] = 0
        if chunks:
            self._launch_prefill(chunks)

    def _launch_prefill(self, chunks: list[_Chunk]) -> None:
        graphs = self._context.graphs
        header = (len(chunks), 0, 0)  # a schedule starts with its number of rows
        table = np.array([header, *chunks])
        uploaded = upload(table, self._schedule.device)
        self._schedule[: len(table)] = uploaded[:, ::2]  # (slot, number of tokens)
        slots = uploaded[1:, 0]
        start_positions = uploaded[1:, 1]
        self._draft_state.computed[slots] = start_positions
        num_tokens = int(table[:, 2].sum())
        key = graphs.policy.forward_key(num_tokens, len(chunks), decode=False)
        graphs.replay_or_run(key._replace(part="catch up"), self._prefill)

    def _prefill(self, key: StepKey) -> None:
        """Fill the draft model's KV cache for the chunks in `_schedule`. Nothing is sampled."""
        buffers = self._context.buffers
        tokens = buffers.tokens[: key.num_tokens]
        batch = buffers.batch(key.num_tokens, key.num_rows, decode=False)
        self._context.platform.prepare_inputs(
            self._schedule,
            self._draft_state,
            tokens,
            batch,
            buffers.sample_rows(key.num_rows),
            buffers.last_token_indices[: key.num_rows],
        )
        self._translate(tokens)
        self._compiled.fill_caches(tokens, batch)
