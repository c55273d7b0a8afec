"""Logprobs of sampled tokens and their alternatives."""

import dataclasses
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling import logprobs_reference as reference
from stepgraph.runtime.engine.feature import OutputHandler
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import LogprobLog, Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download
from stepgraph.runtime.sampling.settings import SamplingState
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.runtime.scheduler.scheduler import Step
from stepgraph.sampling_params import MAX_LOGPROB_TOKEN_IDS

WIDEST_IN_KERNEL = 1 + 32
"""The kernel finds alternatives one by one. Wider rows are ranked by PyTorch, behind the graph."""


def alternatives(name: str, asked: int, max_logprobs: int, vocab_size: int) -> int:
    count = vocab_size if asked == -1 else asked
    if max_logprobs != -1 and count > max_logprobs:
        raise ValueError(
            f"{name} asks for {count} logprobs a token, and max_logprobs is {max_logprobs}; "
            "raise it, or pass max_logprobs=-1 for no limit"
        )
    return min(count, vocab_size)


class SampledLogprobs(Stage):
    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        settings: SamplingState,
        limits: Limits,
        max_logprobs: int,
        mode: str,
    ) -> None:
        self._platform, self._tables, self._settings = platform, tables, settings
        self._vocab_size, self._max_logprobs, self._mode = limits.vocab_size, max_logprobs, mode
        most = limits.vocab_size if max_logprobs == -1 else min(max_logprobs, limits.vocab_size)
        self._count = memory.table()
        self._listed = memory.table(max(1, min(most, MAX_LOGPROB_TOKEN_IDS)))
        shape = (limits.max_draws, min(1 + most, WIDEST_IN_KERNEL), 3)
        self._entries = settings.cutoff.new_zeros(shape, dtype=torch.int32)
        self._sequences: dict[int, Sequence] = {}
        self._widths = np.zeros(limits.max_num_seqs, np.int32)
        self._buffers: StepBuffers | None = None

    def watch(self, buffers: StepBuffers) -> None:
        """Name the buffers that hold a step's raw logits and draws once it has run."""
        self._buffers = buffers

    def wanted_by(self, request: Request) -> bool:
        return request.params.logprobs is not None or bool(request.params.logprob_token_ids)

    def check(self, request: Request) -> None:
        if self.wanted_by(request):
            listed = request.params.logprob_token_ids
            name = "logprob_token_ids" if listed else "logprobs"
            asked = len(listed) if listed else request.params.logprobs or 0
            width = 1 + alternatives(name, asked, self._max_logprobs, self._vocab_size)
            for sequence in request.sequences:
                sequence.logprobs = LogprobLog(width)

    def admit(self, sequence: Sequence) -> None:
        slot, width = sequence.slot, sequence.logprobs.width if sequence.logprobs else 0
        self._widths[slot] = width
        self._count.set(slot, width - 1)
        if width:
            self._sequences[slot] = sequence
            self._listed.set_row(slot, sequence.request.params.logprob_token_ids or [-1])

    def release(self, slot: int) -> None:
        self._sequences.pop(slot, None)
        self._widths[slot] = 0

    def report(self, logits: Tensor, draws: Draws) -> None:
        values, query = self._source(logits)
        entries, tokens = self._entries[: len(logits)], self._tables.state.tokens
        self._platform.rank_tokens(values, draws, tokens, query, entries)

    def after_step(self, step: Step) -> OutputHandler | None:
        if not self._sequences:
            return None
        widths = self._widths[step.slots] * step.is_sampling
        (rows,) = widths.nonzero()
        if not len(rows):
            return None
        narrow = download(self._entries[: len(step.slots) * step.decode_query_len])
        narrow = narrow.reshape(len(step.slots), step.decode_query_len, -1, 3)
        wide = {
            row: self._rank_wide(step, row, int(widths[row]))
            for row in (widths > WIDEST_IN_KERNEL).nonzero()[0].tolist()
        }
        owners = [self._sequences[slot] for slot in step.slots[rows].tolist()]
        return partial(_deliver, step, dict(zip(rows.tolist(), owners, strict=True)), narrow, wide)

    def _source(self, logits: Tensor) -> tuple[Tensor, reference.LogprobQuery]:
        normalize, settings = self._mode.endswith("logprobs"), self._settings
        query = reference.LogprobQuery(self._count.data, self._listed.data, normalize=normalize)
        if self._mode.startswith("raw"):
            return logits, query
        return settings.scores[: len(logits)], dataclasses.replace(
            query, temperature=settings.temperature.data, cutoff=settings.cutoff[: len(logits)]
        )

    def _rank_wide(self, step: Step, row: int, width: int) -> np.ndarray:
        assert self._buffers is not None
        places = slice(row * step.decode_query_len, (row + 1) * step.decode_query_len)
        values, query = self._source(self._buffers.logits[: places.stop])
        every = self._buffers.draws(places.stop)
        draws = Draws(every.slots[places], every.positions[places])
        params = self._sequences[step.slots[row]].request.params
        listed = query.listed if params.logprob_token_ids else None
        cutoff = None if query.cutoff is None else query.cutoff[places]
        query = dataclasses.replace(query, listed=listed, cutoff=cutoff)
        entries = self._entries.new_empty((step.decode_query_len, width, 3))
        reference.rank_tokens(values[places], draws, self._tables.state.tokens, query, entries)
        return download(entries)


def _deliver(
    step: Step, owners: dict[int, Sequence], narrow: np.ndarray, wide: dict[int, np.ndarray]
) -> None:
    positions = (
        step.start_positions + (step.query_lens if step.decode_query_len == 1 else 1)
    ).tolist()
    for row, sequence in owners.items():
        if sequence.logprobs and not sequence.finish_reason:
            entries = wide[row] if row in wide else narrow[row]
            sequence.logprobs.store(positions[row] - sequence.prompt_length, entries)
