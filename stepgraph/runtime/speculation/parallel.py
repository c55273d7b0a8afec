"""`parallel_drafting`: PARD and P-EAGLE, which give all of a step's drafts in one forward pass.

`kernels/step/parallel_drafts_reference.py` describes that pass. Its rows are longer than the verify
step's, so it does not follow the step's plan of shared prefixes.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import ROW_FIELDS, Batch, SampleRows
from stepgraph.kernels.step.parallel_drafts_reference import MASK, ParallelPlan
from stepgraph.kernels.step.speculation_reference import QueryRange
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.eagle import Eagle3
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step
from stepgraph.runtime.speculation.draft_head import HeadDrafter
from stepgraph.runtime.speculation.draft_model import FIRST_QUERY_LEN, ModelDrafter
from stepgraph.runtime.speculation.drafter import DrafterContext
from stepgraph.runtime.speculation.vocabulary_map import VocabularyMap

_WRITE_ACCEPTED = "write accepted"


class MaskedInputs:
    """Owns the plan of a parallel forward, and the position at which each slot's row may start."""

    def __init__(self, context: DrafterContext, mask_token: int, lookahead: int) -> None:
        self._context = context
        self._mask_token = mask_token
        self._lookahead = lookahead
        limits = context.limits
        self.max_drafts = limits.verify_query_len - 1
        max_samples = limits.max_verify_rows * self.max_drafts
        zeros = context.packet.schedule.new_zeros
        self.first_unread = zeros(limits.max_num_seqs + 1)
        """By slot. Padding rows write to the extra one."""
        self.no_rows = zeros((max_samples, ROW_FIELDS))
        """`commit_step` takes a row for each sample. With these, it only writes the samples."""
        self._schedule = zeros(context.packet.schedule.shape)
        self._starts = zeros(limits.max_num_seqs)
        self._sources = zeros(2 * max_samples)
        self._sample_slots = zeros(max_samples)
        self._sample_positions = zeros(max_samples)
        self._sample_indices = zeros(max_samples)

    def prepare(self, schedule: Tensor, num_rows: int) -> tuple[ParallelPlan, Tensor, Batch]:
        """The plan, the token ids without their masks, and the batch, for a verify step's rows."""
        context = self._context
        buffers = context.buffers
        num_samples = num_rows * self.max_drafts
        num_tokens = 2 * num_samples
        plan = ParallelPlan(
            schedule=self._schedule[: 1 + num_rows],
            starts=self._starts,
            sources=self._sources[:num_tokens],
            sample_rows=SampleRows(
                self._sample_slots[:num_samples],
                self._sample_positions[:num_samples],
                self.max_drafts,
            ),
            sample_indices=self._sample_indices[:num_samples],
        )
        context.platform.plan_parallel_drafts(
            schedule, context.state.computed, self.first_unread, self._lookahead, plan
        )
        tokens = buffers.tokens[:num_tokens]
        batch = buffers.batch(num_tokens, num_rows, decode=True)
        context.platform.prepare_spans(
            plan.schedule,
            replace(context.state, computed=plan.starts),
            QueryRange(lookahead=self._lookahead),
            tokens,
            batch,
            buffers.sample_rows(num_rows),  # unused: the plan has the samples
        )
        return plan, tokens, batch

    def write_masks(self, plan: ParallelPlan, tokens: Tensor) -> None:
        tokens.masked_fill_(plan.sources == MASK, self._mask_token)


class ParallelModelDrafter(ModelDrafter):
    """PARD: a draft model that was trained to predict from mask tokens.

    It does not record how many drafts were accepted, but always reads the last k + 1 known tokens,
    back to where it last caught up.
    """

    joins_step = True

    def __init__(
        self,
        context: DrafterContext,
        model: CausalLM,
        compiled: CompiledModel,
        vocabulary_map: VocabularyMap | None,
        mask_token: int,
    ) -> None:
        super().__init__(context, model, compiled, vocabulary_map)
        self._inputs = MaskedInputs(context, mask_token, lookahead=0)
        self._num_masks = self._inputs.max_drafts - 1

    def draft(self, key: StepKey) -> None:
        packet = self._context.packet
        packet.apply()  # the blocks for the drafts may be new
        plan, tokens, batch = self._inputs.prepare(packet.schedule, key.num_rows)
        self._translate(tokens)
        self._inputs.write_masks(plan, tokens)
        hidden = self._compiled.forward(tokens, batch)
        hidden = torch.index_select(hidden, 0, plan.sample_indices)
        self._sample(hidden, plan.sample_rows, self._inputs.no_rows[: len(hidden)])

    def _catch_up(self, step: Step, scheduler: Scheduler) -> None:
        is_behind = self._num_missed[step.slots] > 0
        slots = step.slots[is_behind]
        self._num_missed[slots] += self._num_masks  # the masks left wrong keys and values
        starts = scheduler.lengths[slots] - FIRST_QUERY_LEN
        # A sequence that has just ended is not caught up, so its row must not run.
        starts[~scheduler.active_row_mask(step)[is_behind]] = self._context.limits.max_model_len
        first_unread = self._inputs.first_unread
        uploaded = upload(np.array([slots, starts], np.int32), first_unread.device)
        first_unread[uploaded[0]] = uploaded[1]
        super()._catch_up(step, scheduler)


