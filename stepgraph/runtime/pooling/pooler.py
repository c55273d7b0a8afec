"""Folding each prompt's hidden states into one vector, a chunk at a time."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.batch import Batch, Draws
from stepgraph.runtime.engine.feature import Feature, OutputHandler
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download
from stepgraph.runtime.sampling.sampler import Sampler
from stepgraph.runtime.sampling.stage import PLAIN
from stepgraph.runtime.scheduler.scheduler import Step

_DIVISORS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda length: length,
    "mean_sqrt_len_tokens": torch.sqrt,
    "weightedmean": lambda length: length * (length + 1) / 2,
}


class NoSampler(Sampler):
    """It draws for no row, so the step appends no token."""

    def __init__(self) -> None:
        self.stages, self.levels = [], [PLAIN]

    def admit(self, sequence: Sequence) -> None:
        pass

    def level(self, slots: np.ndarray) -> int:
        return PLAIN

    def sample(self, logits: Tensor, draws: Draws, level: int, sampled: Tensor) -> None:
        draws.slots.fill_(-1)


class Pooler(Feature):
    def __init__(
        self, modes: tuple[str, ...], buffers: StepBuffers, finish: Callable[[Sequence, str], None]
    ) -> None:
        self._modes, self._buffers, self._finish = modes, buffers, finish
        hidden, slots = buffers.hidden, buffers.limits.max_num_seqs
        self._so_far = hidden.new_zeros((len(modes), slots, hidden.shape[1]), dtype=torch.float32)
        self._running: dict[int, Sequence] = {}

    def check(self, request: Request) -> None:
        (sequence,) = request.sequences
        sequence.max_length = sequence.prompt_length
        if self._modes != ("lasttoken",):  # the cache does not hold what the others need
            sequence.max_cached_tokens = 0

    def admit(self, sequence: Sequence) -> None:
        self._running[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        self._running.pop(slot, None)

    def after_step(self, step: Step) -> OutputHandler:
        batch = self._buffers.batch(step.num_tokens, len(step.slots), False)
        hidden = self._buffers.hidden[: step.num_tokens].float()
        parts = map(partial(_pool, hidden, batch), self._modes, self._so_far)
        vectors = download(torch.cat(list(parts), 1).view(torch.int32)).view(np.float32)
        ended = [self._running[slot] for slot in step.slots[step.is_sampling].tolist()]

        def deliver() -> None:
            for sequence, vector in zip(ended, vectors[step.is_sampling], strict=True):
                request = sequence.request
                assert request.pooling is not None
                # It is None only where the checkpoint normalizes and then truncates.
                if request.pooling.normalize is None:
                    vector = vector / max(np.linalg.norm(vector), 1e-12)
                request.pooled = vector
                self._finish(sequence, "stop")

        return deliver


def _pool(hidden: Tensor, batch: Batch, mode: str, so_far: Tensor) -> Tensor:
    """[rows, size] for the tokens up to this step's. `so_far` carries them on, by slot."""
    slots, first, count, context = batch.rows.T.long().contiguous()
    if mode == "lasttoken":
        return hidden[first + count - 1]
    earlier = so_far[slots]
    if mode == "cls":
        chunk, joined = hidden[first], earlier
    else:
        every = torch.arange(len(hidden), device=hidden.device)
        weights = (batch.positions + 1).float() if mode == "weightedmean" else None
        reduction = "max" if mode == "max" else "sum"
        chunk = F.embedding_bag(every, hidden, first, mode=reduction, per_sample_weights=weights)
        joined = earlier.maximum(chunk) if mode == "max" else earlier + chunk
    so_far[slots] = pooled = torch.where((count == context)[:, None], chunk, joined)
    return pooled / _DIVISORS[mode](context.float())[:, None] if mode in _DIVISORS else pooled
