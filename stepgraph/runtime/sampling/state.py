"""The device tensors that the sampling kernel reads."""

import torch

from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import empty_vocab_matrix


class SamplingState:
    """Owns each slot's temperature and seed, and the buffers that the stages fill in a step."""

    def __init__(self, memory: SlotMemory, limits: Limits, device: torch.device) -> None:
        max_rows = limits.max_num_samples
        self.temperature = memory.table(dtype=torch.float32)  # [slots] 0 is greedy
        self.seed = memory.table(2)  # [slots, 2] low and high word
        self.processed_logits = empty_vocab_matrix(
            max_rows, limits.vocab_size, torch.float32, device
        )
        """[rows, vocab] The float32 copy of the logits that the stages change."""
        self.cutoff = torch.full((max_rows,), -torch.inf, dtype=torch.float32, device=device)
        """[rows] The lowest logit that min-p, top-k and top-p keep."""

    def admit(self, sequence: Sequence) -> None:
        temperature = sequence.request.params.temperature
        if temperature:  # within these bounds, it and its inverse are normal float32 numbers
            temperature = min(max(temperature, 1e-30), 1e30)
        self.temperature.set(sequence.slot, temperature)
        seed_high, seed_low = divmod(sequence.seed, 2**32)
        self.seed.set_row(sequence.slot, [_as_int32(seed_low), _as_int32(seed_high)])


def _as_int32(word: int) -> int:
    """The signed number with the same bits as an unsigned 32-bit `word`."""
    return word - ((word >> 31) << 32)
