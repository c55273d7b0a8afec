"""Prompt logprobs: the logprob of each prompt token, given the tokens before it.

After a prefill step, the LM head runs over the step's hidden states, a few hundred positions at a
time. An *entry* is three int32 words: a token id, the bits of its logprob, and its rank.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling import logprobs_reference as reference
from stepgraph.runtime.engine.feature import Feature, OutputHandler, StepOutput
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download, upload
from stepgraph.runtime.runner.variants import ModelVariant, variant_for
from stepgraph.runtime.sampling.logprobs import MAX_KERNEL_ENTRIES, num_alternatives
from stepgraph.runtime.scheduler.step import Step

_ENTRY_BYTES = 12
_MAX_BATCH_ENTRIES = 2**22
"""For one run of the LM head, so that positions that want the whole vocabulary go a few at once."""
_MAX_REQUEST_BYTES = 2**34


@dataclass(frozen=True)
class _Chunk:
    """Consecutive prompt positions in a step. The logits at each score the token after it."""

    sequence: Sequence
    slot: int
    first_token: int  # its index among the step's tokens
    start: int  # its position in the prompt
    num_tokens: int


@dataclass(frozen=True)
class _PendingEntries:
    """Chunks with the same number of entries a position, and the host copies of their entries."""

    chunks: list[_Chunk]
    batches: list[np.ndarray]  # each [positions, entries, 3], valid once the step has finished


class PromptLogprobsCheck(Feature):
    """Checks a request's `prompt_logprobs`, and gives it the array that `PromptLogprobs` fills."""

    def __init__(self, max_logprobs: int, vocab_size: int) -> None:
        self._max_logprobs = max_logprobs
        self._vocab_size = vocab_size

    def check(self, request: Request) -> None:
        requested = request.params.prompt_logprobs
        if requested is None:
            return
        count = num_alternatives("prompt_logprobs", requested, self._max_logprobs, self._vocab_size)
        num_entries = 1 + count
        num_positions = len(request.prompt_token_ids) - 1
        if num_positions * num_entries * _ENTRY_BYTES > _MAX_REQUEST_BYTES:
            raise ValueError(f"prompt_logprobs={requested} would take over 16 GiB for this prompt")
        request.prompt_logprobs = np.empty((num_positions, num_entries, 3), np.int32)
        request.sequences[0].max_cached_tokens = 0