class ParallelHeadDrafter(HeadDrafter):
    """P-EAGLE: an EAGLE-3 head that has a learned hidden state for its masks.

    Owns the hidden states of each slot's last verify step. The head reads those of the accepted
    tokens together with the next step's masks, so that it runs only once for each step.
    """

    def __init__(
        self, context: DrafterContext, model: Eagle3, compiled: CompiledModel, mask_token: int
    ) -> None:
        super().__init__(context, model, compiled)
        limits = context.limits
        self._inputs = MaskedInputs(context, mask_token, lookahead=1)
        shape = (limits.max_num_seqs + 1, limits.verify_query_len)
        mask_hidden = model.combined_mask_hidden()
        self._hidden_by_source = mask_hidden.repeat(shape[0] * shape[1] + 1, 1)
        """Indexed by `ParallelPlan.sources`. The last row stays the masks'."""
        self._hidden_by_slot = self._hidden_by_source[:-1].unflatten(0, shape)
        """From each slot's `first_unread` position on. Padding rows write to the extra slot."""
        self._has_unread = np.zeros(limits.max_num_seqs, bool)
        """By slot, whether the head's KV cache lacks the tokens of its last step."""
        self._schedule = torch.zeros_like(context.packet.schedule)
        """Like the packet's schedule, for writing those without drafting."""

    def admit(self, sequence: Sequence) -> None:
        self._has_unread[sequence.slot] = False

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        is_verify_step = step.decode_query_len > 1
        if not is_verify_step:
            self._launch_writes(step.slots[self._has_unread[step.slots]])
        self._has_unread[step.slots] = is_verify_step
        super().before_forward(step, scheduler)

    def warm_up(self) -> None:
        super().warm_up()
        self._schedule[0].zero_()
        graphs = self._context.graphs
        for key in graphs.policy.forward_keys():
            if key.decode_query_len > 1 and not key.shares_prefixes:
                graphs.replay_or_run(key._replace(part=_WRITE_ACCEPTED), self._write_accepted)

    def draft(self, key: StepKey) -> None:
        packet = self._context.packet
        packet.apply()  # the blocks for the drafts may be new
        plan, tokens, batch = self._prepare(packet.schedule, key.num_rows)
        hidden = self._compiled.forward(tokens, batch)
        hidden = torch.index_select(hidden, 0, plan.sample_indices)
        self._sample(hidden, plan.sample_rows, self._inputs.no_rows[: len(hidden)])

    def _prepare(self, schedule: Tensor, num_rows: int) -> tuple[ParallelPlan, Tensor, Batch]:
        plan, tokens, batch = self._inputs.prepare(schedule, num_rows)
        self._inputs.write_masks(plan, tokens)
        return plan, tokens, replace(batch, hidden=self._hidden_by_source[plan.sources])

    def _run_head(self, key: StepKey) -> None:
        """Keep the hidden states that the next forward will read."""
        batch = self._target_batch(key)
        assert batch.hidden is not None
        query_len = key.decode_query_len
        if query_len > 1:
            slots = batch.owners[::query_len].long()
            self._hidden_by_slot[slots] = batch.hidden.unflatten(0, (-1, query_len))
            self._inputs.first_unread[slots] = batch.positions[::query_len]
            return
        # A prompt has too many to keep, so the head reads them now, and later the last one again.
        self._compiled.fill_caches(self._next_tokens(batch), batch)
        slots = self._slots_of(batch)
        last_tokens = self._context.buffers.last_token_indices[: key.num_rows]
        self._hidden_by_slot[:, 0][slots] = torch.index_select(batch.hidden, 0, last_tokens)
        self._inputs.first_unread[slots] = torch.index_select(batch.positions, 0, last_tokens)

    def _launch_writes(self, slots: np.ndarray) -> None:
        """Write the keys and values of what these slots last accepted, since no drafts follow."""
        context = self._context
        query_len = context.limits.verify_query_len
        max_rows = context.limits.max_verify_rows
        for start in range(0, len(slots), max_rows):
            rows = [(slot, 1) for slot in slots[start : start + max_rows].tolist()]
            schedule = np.array([(len(rows), 0), *rows], np.int32)
            self._schedule[: len(schedule)] = upload(schedule, self._schedule.device)
            policy = context.graphs.policy
            key = policy.forward_key(len(rows) * query_len, len(rows), True, query_len)
            context.graphs.replay_or_run(key._replace(part=_WRITE_ACCEPTED), self._write_accepted)

    def _write_accepted(self, key: StepKey) -> None:
        _, tokens, batch = self._prepare(self._schedule, key.num_rows)
        self._compiled.fill_caches(tokens, batch)
