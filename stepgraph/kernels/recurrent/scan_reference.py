"""What the scans' references share: walking a step's rows, with their checkpoints and rings."""

import abc

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.recurrent.calls import ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.conv_reference import load_from_ring
from stepgraph.kernels.recurrent.prepare_reference import decode_rows, prefill_rows
from stepgraph.kernels.recurrent.work import NO_ENTRY


class Recurrence(abc.ABC):
    """One layer's recurrence over a step's tokens. It holds their inputs and outputs."""

    @abc.abstractmethod
    def advance(self, state: Tensor, token: int) -> Tensor:
        """Record the token's output, and return the state after it."""

    @abc.abstractmethod
    def ring_inputs(self, token: int) -> tuple[Tensor, Tensor]:
        """What `replay` needs of a token that `advance` has seen: for `ring` and `ring_floats`."""

    @abc.abstractmethod
    def replay(self, state: Tensor, inputs: Tensor, floats: Tensor) -> Tensor:
        """The state after the tokens whose `ring_inputs` these are."""


def scan_rows(recurrence: Recurrence, state: ScanState, work: StateWork) -> None:
    def replay(current: Tensor, entry: int, start: int, end: int) -> Tensor:
        if start == end:
            return current
        inputs = load_from_ring(state.ring[entry], start, end).float()
        floats = load_from_ring(state.ring_floats[entry], start, end)
        return recurrence.replay(current, inputs, floats)

    for row in decode_rows(work):
        current = state.checkpoints[row.entry]
        if row.new_checkpoint > row.checkpoint:
            current = replay(current, row.entry, row.checkpoint, row.new_checkpoint)
            state.checkpoints[row.entry] = current
        if row.snapshot != NO_ENTRY:
            state.checkpoints[row.snapshot] = current
        current = replay(current, row.entry, row.new_checkpoint, row.position)
        for offset in range(row.query_len):
            current = recurrence.advance(current, row.first_token + offset)
            index = (row.position + offset) % state.ring.shape[1]
            inputs, floats = recurrence.ring_inputs(row.first_token + offset)
            state.ring[row.entry, index] = inputs
            state.ring_floats[row.entry, index] = floats

    for row, chunks in prefill_rows(work):
        current = state.checkpoints[row.source]
        if row.source == NO_ENTRY:
            current = torch.zeros_like(current)
        for chunk in chunks:
            for token in range(chunk.first_token, chunk.first_token + chunk.num_tokens):
                current = recurrence.advance(current, token)
            if chunk.snapshot != NO_ENTRY:
                state.checkpoints[chunk.snapshot] = current
        state.checkpoints[row.entry] = current


def time_steps(dt: Tensor, params: ScanParams) -> Tensor:
    biased = dt.float() if params.dt_bias is None else dt.float() + params.dt_bias
    return F.softplus(biased).clamp(params.dt_min, params.dt_max)
