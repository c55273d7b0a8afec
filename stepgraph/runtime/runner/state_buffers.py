"""The fixed-address tensors that hold a step's plan for its recurrent layers."""

import torch
from torch import Tensor

from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.recurrent.calls import StateWork
from stepgraph.kernels.recurrent.work import STATE_CHUNK_FIELDS, STATE_ROW_FIELDS, max_chunks
from stepgraph.runtime.cache.state_cache import StateCache
from stepgraph.runtime.limits import Limits


class StateBuffers:
    """Owns the work lists, and how many tokens each slot's checkpoint covers."""

    def __init__(self, limits: Limits, cache: StateCache, slot_entries: Tensor) -> None:
        """`slot_entries` is the table in the slot memory that the host writes."""
        self.cache = cache
        self._slot_entries = slot_entries
        max_rows = limits.max_num_seqs
        num_chunks = max_chunks(limits.max_num_batched_tokens, max_rows)
        self._checkpoints = slot_entries.new_zeros(max_rows, dtype=torch.int32)
        self._rows = slot_entries.new_zeros((1 + max_rows, STATE_ROW_FIELDS))
        self._chunks = slot_entries.new_zeros((1 + num_chunks, STATE_CHUNK_FIELDS))

    def work(self, num_tokens: int, num_rows: int, decode: bool) -> StateWork:
        """Views for a step of this size."""
        num_chunks = 0 if decode else max_chunks(num_tokens, num_rows)
        return StateWork(self._rows[: 1 + num_rows], self._chunks[: 1 + num_chunks])

    def prepare(self, platform: Platform, rows: Tensor, work: StateWork) -> None:
        """Plan the step whose `Batch.rows` have just been written."""
        interval = self.cache.checkpoint_interval
        platform.prepare_states(rows, self._slot_entries, self._checkpoints, interval, work)

    def clear(self) -> None:
        """Leave no work."""
        self._rows[0].zero_()
        self._chunks[0].zero_()
