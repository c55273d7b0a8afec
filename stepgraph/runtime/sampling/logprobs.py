"""Logprobs of sampled tokens and their alternatives.

An *entry* is three int32 words: a token id, the bits of its logprob, and its rank. A position has
one entry for its sampled token, and then one for each alternative.
"""

import dataclasses
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling import logprobs_reference as reference
from stepgraph.runtime.engine.feature import OutputHandler, StepOutput
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import LogprobLog, Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download
from stepgraph.runtime.sampling.stage import SamplerStage
from stepgraph.runtime.sampling.state import SamplingState
from stepgraph.runtime.scheduler.step import Step
from stepgraph.sampling_params import MAX_LOGPROB_TOKEN_IDS

MAX_KERNEL_ENTRIES = 1 + 32
"""The kernel finds alternatives one by one. PyTorch ranks rows that want more, after the graph."""


def num_alternatives(name: str, requested: int, max_logprobs: int, vocab_size: int) -> int:
    """Check the sampling parameter `name` against `max_logprobs`. -1 requests every token."""
    count = vocab_size if requested == -1 else requested
    if max_logprobs != -1 and count > max_logprobs:
        raise ValueError(
            f"{name} asks for {count} logprobs a token, and max_logprobs is {max_logprobs}; "
            "raise it, or pass max_logprobs=-1 for no limit"
        )
    return min(count, vocab_size)


class SampledLogprobs(SamplerStage):
    """Owns each slot's logprob settings, and the device buffer that a step writes entries to."""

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
        self._platform = platform
        self._tables = tables
        self._settings = settings
        self._vocab_size = limits.vocab_size
        self._max_logprobs = max_logprobs
        self._mode = mode
        max_alternatives = limits.vocab_size
        if max_logprobs != -1:
            max_alternatives = min(max_logprobs, limits.vocab_size)
        self._num_alternatives = memory.table()  # [slots] -1 for no logprobs
        self._listed_ids = memory.table(max(1, min(max_alternatives, MAX_LOGPROB_TOKEN_IDS)))
        entries_shape = (limits.max_num_samples, min(1 + max_alternatives, MAX_KERNEL_ENTRIES), 3)
        self._entries = settings.cutoff.new_zeros(entries_shape, dtype=torch.int32)
        self._sequences: dict[int, Sequence] = {}  # by slot, those that want logprobs
        self._num_entries = np.zeros(limits.max_num_seqs, np.int32)  # [slots] 0 for no logprobs
        self._buffers: StepBuffers | None = None

    def set_step_buffers(self, buffers: StepBuffers) -> None:
        """Set the buffers that hold a step's raw logits and sampled rows once it has run."""
        self._buffers = buffers

    def wanted_by(self, request: Request) -> bool:
        return request.params.logprobs is not None or bool(request.params.logprob_token_ids)

    def check(self, request: Request) -> None:
        if not self.wanted_by(request):
            return
        params = request.params
        if params.logprob_token_ids:
            name = "logprob_token_ids"
            requested = len(params.logprob_token_ids)
        else:
            name = "logprobs"
            requested = params.logprobs or 0
        num_entries = 1 + num_alternatives(name, requested, self._max_logprobs, self._vocab_size)
        for sequence in request.sequences:
            sequence.logprobs = LogprobLog(num_entries)

    def admit(self, sequence: Sequence) -> None:
        slot = sequence.slot
        num_entries = sequence.logprobs.width if sequence.logprobs else 0
        self._num_entries[slot] = num_entries
        self._num_alternatives.set(slot, num_entries - 1)
        if num_entries:
            self._sequences[slot] = sequence
            self._listed_ids.set_row(slot, sequence.request.params.logprob_token_ids or [-1])

    def release(self, slot: int) -> None:
        self._sequences.pop(slot, None)
        self._num_entries[slot] = 0

    def after_commit(self, logits: Tensor, draws: SampleRows) -> None:
        logits, query = self._logits_and_query(logits)
        entries = self._entries[: len(logits)]
        self._platform.rank_tokens(logits, draws, self._tables.state.tokens, query, entries)

    def after_step(self, step: Step) -> OutputHandler | None:
        if not self._sequences:
            return None
        num_entries = self._num_entries[step.slots] * step.is_sampling
        (rows,) = num_entries.nonzero()
        if not len(rows):
            return None
        num_rows = len(step.slots)
        kernel_entries = download(self._entries[: num_rows * step.decode_query_len])
        kernel_entries = kernel_entries.reshape(num_rows, step.decode_query_len, -1, 3)
        (large_rows,) = (num_entries > MAX_KERNEL_ENTRIES).nonzero()
        torch_entries = {
            row: self._rank_in_torch(step, row, int(num_entries[row]))
            for row in large_rows.tolist()
        }
        sequences = {
            row: self._sequences[slot]
            for row, slot in zip(rows.tolist(), step.slots[rows].tolist(), strict=True)
        }
        return partial(_store_entries, step, sequences, kernel_entries, torch_entries)

    def _logits_and_query(self, raw_logits: Tensor) -> tuple[Tensor, reference.LogprobQuery]:
        """The raw or the processed logits, as `logprobs_mode` says, and the query for them."""
        query = reference.LogprobQuery(
            count=self._num_alternatives.data,
            listed=self._listed_ids.data,
            normalize=self._mode.endswith("logprobs"),
        )
        if self._mode.startswith("raw"):
            return raw_logits, query
        settings = self._settings
        num_rows = len(raw_logits)
        query = dataclasses.replace(
            query, temperature=settings.temperature.data, cutoff=settings.cutoff[:num_rows]
        )
        return settings.processed_logits[:num_rows], query

    def _rank_in_torch(self, step: Step, row: int, num_entries: int) -> np.ndarray:
        """Queue the [decode_query_len, num_entries, 3] entries of one request, and their copy."""
        assert self._buffers is not None
        logit_rows = slice(row * step.decode_query_len, (row + 1) * step.decode_query_len)
        logits, query = self._logits_and_query(self._buffers.logits[: logit_rows.stop])
        step_draws = self._buffers.sample_rows(logit_rows.stop)
        draws = SampleRows(step_draws.slots[logit_rows], step_draws.positions[logit_rows])
        params = self._sequences[step.slots[row]].request.params
        listed = query.listed if params.logprob_token_ids else None
        cutoff = None if query.cutoff is None else query.cutoff[logit_rows]
        query = dataclasses.replace(query, listed=listed, cutoff=cutoff)
        entries = self._entries.new_empty((step.decode_query_len, num_entries, 3))
        reference.rank_tokens(logits[logit_rows], draws, self._tables.state.tokens, query, entries)
        return download(entries)


def _store_entries(
    step: Step,
    sequences: dict[int, Sequence],
    kernel_entries: np.ndarray,
    torch_entries: dict[int, np.ndarray],
    output: StepOutput,
) -> None:
    """Hand a finished step's entries to their sequences. All three are indexed by row."""
    # A verify step samples after each of its tokens, and any other step after its last.
    first_sample_offset = step.query_lens if step.decode_query_len == 1 else 1
    positions = (step.start_positions + first_sample_offset).tolist()
    for row, sequence in sequences.items():
        if sequence.logprobs and not sequence.finish_reason:
            entries = torch_entries[row] if row in torch_entries else kernel_entries[row]
            sequence.logprobs.store(positions[row] - sequence.prompt_length, entries)
