"""`draft_model`: a smaller model of the same vocabulary.

It runs only before steps with drafts, and then first reads whatever it has missed, prompts too.
"""

import itertools

import numpy as np
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.step.speculation_reference import Span
from stepgraph.models.causal_lm import CausalLM
from stepgraph.runtime.engine.feature import Settle
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Scheduler, Step
from stepgraph.runtime.speculation.drafter import DrafterContext
from stepgraph.runtime.speculation.learned import LearnedDrafter

_FIRST_WIDTH = 2
"""After drafts that were all kept, it has read neither the last of them nor the token after it."""

_Chunk = tuple[int, int, int]
"""Slot, first position and tokens."""


class ModelDrafter(LearnedDrafter):
    def __init__(self, context: DrafterContext, model: CausalLM, compiled: CompiledModel) -> None:
        super().__init__(context, model, compiled)
        self._missed = np.zeros(context.limits.max_num_seqs, np.int64)
        """Tokens of each slot that it has not read, before those that its first forward reads."""
        self._schedule = context.packet.schedule.new_zeros(context.packet.schedule.shape)

    def admit(self, sequence: Sequence) -> None:
        self._missed[sequence.slot] = len(sequence.tokens)

    def before_forward(self, step: Step, settle: Settle) -> None:
        if step.decode_query_len > 1 and self._missed[step.slots].any():
            self._catch_up(step, settle())
        self._missed[step.slots] += step.query_lens == 1
        super().before_forward(step, settle)

    def warm_up(self) -> None:
        super().warm_up()
        self._schedule[0].zero_()
        for key in self._context.graphs.policy.forwards():
            if not key.decode:
                self._context.graphs.play(key._replace(part="catch up"), self._read)

    def dummy_run(self, largest: StepKey) -> None:
        self._read(largest)

    def _predict(self, rows: int, draft: int, previous: Tensor | None) -> Tensor:
        width = 1 if draft else _FIRST_WIDTH
        tokens, batch = self._lay_out(rows, width, Span(draft + 1 - width, 0, draft))
        return self._compiled.forward(tokens, batch)[width - 1 :: width]

    def _catch_up(self, step: Step, scheduler: Scheduler) -> None:
        """Blocks that it has filled are marked, so that a cached prefix is one for it too."""
        limits, filled = self._context.limits, scheduler.pool.marked
        chunks: list[_Chunk] = []
        room = limits.max_num_batched_tokens
        for slot in step.slots[scheduler.still_running(step)].tolist():
            if not self._missed[slot]:
                continue
            end = int(scheduler.lengths[slot]) - _FIRST_WIDTH
            blocks = scheduler.running[slot].blocks[0][: end // limits.block_size]
            cached = sum(1 for _ in itertools.takewhile(filled.__contains__, blocks))
            start = max(end - int(self._missed[slot]), cached * limits.block_size)
            while start < end:
                count = min(room, end - start)
                chunks.append((slot, start, count))
                start, room = start + count, room - count
                if not room:
                    self._launch(chunks)
                    chunks, room = [], limits.max_num_batched_tokens
            filled.update(blocks)
            self._missed[slot] = 0
        if chunks:
            self._launch(chunks)

    def _launch(self, chunks: list[_Chunk]) -> None:
        graphs, device = self._context.graphs, self._schedule.device
        lines = np.array([(len(chunks), 0, 0), *chunks])
        uploaded = upload(lines, device)
        self._schedule[: len(lines)] = uploaded[:, ::2]
        self._own_state.computed[uploaded[1:, 0]] = uploaded[1:, 1]
        key = graphs.policy.forward_key(int(lines[:, 2].sum()), len(chunks), decode=False)
        graphs.play(key._replace(part="catch up"), self._read)

    def _read(self, key: StepKey) -> None:
        buffers = self._context.buffers
        tokens, batch = buffers.tokens[: key.tokens], buffers.batch(key.tokens, key.rows, False)
        unused = buffers.draws(key.rows), buffers.last_tokens[: key.rows]
        self._context.platform.prepare_inputs(
            self._schedule, self._own_state, tokens, batch, *unused
        )
        self._compiled.fill_caches(tokens, batch)
