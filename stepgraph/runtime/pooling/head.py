"""The part of pooling that runs in a step's CUDA graph."""

import numpy as np
from torch import Tensor

from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.runner.step_buffers import StepBuffers


class PoolingHead:
    """The `Head` of an engine that pools: it commits the step without a token.

    `Pooler` then reduces the hidden states outside the graph, where it knows the step's real size.
    """

    def __init__(self, platform: Platform, state: SlotState, buffers: StepBuffers) -> None:
        self.levels = [0]
        self.profiled_level: int | None = None
        self._platform = platform
        self._state = state
        self._buffers = buffers

    def level(self, slots: np.ndarray) -> int:
        return 0

    def run(self, hidden: Tensor, key: StepKey, level: int) -> None:
        buffers = self._buffers
        num_rows = len(hidden)
        draws = buffers.sample_rows(num_rows)
        draws.slots.fill_(-1)  # no row gains a token
        self._platform.commit_step(
            self._state, buffers.rows[:num_rows], draws, buffers.sampled[:num_rows]
        )
