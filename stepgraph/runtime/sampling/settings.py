"""What the draw reads, and what stages leave for it."""

import torch

from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import vocabulary_rows


class SamplingState:
    def __init__(self, memory: SlotMemory, limits: Limits, device: torch.device) -> None:
        rows = limits.max_draws
        self.temperature = memory.table(dtype=torch.float32)
        self.seed = memory.table(2)
        self.scores = vocabulary_rows(rows, limits.vocab_size, torch.float32, device)
        self.cutoff = torch.full((rows,), -torch.inf, dtype=torch.float32, device=device)

    def admit(self, sequence: Sequence) -> None:
        temperature = sequence.request.params.temperature
        if temperature:  # within these bounds, it and its inverse are ordinary float32 numbers
            temperature = min(max(temperature, 1e-30), 1e30)
        self.temperature.set(sequence.slot, temperature)
        halves = (sequence.seed % 2**32, sequence.seed >> 32)
        self.seed.set_row(sequence.slot, [half - (half >> 31 << 32) for half in halves])
