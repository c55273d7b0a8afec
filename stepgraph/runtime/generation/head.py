"""The device's work after the forward: logits, sampling, and committing the tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.variants import ModelVariant
from stepgraph.runtime.sampling.sampler import Sampler
from stepgraph.runtime.sampling.stage import CUSTOM


class GenerationHead:
    """The `Head` of an engine that generates. It runs inside the step's CUDA graph."""

    def __init__(
        self,
        variants: Sequence[ModelVariant],
        sampler: Sampler,
        platform: Platform,
        state: SlotState,
        buffers: StepBuffers,
    ) -> None:
        self.sampler = sampler
        self.levels = sampler.levels
        # The built-in stages take little memory, and need not be compiled yet. A user's may.
        self.profiled_level = CUSTOM if CUSTOM in sampler.levels else None
        self._variants = variants
        self._platform = platform
        self._state = state
        self._buffers = buffers

    def level(self, slots: np.ndarray) -> int:
        return self.sampler.level(slots)

    def run(self, hidden: Tensor, key: StepKey, level: int) -> None:
        buffers = self._buffers
        num_rows = len(hidden) // key.decode_query_len
        logits = buffers.logits[: len(hidden)]
        sampled = buffers.sampled[: len(hidden)]
        rows = buffers.rows[:num_rows]
        sample_rows = buffers.sample_rows(num_rows, key.decode_query_len)

        self._variants[key.variant].compute_logits(hidden, logits)
        self.sampler.sample(logits, sample_rows, level, sampled)
        if key.decode_query_len > 1:  # a verify step: rejection sampling decides what is kept
            self._platform.accept_drafts(
                self._state, rows, buffers.tokens, sample_rows, sampled, buffers.last_token_indices
            )
        else:
            self._platform.commit_step(self._state, rows, sample_rows, sampled)
        self.sampler.after_commit(logits, sample_rows, level)