class PromptLogprobs(Feature):
    """Owns the running sequences whose prompts still need logprobs.

    A request's first sequence scores the prompt. A prefix cache hit has no hidden states, so its
    `max_cached_tokens` is held to the number of positions that have been scored.
    """

    def __init__(
        self,
        platform: Platform,
        variants: list[ModelVariant],
        buffers: StepBuffers,
        tokens: Tensor,
        normalize: bool,
    ) -> None:
        """`tokens` is [slots, max_model_len]."""
        self._platform = platform
        self._variants = variants
        self._buffers = buffers
        self._tokens = tokens
        # Every slot asks for the whole vocabulary, and the shape of the output limits it.
        whole_vocab = tokens.new_full((len(tokens),), buffers.logits.shape[1])
        self._query = reference.LogprobQuery(whole_vocab, normalize=normalize)
        self._sequences: dict[int, Sequence] = {}  # by slot

    def warm_up(self) -> None:
        padding_row = SampleRows(self._tokens.new_full((1,), -1), self._tokens.new_zeros(1))
        logits = self._buffers.logits[:1]
        entries = self._tokens.new_empty((1, 1, 3))
        self._platform.rank_tokens(logits, padding_row, self._tokens, self._query, entries)

    def admit(self, sequence: Sequence) -> None:
        if sequence.is_prompt_only or sequence.max_cached_tokens < sequence.prompt_length - 1:
            self._sequences[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def needs_all_hidden_states(self, step: Step) -> bool:
        return not self._sequences.keys().isdisjoint(step.slots[step.num_decodes :].tolist())

    def after_step(self, step: Step) -> OutputHandler | None:
        if not self._sequences or step.num_decodes == len(step.slots):
            return None
        chunks_by_num_entries: dict[int, list[_Chunk]] = {}
        finished: list[Sequence] = []
        for slot, first_token, start, num_tokens in step.prefill_chunks():
            sequence = self._sequences.get(slot)
            if sequence is None or sequence.request.prompt_logprobs is None:
                continue
            num_positions, num_entries, _ = sequence.request.prompt_logprobs.shape
            begin = max(start, sequence.max_cached_tokens)
            end = min(start + num_tokens, num_positions)
            if begin < end:
                chunk = _Chunk(
                    sequence=sequence,
                    slot=slot,
                    first_token=first_token + begin - start,
                    start=begin,
                    num_tokens=end - begin,
                )
                chunks_by_num_entries.setdefault(num_entries, []).append(chunk)
            if sequence.is_prompt_only and start + num_tokens == sequence.prefill_length:
                finished.append(sequence)
        lm_head = self._variants[variant_for(self._variants, step)].compute_logits
        pending = [
            self._score(chunks, num_entries, lm_head)
            for num_entries, chunks in chunks_by_num_entries.items()
        ]
        return partial(self._process_outputs, pending, finished)

    def _process_outputs(
        self, pending: list[_PendingEntries], finished: list[Sequence], output: StepOutput
    ) -> None:
        for entries in pending:
            _store_entries(entries)
        output.finished += [(sequence, "length") for sequence in finished]

    def _score(
        self, chunks: list[_Chunk], num_entries: int, lm_head: Callable[[Tensor, Tensor], None]
    ) -> _PendingEntries:
        """Queue the LM head, the ranking and the copy to the host, without waiting for them."""
        buffers = self._buffers
        device = self._tokens.device
        rows = np.concatenate([_logit_rows(chunk) for chunk in chunks], axis=1)
        batch_size = max(1, min(len(buffers.logits), _MAX_BATCH_ENTRIES // num_entries))
        rank_tokens = self._platform.rank_tokens
        if num_entries > MAX_KERNEL_ENTRIES:
            rank_tokens = reference.rank_tokens
        batches = []
        for start in range(0, rows.shape[1], batch_size):
            batch = rows[:, start : start + batch_size]
            token_indices, slots, positions = (upload(field, device) for field in batch)
            num_rows = len(token_indices)
            logits = buffers.logits[:num_rows]
            entries = self._tokens.new_empty((num_rows, num_entries, 3))
            buffers.sample_slots[:num_rows] = slots  # an LM head with LoRA reads each row's slot
            lm_head(torch.index_select(buffers.hidden, 0, token_indices), logits)
            rank_tokens(logits, SampleRows(slots, positions), self._tokens, self._query, entries)
            batches.append(download(entries))
        return _PendingEntries(chunks, batches)


def _logit_rows(chunk: _Chunk) -> np.ndarray:
    """[3, num_tokens]: each token's index in the step, its slot, and the position it predicts."""
    offsets = np.arange(chunk.num_tokens)
    token_indices = chunk.first_token + offsets
    slots = np.full_like(offsets, chunk.slot)
    positions = chunk.start + 1 + offsets
    return np.array([token_indices, slots, positions])


def _store_entries(pending: _PendingEntries) -> None:
    entries = np.concatenate(pending.batches)
    offset = 0
    for chunk in pending.chunks:
        prompt_logprobs = chunk.sequence.request.prompt_logprobs
        assert prompt_logprobs is not None
        end = chunk.start + chunk.num_tokens
        prompt_logprobs[chunk.start : end] = entries[offset : offset + chunk.num_tokens]
        offset += chunk.num_tokens
        # Once the whole prompt is scored, prefix cache hits have no limit.
        chunk.sequence.max_cached_tokens = end if end < len(prompt_logprobs) else 2**31
