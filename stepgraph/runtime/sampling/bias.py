"""The sampler stages for `allowed_token_ids` and `logit_bias`."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.bitmask import token_bitmask
from stepgraph.runtime.sampling.stage import SamplerStage
from stepgraph.sampling_params import MAX_LOGIT_BIASES


class AllowedTokens(SamplerStage):
    """Owns a token bitmask for each slot, made from `allowed_token_ids`."""

    def __init__(self, platform: Platform, memory: SlotMemory, vocab_size: int) -> None:
        self._platform = platform
        self._vocab_size = vocab_size
        self._bitmasks = memory.table(cdiv(vocab_size, 32))  # [slots, words]
        self._mask_index = memory.table()  # [slots] the slot itself, or -1 for no mask

    def wanted_by(self, request: Request) -> bool:
        return request.params.allowed_token_ids is not None

    def admit(self, sequence: Sequence) -> None:
        slot = sequence.slot
        token_ids = sequence.request.params.allowed_token_ids
        self._mask_index.set(slot, slot if token_ids else -1)
        if token_ids:
            self._bitmasks.set_row(slot, token_bitmask(token_ids, self._vocab_size))

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        # With a query length of 1, all of a request's draft positions read the same bitmask.
        draws = SampleRows(draws.slots, draws.positions)
        self._platform.mask_tokens(logits, draws, self._bitmasks.data, self._mask_index.data)


class LogitBias(SamplerStage):
    """Owns each slot's `logit_bias`, as a list of token ids and a list of biases."""

    def __init__(self, platform: Platform, memory: SlotMemory, vocab_size: int) -> None:
        max_biases = min(vocab_size, MAX_LOGIT_BIASES)
        self._platform = platform
        self._num_biases = memory.table()  # [slots]
        self._token_ids = memory.table(max_biases)  # [slots, max_biases]
        self._biases = memory.table(max_biases, torch.float32)  # [slots, max_biases]

    def wanted_by(self, request: Request) -> bool:
        return bool(request.params.logit_bias)

    def admit(self, sequence: Sequence) -> None:
        slot = sequence.slot
        biases = sequence.request.params.logit_bias or {}
        self._num_biases.set(slot, len(biases))
        if biases:
            self._token_ids.set_row(slot, list(biases))
            self._biases.set_row(slot, list(biases.values()))

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        self._platform.add_bias(
            logits, draws, self._num_biases.data, self._token_ids.data, self._biases.data
        )
