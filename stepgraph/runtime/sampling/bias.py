"""`allowed_token_ids` and `logit_bias`: what a request says about single tokens."""

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.sampling_params import MAX_LOGIT_BIASES


class AllowedTokens(Stage):
    def __init__(self, platform: Platform, memory: SlotMemory, vocab_size: int) -> None:
        self._platform = platform
        self._masks, self._mask_of = memory.table(-(-vocab_size // 32)), memory.table()

    def wanted_by(self, request: Request) -> bool:
        return request.params.allowed_token_ids is not None

    def admit(self, sequence: Sequence) -> None:
        slot, ids = sequence.slot, sequence.request.params.allowed_token_ids
        self._mask_of.set(slot, slot if ids else -1)
        if ids:
            allowed = np.zeros(32 * self._masks.width, bool)
            allowed[ids] = True
            self._masks.set_row(slot, np.packbits(allowed, bitorder="little").view(np.int32))

    def apply(self, scores: Tensor, draws: Draws) -> None:
        draws = Draws(draws.slots, draws.positions)  # one mask serves all of a request's rows
        self._platform.mask_tokens(scores, draws, self._masks.data, self._mask_of.data)


class LogitBias(Stage):
    def __init__(self, platform: Platform, memory: SlotMemory, vocab_size: int) -> None:
        self._platform, width = platform, min(vocab_size, MAX_LOGIT_BIASES)
        self._count, self._ids = memory.table(), memory.table(width)
        self._biases = memory.table(width, torch.float32)

    def wanted_by(self, request: Request) -> bool:
        return bool(request.params.logit_bias)

    def admit(self, sequence: Sequence) -> None:
        slot, biases = sequence.slot, sequence.request.params.logit_bias or {}
        self._count.set(slot, len(biases))
        if biases:
            self._ids.set_row(slot, list(biases))
            self._biases.set_row(slot, list(biases.values()))

    def apply(self, scores: Tensor, draws: Draws) -> None:
        self._platform.add_bias(scores, draws, self._count.data, self._ids.data, self._biases.data)
