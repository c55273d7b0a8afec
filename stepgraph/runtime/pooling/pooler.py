"""Pooling each prompt's hidden states into one vector, a prefill chunk at a time."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.runtime.engine.feature import Feature, OutputHandler, StepOutput
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download
from stepgraph.runtime.scheduler.step import Step

_DIVISORS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda length: length,
    "mean_sqrt_len_tokens": torch.sqrt,
    "weightedmean": lambda length: length * (length + 1) / 2,
}


class Pooler(Feature):
    """Owns each slot's running pooled state, and finishes a request with its prompt's last chunk.

    With several modes, their vectors are concatenated.
    """

    def __init__(self, modes: tuple[str, ...], buffers: StepBuffers) -> None:
        self._modes = modes
        self._buffers = buffers
        hidden_size = buffers.hidden.shape[1]
        shape = (len(modes), buffers.limits.max_num_seqs, hidden_size)
        self._accumulators = buffers.hidden.new_zeros(shape, dtype=torch.float32)
        self._running: dict[int, Sequence] = {}

    def admit(self, sequence: Sequence) -> None:
        self._running[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        self._running.pop(slot, None)

    def after_step(self, step: Step) -> OutputHandler:
        batch = self._buffers.batch(step.num_tokens, len(step.slots), decode=False)
        hidden = self._buffers.hidden[: step.num_tokens].float()
        pooled = [
            _pool(hidden, batch, mode, accumulator)
            for mode, accumulator in zip(self._modes, self._accumulators, strict=True)
        ]
        vectors = download(torch.cat(pooled, 1).view(torch.int32)).view(np.float32)
        finished = [self._running[slot] for slot in step.slots[step.is_sampling].tolist()]

        def finish_requests(output: StepOutput) -> None:
            for sequence, vector in zip(finished, vectors[step.is_sampling], strict=True):
                request = sequence.request
                assert request.pooling_params is not None
                # `normalize` is None only where the checkpoint normalizes and then truncates.
                if request.pooling_params.normalize is None:
                    vector = vector / max(np.linalg.norm(vector), 1e-12)
                request.pooled = vector
                output.finished.append((sequence, "stop"))

        return finish_requests


def _pool(hidden: Tensor, batch: Batch, mode: str, accumulator: Tensor) -> Tensor:
    """Pool each row's tokens so far, this step's included, into [num_rows, hidden_size].

    `hidden` is [num_tokens, hidden_size]. `accumulator` is [max_num_seqs, hidden_size], and carries
    the result from one chunk of a prompt to the next.
    """
    slots, first_tokens, query_lens, context_lens = batch.rows.T.long().contiguous()
    if mode == "lasttoken":
        return hidden[first_tokens + query_lens - 1]
    earlier = accumulator[slots]
    if mode == "cls":
        chunk = hidden[first_tokens]
        combined = earlier
    else:
        indices = torch.arange(len(hidden), device=hidden.device)
        weights = (batch.positions + 1).float() if mode == "weightedmean" else None
        reduction = "max" if mode == "max" else "sum"
        # One bag for each row makes this a segmented reduction.
        chunk = F.embedding_bag(
            indices, hidden, first_tokens, mode=reduction, per_sample_weights=weights
        )
        combined = earlier.maximum(chunk) if mode == "max" else earlier + chunk
    is_first_chunk = query_lens == context_lens
    pooled = torch.where(is_first_chunk[:, None], chunk, combined)
    accumulator[slots] = pooled
    if mode in _DIVISORS:
        return pooled / _DIVISORS[mode](context_lens.float())[:, None]
    return pooled
